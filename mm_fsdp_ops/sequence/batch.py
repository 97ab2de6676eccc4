"""From a collator's dictionary to this rank's model keywords."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.agreement import on_every_rank
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.sequence.boundaries import OFFSET_KEYS
from mm_fsdp_ops.sequence.documents import IGNORED, Documents, read_documents
from mm_fsdp_ops.sequence.plan import plan_sequence
from mm_fsdp_ops.sequence.shard import SHARD_KEY, Shard

T = TypeVar("T")
# Image and video inputs. Their shapes can match a batch's by chance, but they have nothing for each token.
MEDIA_SUFFIXES = ("pixel_values", "pixel_values_videos", "grid_thw", "image_sizes", "second_per_grid_ts")
SAMPLED_VALUES = 2**16


def shard_batch(
    batch: Mapping[str, Any],
    *,
    num_items_in_batch: float | Tensor | None = None,
    causal: bool = True,
    check: bool = True,
) -> dict[str, Any]:
    """Turn a collator's batch into this rank's model keywords. Every rank calls this.

    The mean of the ranks' causal-LM losses is then the token mean over the global batch. To accumulate gradients,
    pass `num_items_in_batch=count_targets(micro_batches)` and add the losses up.

    Args:
        batch: `input_ids`, `[rows, tokens]`, or `inputs_embeds`. Optionally `labels`, not shifted; `position_ids`,
            `cu_seq_lens_q/k` or a 2-D `attention_mask`; and image inputs. Ranks of one `dp_rank` pass the same batch.
        num_items_in_batch: What to divide the summed loss by. The default is the targets of this batch on all replicas.
        causal: False balances the work of bidirectional layers. Results are exact either way.
        check: False skips the checksum that catches ranks of one replica holding different batches.

    Returns:
        A new dictionary for `model(**result)`, on this rank's device. With labels it has `shift_labels`, the target
        that each token predicts. Under context parallelism it is one row with no padding, and every tensor that was
        shaped `[rows, tokens, ...]` is cut with its tokens.

    Raises:
        InputError: On every rank, if a batch is malformed or sharded already, or ranks of one replica disagree.
        UnsupportedError: Under context parallelism, for a 4-D mask or a position bias, or if the patch is not applied.
    """
    state = parallel.current
    sharded = state is not None and state.cp_size > 1

    def read() -> tuple[Documents, int, int]:
        documents = read_documents(batch)
        if sharded:
            _check_shardable(batch)
        return documents, documents.target_count, _checksum(batch) if sharded and check else 0

    documents, count = _counted(read, state)
    local = {name: value for name, value in batch.items() if name != "num_items_in_batch"}
    if documents.targets is not None:
        local["shift_labels"] = documents.targets
        local.setdefault("labels", documents.targets)  # A model computes no loss without it.
    if sharded or len(documents.offsets) - 1 > documents.shape[0]:
        local["position_ids"] = documents.positions
    if state is not None and sharded:
        local = _take_shard(local, documents, state, causal)
    if documents.targets is not None:
        given = batch.get("num_items_in_batch") if num_items_in_batch is None else num_items_in_batch
        if given is not None and not float(given) >= 0:
            raise InputError(f"num_items_in_batch is {given}. Pass the count of targets, as count_targets gives it.")
        # Gradients are averaged over the ranks. A Python number, since FSDP2 would round a tensor to the model's dtype.
        world = dist.get_world_size() if dist.is_initialized() else 1
        local["num_items_in_batch"] = (float(count if given is None else given) or 1.0) / world
        local.setdefault("use_cache", False)
    if state is None:
        return local
    return {name: x.to(state.device) if isinstance(x, Tensor) else x for name, x in local.items()}


def count_targets(batches: Iterable[Mapping[str, Any]]) -> int:
    """Count the predicted tokens of a whole optimiser step, over all data-parallel replicas. Every rank calls this.

    Args:
        batches: This replica's micro-batches, as the collator made them and before `shard_batch`.

    Returns:
        The count, the same on every rank, to pass to `shard_batch` as `num_items_in_batch`.

    Raises:
        InputError: On every rank, if one rank's batch is malformed.
    """
    return _counted(lambda: (None, sum(read_documents(x).target_count for x in batches), 0), parallel.current)[1]


def _counted(read: Callable[[], tuple[T, int, int]], state: ParallelState | None) -> tuple[T, int]:
    """Run `read`, which gives a result, a count and a checksum. Return the result and the count over the replicas."""

    def work() -> tuple[T, Sequence[int]]:
        result, count, checksum = read()
        return result, (state.dp_rank if state else dist.get_rank() if dist.is_initialized() else 0, count, checksum)

    result, (replicas, counts, checksums) = on_every_rank(work, 3)
    _, leaders = np.unique(replicas, return_index=True)
    if len(strays := np.flatnonzero(checksums != checksums[leaders[replicas]])):
        raise InputError(
            f"Ranks {leaders[replicas[strays[0]]]} and {strays[0]} share a sequence but hold different batches. Split "
            "and seed the data by state.dp_rank and state.dp_size, not by the global rank."
        )
    return result, int(counts[leaders].sum())


def _checksum(batch: Mapping[str, Any]) -> int:
    """Integer tensors count in full, and float ones, such as pixels, by their shape and a sample."""
    checksum = 0
    for name, value in sorted(batch.items()):
        if isinstance(value, Tensor):
            flat = value.detach().flatten()
            flat = flat[:: len(flat) // SAMPLED_VALUES + 1].float() if value.is_floating_point() else flat
            checksum = zlib.crc32(flat.cpu().numpy().tobytes(), zlib.crc32(f"{name}{value.shape}".encode(), checksum))
        elif name in OFFSET_KEYS:
            checksum = zlib.crc32(repr(value).encode(), checksum)
    return checksum


def _check_shardable(batch: Mapping[str, Any]) -> None:
    if settings.active is None:
        raise UnsupportedError(
            "Context parallelism needs the patch: stock attention would see only its own shard. "
            "Call apply_transformers_attention_patch() first."
        )
    if SHARD_KEY in batch:
        raise InputError("This batch is sharded already. Call shard_batch once, on the collator's dictionary.")
    mask = batch.get("attention_mask")
    if batch.get("position_bias") is not None or (mask is not None and mask.dim() == 4):
        raise UnsupportedError(
            "A 4-D attention_mask or a position_bias has a value for every pair of tokens, and cannot be sharded with "
            "them. Describe the batch with positions, offsets or a 2-D mask."
        )


def _take_shard(batch: dict[str, Any], documents: Documents, state: ParallelState, causal: bool) -> dict[str, Any]:
    # A batch of nothing but padding still needs a step, so plan its first token, which predicts nothing.
    kept, lengths = (
        (documents.kept, documents.lengths.tolist()) if len(documents.kept) else (np.zeros(1, np.int64), [1])
    )
    plan = plan_sequence(lengths, state.ring_size, state.ulysses_size, causal)
    low, high = map(int, documents.positions.flatten(-2)[..., kept].aminmax())
    shard = Shard(plan, state, documents.shape, kept, documents.holes, range(low, high + 1))
    shard.input_ids = batch.get("input_ids")
    shard.media = {name: x for name, x in batch.items() if name.endswith(MEDIA_SUFFIXES) and x is not None}
    index = torch.from_numpy(kept[plan.token_indices(state.cp_rank).numpy()] if shard.count else kept[:1])
    local: dict[str, Any] = {}
    for name, value in batch.items():
        if name in ("attention_mask", *OFFSET_KEYS, *shard.media):
            continue
        if name == "position_ids":
            value = value.flatten(-2)[..., None, index.to(value.device)]
        elif isinstance(value, Tensor) and value.shape[:2] == documents.shape:
            value = value.flatten(0, 1)[None, index.to(value.device)]
            if name in ("labels", "shift_labels") and not shard.count:
                value = torch.full_like(value, IGNORED)
        local[name] = value
    return local | {SHARD_KEY: shard, "use_cache": False}
