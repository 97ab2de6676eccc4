"""From a collator's dictionary to this rank's model keywords."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.sequence import labels, origin
from mm_fsdp_ops.sequence.boundaries import OFFSET_KEYS
from mm_fsdp_ops.sequence.counts import Divisor, Tally, counted_over_replicas
from mm_fsdp_ops.sequence.documents import IGNORED, Documents, read_documents
from mm_fsdp_ops.sequence.plan import Plan, checked_windows, plan_sequence
from mm_fsdp_ops.sequence.shard import SHARD_KEY, Shard

Planner = Callable[[list[int], int, int], Plan]
"""Places documents of these lengths, given the ring size and the Ulysses size."""
# Image and video inputs. Their shapes can match a batch's by chance, but they have nothing for each token.
MEDIA_SUFFIXES = ("pixel_values", "pixel_values_videos", "grid_thw", "image_sizes", "second_per_grid_ts")
SAMPLED_VALUES = 2**16


def shard_batch(
    batch: Mapping[str, Any],
    *,
    num_items_in_batch: float | Tensor | None = None,
    causal: bool = True,
    check: bool = True,
    windows: Sequence[int | None] | None = None,
) -> dict[str, Any]:
    """Turn a collator's batch into this rank's model keywords. Every rank calls this.

    The mean of the ranks' causal-LM losses is then the token mean over the global batch. To accumulate gradients,
    pass `num_items_in_batch=count_targets(micro_batches)` and add the losses up.

    Args:
        batch: `input_ids`, `[rows, tokens]`, or `inputs_embeds`. Optionally `labels`, not shifted, or for a classifier
            one for each document; `position_ids`, `cu_seq_lens_q/k` or a 2-D `attention_mask`; and image inputs. Ranks
            of one `dp_rank` pass the same batch.
        num_items_in_batch: What to divide the summed loss by. The default is the targets of this batch on all replicas.
        causal: False balances the work of bidirectional layers. Results are exact either way.
        check: False skips the checksum that catches ranks of one replica holding different batches.
        windows: Each layer's `sliding_window`, or None for a layer that has none, to balance the work of such a model.

    Returns:
        A new dictionary to pass whole, as `model(**result)`, on this rank's device. With labels it has
        `shift_labels`, the target that each token predicts. Under context parallelism it is one row with no
        padding, and every tensor that was shaped `[rows, tokens, ...]` is cut with its tokens.

    Raises:
        InputError: On every rank, if a batch is malformed or sharded already, or ranks of one replica disagree.
        UnsupportedError: Under context parallelism, for a 4-D mask or a position bias, or if the patch is not applied.
            In a data loader's worker, if there are several ranks.
    """
    planner = functools.partial(plan_sequence, causal=bool(causal), windows=checked_windows(windows))
    return place_batch(batch, planner, num_items_in_batch, check)


def place_batch(
    batch: Mapping[str, Any], planner: Planner, num_items_in_batch: float | Tensor | None = None, check: bool = True
) -> dict[str, Any]:
    """`shard_batch`, with any planner."""
    state = parallel.current
    sharded = state is not None and state.cp_size > 1

    def read() -> tuple[Documents, Tally]:
        documents = read_documents(batch)
        if sharded:
            _check_shardable(batch)
        checksum = _checksum(batch, planner) if sharded and check else 0
        return documents, Tally(documents.target_count, documents.first_labels, checksum)

    documents, count = counted_over_replicas(read)
    # Copies, since the caller may refill its buffers before the model reads them.
    local = {name: _own(value) for name, value in batch.items() if name != "num_items_in_batch"}
    packed = len(documents.offsets) - 1 > documents.shape[0]
    if sharded or packed:
        local["position_ids"] = documents.positions.clone(memory_format=torch.contiguous_format)
    if documents.targets is not None:
        local["shift_labels"] = documents.targets
        if batch.get("labels") is None:
            local["labels"] = documents.targets  # A model computes no loss without it.
        elif not sharded and batch.get("shift_labels") is None:
            local["labels"][:, 1:] = documents.targets[:, :-1]  # So that shifting them crosses no boundary either.
    if state is not None and sharded:
        local = _take_shard(local, documents, state, planner)
        origin.remember(local)
    elif packed and settings.active is None:
        _drop_needless_mask(local, documents)
    if documents.targets is not None or documents.document_labels is not None:
        given = batch.get("num_items_in_batch") if num_items_in_batch is None else num_items_in_batch
        local["num_items_in_batch"] = Divisor.of(count, given)
        local.setdefault("use_cache", False)
    if documents.targets is not None and not sharded and batch.get("shift_labels") is None:
        real = documents.without_padding(batch["labels"])
        local["num_items_in_batch"].unshifted = real != local["labels"], real
    if documents.document_labels is not None:
        local["labels"] = local["num_items_in_batch"].document_labels = documents.document_labels.clone()
    if state is not None:
        local = {name: x.to(state.device) if isinstance(x, Tensor) else x for name, x in local.items()}
    origin.mark(local)
    labels.stamp(local)
    return local


def _own(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and value.dim() < 4 and not value.is_floating_point() else value


def _drop_needless_mask(local: dict[str, Any], documents: Documents) -> None:
    """Stock attention finds a row's documents only if it is given no mask."""
    mask = local.get("attention_mask")
    if mask is None or mask.dim() == 4:
        return
    if len(documents.kept) == mask.numel():
        del local["attention_mask"]
    else:
        warn_once(
            "This batch is both packed and padded, and stock attention would let its documents read each other. "
            "Call apply_transformers_attention_patch() first."
        )


def _checksum(batch: Mapping[str, Any], planner: Planner) -> int:
    """Integer tensors count in full, and float ones, such as pixels, by their shape and a sample."""
    checksum = zlib.crc32(repr(getattr(planner, "keywords", None)).encode())  # Other options would give another plan.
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


def _take_shard(batch: dict[str, Any], documents: Documents, state: ParallelState, planner: Planner) -> dict[str, Any]:
    # A batch of nothing but padding still needs a step, so plan its first token, which predicts nothing.
    kept, lengths = (
        (documents.kept, documents.lengths.tolist()) if len(documents.kept) else (np.zeros(1, np.int64), [1])
    )
    plan = planner(lengths, state.ring_size, state.ulysses_size)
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
