"""What a batch's summed loss is divided by, counted over all replicas."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import get_worker_info

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.agreement import on_every_rank
from mm_fsdp_ops.sequence.documents import read_documents

T = TypeVar("T")


class Count(int):
    """A number of targets."""

    first_labels = 0
    """The labels that are no targets because no token stands before them. Under prompt tuning, one does."""


class Divisor(float):
    """This rank's `num_items_in_batch`. It is no tensor, since FSDP2 would round one to the model's dtype."""

    with_first_labels = 0.0
    """The divisor for a model that also predicts each document's first label."""
    share = 1.0
    """The part of the step's targets that this batch has on all replicas. It is below 1 under accumulation."""
    unshifted: tuple[Tensor, Tensor] | None = None
    """Where `labels` is not what a loss that does not shift needs, and what it needs there."""
    document_labels: Tensor | None = None
    """A classifier's labels, out of the reach of that rounding."""

    @classmethod
    def of(cls, counted: Count, given: float | Tensor | None) -> Divisor:
        total = counted if given is None else given
        if not float(total) >= 0:
            raise InputError(f"num_items_in_batch is {given}. Pass the count of targets, as count_targets gives it.")
        world = dist.get_world_size() if dist.is_initialized() else 1  # Gradients are averaged over the ranks.
        divisor = cls((float(total) or 1.0) / world)
        divisor.with_first_labels = (float(total) + getattr(total, "first_labels", 0) or 1.0) / world
        divisor.share = counted / float(total) if total else 1.0
        return divisor

    def counting_first_labels(self) -> Divisor:
        divisor = Divisor(self.with_first_labels)
        vars(divisor).update(vars(self))
        return divisor


class Tally(NamedTuple):
    """What one rank has read of its replica's batch."""

    targets: int
    first_labels: int
    checksum: int = 0


def count_targets(batches: Iterable[Mapping[str, Any]]) -> int:
    """Count the predicted tokens of a whole optimiser step, over all data-parallel replicas. Every rank calls this.

    Where the labels are one for each document, it counts the labelled documents.

    Args:
        batches: This replica's micro-batches, as the collator made them and before `shard_batch`.

    Returns:
        The count, the same on every rank, to pass to `shard_batch` as `num_items_in_batch`.

    Raises:
        InputError: On every rank, if one rank's batch is malformed.
        UnsupportedError: In a data loader's worker, if there are several ranks.
    """

    def read() -> tuple[None, Tally]:
        found = [read_documents(batch) for batch in batches]
        return None, Tally(sum(x.target_count for x in found), sum(x.first_labels for x in found))

    return counted_over_replicas(read)[1]


def counted_over_replicas(read: Callable[[], tuple[T, Tally]]) -> tuple[T, Count]:
    """Run `read` on every rank. Return its result, and the targets of all replicas."""
    state, rank = parallel.current, dist.get_rank() if dist.is_initialized() else 0
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if world > 1 and get_worker_info() is not None:
        raise UnsupportedError(
            "shard_batch and count_targets talk to the other ranks, which a data loader's worker cannot do. Call them "
            "in the training loop, on the batches that the loader yields."
        )

    def work() -> tuple[T, Sequence[int]]:
        result, tally = read()
        return result, (state.dp_rank if state else rank, *tally)

    result, (replicas, targets, first_labels, checksums) = on_every_rank(work, 4)
    _, leaders = np.unique(replicas, return_index=True)
    if len(strays := np.flatnonzero(checksums != checksums[leaders[replicas]])):
        raise InputError(
            f"Ranks {leaders[replicas[strays[0]]]} and {strays[0]} share a sequence but hold different batches. Split "
            "and seed the data by state.dp_rank and state.dp_size, not by the global rank, and give "
            "shard_batch the same options on all ranks."
        )
    count = Count(targets[leaders].sum())
    count.first_labels = int(first_labels[leaders].sum())
    return result, count
