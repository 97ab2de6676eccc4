"""A call's geometry as one range of keys for each query, for the kernels that work in masked tiles."""

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.ops.attention.kernels.interface import Band, KernelCall, Segments


def key_spans(segments: Segments, band: Band) -> tuple[np.ndarray, np.ndarray]:
    """Each query's first key and last key + 1. A query that sees no key gets an empty range."""
    q_offsets, k_offsets = np.array(segments.queries), np.array(segments.keys)
    lengths = np.diff(q_offsets)
    first, stop = np.repeat(k_offsets[:-1], lengths), np.repeat(k_offsets[1:], lengths)
    own = np.arange(q_offsets[-1]) + stop - np.repeat(q_offsets[1:], lengths)
    if band.left is not None:
        first = np.maximum(first, own - band.left)
    if band.right is not None:
        stop = np.minimum(stop, own + band.right + 1)
    return first, np.maximum(first, stop)


def spans_of(call: KernelCall, q_len: int, k_len: int) -> tuple[np.ndarray, np.ndarray]:
    """The result of `key_spans` for a kernel call, as two `[B or 1, Sq]` arrays."""
    if call.spans is not None:
        return call.spans
    first, stop = key_spans(call.segments or Segments((0, q_len), (0, k_len)), call.band)
    return first[None], stop[None]


def spans_on(device: torch.device, call: KernelCall, q_len: int, k_len: int) -> list[Tensor]:
    """The result of `spans_of` as tensors, copied to the device once for the batch."""
    return call.memo(
        ("spans", q_len, k_len, device), lambda: [torch.from_numpy(x).to(device) for x in spans_of(call, q_len, k_len)]
    )


def outside(first: Tensor, stop: Tensor, keys: slice) -> Tensor:
    """`[B or 1, 1, queries, keys]`, True where the key is outside the query's range."""
    index = torch.arange(keys.start, keys.stop, device=first.device)
    return ((index < first[..., None]) | (index >= stop[..., None]))[:, None]
