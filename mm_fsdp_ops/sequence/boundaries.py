"""Where documents start and end, from offsets or from positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.sequence.cpu_copies import cpu_copies

Offsets = Tensor | Sequence[int]
"""Cumulative document lengths over the flattened batch, from 0. transformers calls them `cu_seq_lens`."""
OFFSET_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
MROPE_AXES = 3


def document_starts(positions: np.ndarray, visible: np.ndarray | None = None) -> np.ndarray:
    """`[B, T]`, True on each row's first token and on every unpadded token that begins a further document.

    `positions` is `[T]`, `[B, T]` or `[axes, B, T]`, and B may be 1 for a whole batch. Three axes are those of
    multimodal RoPE. Each repeats inside an image, so a document starts only where all three are at the minimum. With
    any other number of axes, axis 0 holds the text positions.
    """
    if not 1 <= positions.ndim <= 3 or not positions.size:
        raise InputError(f"position_ids has shape {positions.shape}. Pass a non-empty [B, T] or [axes, B, T] tensor.")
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
    """Turn the result of `document_starts` into offsets."""
    return np.append(np.flatnonzero(starts), starts.size)


def checked_padding(padding: np.ndarray | None, batch: int, length: int) -> np.ndarray | None:
    """Turn a 2-D attention mask into booleans that are False on padding, or into None if there is no padding."""
    if padding is None:
        return None
    if padding.shape != (batch, length):
        raise InputError(
            f"attention_mask has shape {padding.shape}, but there are {batch} rows of {length} keys. Pass a "
            "[rows, keys] padding mask, or a 4-D mask."
        )
    if ((padding != 0) & (padding != 1)).any():
        raise InputError("A 2-D attention_mask holds 1 for tokens and 0 for padding. Pass additive masks as 4-D.")
    return None if padding.all() else padding.astype(bool)


def document_offsets(
    batch: int,
    length: int,
    visible: np.ndarray | None = None,
    positions: np.ndarray | None = None,
    q_offsets: np.ndarray | None = None,
    k_offsets: np.ndarray | None = None,
) -> np.ndarray:
    """The offsets of a batch whose queries are its keys: as given, else from the positions, else one for each row."""
    if q_offsets is not None or k_offsets is not None:
        queries, keys = paired_offsets(q_offsets, k_offsets, batch, length, length)
        if not np.array_equal(queries, keys):
            raise InputError("cu_seq_lens_q and cu_seq_lens_k differ. In a training batch, pass the same offsets.")
        return queries
    if positions is None or not (starts := document_starts(positions, visible))[:, 1:].any():
        return np.arange(batch + 1) * length
    if starts.shape not in ((1, length), (batch, length)):
        raise InputError(
            f"position_ids covers {starts.shape} tokens, but the queries are {(batch, length)}. Make them agree."
        )
    return offsets_of(np.broadcast_to(starts, (batch, length)))


def paired_offsets(
    queries: np.ndarray | None, keys: np.ndarray | None, batch: int, q_len: int, k_len: int
) -> tuple[np.ndarray, np.ndarray]:
    """Check the query and key offsets against each other, and drop the documents that are empty in both."""
    if queries is None or (keys is None and q_len != k_len):
        raise InputError("Only one of cu_seq_lens_q and cu_seq_lens_k is given. Pass both.")
    queries = checked_offsets(queries, "cu_seq_lens_q", batch, q_len)
    keys = queries if keys is None else checked_offsets(keys, "cu_seq_lens_k", batch, k_len)
    if len(queries) != len(keys):
        raise InputError(
            f"cu_seq_lens_q has {len(queries) - 1} documents and cu_seq_lens_k has {len(keys) - 1}. "
            "Give every document both a query and a key length; either may be 0."
        )
    q_lengths, k_lengths = np.diff(queries), np.diff(keys)
    if ((queries[:-1] // q_len != keys[:-1] // k_len) & (q_lengths > 0) & (k_lengths > 0)).any():
        raise InputError("cu_seq_lens_q and cu_seq_lens_k put one document in two rows. End each row in both at once.")
    kept = np.append(True, q_lengths + k_lengths > 0)
    return queries[kept], keys[kept]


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
    """Turn the positions of packed rows into the offsets that transformers' models take as keywords.

    Args:
        position_ids: `[B, T]`, or `[axes, B, T]` for multimodal RoPE; unpadded and not yet sharded. A document starts
            at each token that has its row's lowest position.

    Returns:
        A dictionary with `cu_seq_lens_q` and `cu_seq_lens_k`, which are int32 offsets over all B rows on the input's
        device, and with `max_length_q` and `max_length_k`, the longest document's length as an int.

    Raises:
        InputError: If the shape is another, or a position falls to anything but its row's lowest.
    """
    if not isinstance(position_ids, Tensor) or position_ids.dim() not in (2, 3):
        given = tuple(position_ids.shape) if isinstance(position_ids, Tensor) else type(position_ids).__name__
        raise InputError(f"position_ids must be a [B, T] or [axes, B, T] tensor, not {given}.")
    (positions,) = cpu_copies(position_ids)
    assert positions is not None
    offsets = offsets_of(document_starts(positions.values))
    tensor = torch.tensor(offsets, dtype=torch.int32, device=position_ids.device)
    mark_length_dynamic(tensor)
    longest = int(np.diff(offsets).max())
    return {"cu_seq_lens_q": tensor, "cu_seq_lens_k": tensor, "max_length_q": longest, "max_length_k": longest}


def mark_length_dynamic(offsets: object) -> None:
    """Tell torch.compile that the number of offsets varies, so that another packing does not recompile a layer."""
    if isinstance(offsets, Tensor) and offsets.dim() == 1:
        torch._dynamo.maybe_mark_dynamic(offsets, 0)
