"""Counts the targets of all replicas, which a summed loss is divided by."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from mm_fsdp_ops.core import ranges
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.agreement import on_every_rank
from mm_fsdp_ops.sequence.documents import Documents, read_documents


class Count(int):
    """A number of targets."""

    first_labels = 0
    """The labels that are no targets because no token stands before them. Under prompt tuning, one does."""
    micro_batches = 1
    """How many this replica has in the step."""


class Tally(NamedTuple):
    """What one rank has read of its replica's batch."""

    targets: int
    first_labels: int
    checksum: int = 0
    options: frozenset[str] = frozenset()


def count_targets(batches: Iterable[Mapping[str, Any]]) -> int:
    """Count the predicted tokens of a whole optimiser step, over all data-parallel replicas. Every rank calls this.

    Where the labels are one for each document, it counts the labelled documents.

    Args:
        batches: This replica's micro-batches, as the collator made them and before `shard_batch`.

    Returns:
        The count, the same on every rank, to pass to `shard_batch` as `num_items_in_batch`. Do not convert it. It
        also knows how many first labels of documents there are, which a masked LM or a token classifier counts too.

    Raises:
        InputError: On every rank, if one rank's batch is malformed.
        UnsupportedError: In a data loader's worker, if there are several ranks.
    """

    found: list[Documents] = []

    def read() -> Tally:
        found.extend(map(read_documents, batches))
        return Tally(sum(each.target_count for each in found), sum(each.first_labels for each in found))

    count = total_of(tallies_of_replicas(read))
    count.micro_batches = len(found)
    return count


def tallies_of_replicas(read: Callable[[], Tally]) -> list[Tally]:
    """Run `read` on every rank, and return one tally for each replica."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if world > 1 and get_worker_info() is not None:
        raise UnsupportedError(
            "shard_batch and count_targets talk to the other ranks, which a data loader's worker cannot do. Call them "
            "in the training loop, on the batches that the loader yields."
        )
    own_replica = parallel.current.dp_rank if parallel.current else rank
    first_of_replica: dict[int, tuple[int, Tally]] = {}
    with ranges.named(ranges.EXCHANGE):
        tallies = on_every_rank(ranges.in_range(ranges.BATCH)(lambda: (own_replica, read())))
    for rank, (replica, tally) in enumerate(tallies):
        first_rank, first_tally = first_of_replica.setdefault(replica, (rank, tally))
        if tally.checksum != first_tally.checksum:
            raise InputError(
                f"Ranks {first_rank} and {rank} share a sequence but hold different batches. Split and seed the data "
                "by state.dp_rank and state.dp_size, not by the global rank, and give shard_batch the same options on "
                "all ranks."
            )
    return [tally for _, tally in first_of_replica.values()]


def total_of(tallies: list[Tally]) -> Count:
    count = Count(sum(tally.targets for tally in tallies))
    count.first_labels = sum(tally.first_labels for tally in tallies)
    return count
