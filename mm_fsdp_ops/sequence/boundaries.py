"""Where documents start and end, from offsets or from positions."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.sequence.cpu_copies import to_host

MROPE_AXES = 3


def document_starts(positions: np.ndarray, visible: np.ndarray | None = None) -> np.ndarray:
    """`[B, T]`, True on each row's first token and on every unpadded token that begins a further document.

    `positions` is `[T]`, `[B, T]` or `[rows, B, T]`, and B may be 1 for a whole batch. Three rows are the axes of
    multimodal RoPE. Each repeats inside an image, so a document starts only where all three are at the minimum. With
    any other number of rows, row 0 holds the text positions.
    """
    if not 1 <= positions.ndim <= 3 or not positions.size:
        raise InputError(f"position_ids has shape {positions.shape}. Pass a non-empty [B, T] or [rows, B, T] tensor.")
    axes = positions.reshape((1,) * (3 - positions.ndim) + positions.shape)
    axes = axes if len(axes) == MROPE_AXES else axes[:1]
    if visible is None:
        visible = np.ones(axes.shape[1:], bool)
    elif axes.shape[1] not in (1, len(visible)) or axes.shape[2] != visible.shape[1]:
        raise InputError(
            f"position_ids has shape {positions.shape}, but the batch is {visible.shape}. Make them agree."
        )
    axes = np.broadcast_to(axes, (len(axes), *visible.shape))
    starts = np.zeros(visible.shape, bool)
    starts[:, 0] = True
    for row, (low, high, unpadded) in enumerate(zip(axes.min(0), axes.max(0), visible, strict=True)):
        (tokens,) = np.nonzero(unpadded & (low == high))
        if not len(tokens):
            continue
        values, lowest = low[tokens], low[unpadded].min()
        if len(wrong := np.flatnonzero((values[1:] < values[:-1]) & (values[1:] != lowest))):
            at = wrong[0] + 1
            raise InputError(
                f"position_ids falls from {values[at - 1]} to {values[at]} at token {tokens[at]} of row {row}, but a "
                f"new document must restart at the row's minimum, {lowest}. Fix the positions, or pass cu_seq_lens_q."
            )
        starts[row, tokens[(values == lowest) & (tokens > unpadded.argmax())]] = True
    return starts


def offsets_of(starts: np.ndarray) -> np.ndarray:
    """Offsets over the flattened batch."""
    return np.append(np.flatnonzero(starts), starts.size)


def checked_offsets(offsets: np.ndarray, name: str, batch: int, length: int) -> np.ndarray:
    """Return offsets that run from 0 to `batch * length` and stop at the end of every row."""
    total = batch * length
    if offsets.ndim != 1:
        raise InputError(f"{name} has shape {offsets.shape}. Pass one flat list of offsets for the whole batch.")
    if len(offsets) < 2:
        offsets = np.array([0, *offsets]) if len(offsets) else np.arange(batch + 1) * length
    if offsets[0] != 0:
        raise InputError(f"{name} starts at {offsets[0]}. Pass cumulative lengths with a leading 0.")
    if len(falls := np.flatnonzero(np.diff(offsets) < 0)):
        at = falls[0]
        raise InputError(f"{name} decreases from {offsets[at]} to {offsets[at + 1]}. Pass cumulative lengths.")
    if offsets[-1] != total:
        raise InputError(
            f"{name} ends at {offsets[-1]}, but the batch has {total} tokens. Pass offsets over all rows, with any "
            "padding counted."
        )
    if len(crossed := np.setdiff1d(np.arange(batch) * length, offsets)):
        raise InputError(f"{name} has a document that spans two rows. Add {crossed[0]}, where a row ends.")
    return offsets


def prepare_flash_attention_kwargs(position_ids: Tensor) -> dict[str, Any]:
    """Return `cu_seq_lens_q/k` (int32, on the input's device) and int `max_length_q/k`, for use as model keywords.

    `position_ids` is `[B, T]` or `[rows, B, T]`, unpadded and not yet sharded. The offsets count over all B rows.
    """
    if not isinstance(position_ids, Tensor) or position_ids.dim() not in (2, 3):
        given = tuple(position_ids.shape) if isinstance(position_ids, Tensor) else type(position_ids).__name__
        raise InputError(f"position_ids must be a [B, T] or [rows, B, T] tensor, not {given}.")
    (positions,) = to_host(position_ids)
    assert positions is not None
    offsets = offsets_of(document_starts(positions.values))
    tensor = torch.tensor(offsets, dtype=torch.int32, device=position_ids.device)
    mark_length_dynamic(tensor)
    longest = int(np.diff(offsets).max())
    return {"cu_seq_lens_q": tensor, "cu_seq_lens_k": tensor, "max_length_q": longest, "max_length_k": longest}


def mark_length_dynamic(offsets: object) -> None:
    """Another number of documents must not recompile a layer."""
    if isinstance(offsets, Tensor) and offsets.dim() == 1:
        torch._dynamo.maybe_mark_dynamic(offsets, 0)
