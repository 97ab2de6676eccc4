"""Everything about an attention call but the tensors' contents: hashable, so it is checked and planned only once."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.settings import Settings
from mm_fsdp_ops.ops.attention.arguments import HEADS_FIRST, Layout
from mm_fsdp_ops.ops.attention.kernels.interface import Band, Options, Problem

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MAX_TOKENS = 2**31 - 1


class Request(NamedTuple):
    layout: Layout
    band: Band
    scale: float | None
    softcap: float | None
    dropout: float
    deterministic: bool
    ring_in_bnsd: bool
    first_key: int | None
    """The padding mask's column for key 0, if the mask may cover more than these keys."""
    settings: Settings


class Sizes(NamedTuple):
    batch: int
    q_len: int
    k_len: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device

    def problem(self, request: Request, longest: int, mask: torch.dtype | None = None) -> Problem:
        features = bool(request.softcap), bool(request.dropout), mask, request.deterministic, request.band
        return Problem(self.device, self.dtype, self.heads, self.head_dim, self.value_dim, longest, *features)


def band_of(causal: bool, window: Any) -> Band:
    """An int counts the query's own token, as in transformers. A pair is flash-attn's `(left, right)`."""
    if window is None:
        return Band(None, 0 if causal else None)
    if isinstance(window, (int, Integral)) and int(window) >= 1:
        window = (int(window) - 1,) * 2
    if not (
        isinstance(window, (tuple, list)) and len(window) == 2 and all(isinstance(x, (int, Integral)) for x in window)
    ):
        raise InputError(f"sliding_window is {window!r}. Pass None, a positive integer or a (left, right) pair.")
    left, right = (None if side < 0 else int(side) for side in window)
    return Band(left, 0 if causal else right)


def checked_sizes(q: Tensor, k: Tensor, v: Tensor, layout: Layout, shard: bool) -> Sizes:
    """Only a `shard` may have no tokens."""
    given = f"query {tuple(q.shape)}, key {tuple(k.shape)} and value {tuple(v.shape)} in layout {layout.value}"
    if not q.dim() == k.dim() == v.dim() == 4:
        raise InputError(f"Got {given}. Pass 4-D tensors; packed tokens go in a batch of one row.")
    tokens, heads = (2, 1) if layout in HEADS_FIRST else (1, 2)
    if any(not x.shape[dim] for x in (q, k, v) for dim in range(4) if not (shard and dim == tokens)):
        raise InputError(f"Got {given}, of which one is empty. Skip the call for an empty batch.")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in DTYPES:
        raise InputError(f"query, key and value are {q.dtype}, {k.dtype} and {v.dtype}. Cast them to one float dtype.")
    if not q.device == k.device == v.device:
        raise InputError(f"query, key and value are on {q.device}, {k.device} and {v.device}. Move them to one device.")
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise InputError(
            f"Got {given}. All three need the same rows, query and key the same head size, and key and value the "
            "same heads and tokens. Check input_layout."
        )
    if q.shape[heads] % k.shape[heads]:
        raise InputError(
            f"Got {given}: {q.shape[heads]} query heads are not a multiple of {k.shape[heads]} key heads. "
            "Check input_layout and the head counts."
        )
    if len(q) * max(q.shape[tokens], k.shape[tokens]) > MAX_TOKENS:
        raise UnsupportedError(f"Got {given}, but kernels count at most {MAX_TOKENS} tokens. Split the batch.")
    lengths, counts = (q.shape[tokens], k.shape[tokens]), (q.shape[heads], k.shape[heads])
    return Sizes(len(q), *lengths, *counts, q.shape[3], v.shape[3], q.dtype, q.device)


def checked_options(request: Request, sizes: Sizes) -> Options:
    scale, softcap, dropout = request.scale, request.softcap, request.dropout
    if scale is not None and not (isinstance(scale, Real) and math.isfinite(scale) and scale > 0):
        raise InputError(f"scaling is {scale!r}. Pass a positive number, or None for 1 / sqrt(head size).")
    if softcap is not None and not (isinstance(softcap, Real) and math.isfinite(softcap) and softcap >= 0):
        raise InputError(f"softcap is {softcap!r}. Pass a positive number, or None for no cap.")
    if not (isinstance(dropout, Real) and 0 <= dropout < 1):
        raise InputError(f"dropout is {dropout!r}. Pass a probability of at least 0 and below 1.")
    return Options(float(scale or sizes.head_dim**-0.5), softcap or None, float(dropout), request.deterministic)


def check_sinks(sinks: Tensor, sizes: Sizes) -> None:
    if sinks.shape != (sizes.heads,) or sinks.device != sizes.device or not sinks.is_floating_point():
        raise InputError(
            f"s_aux is {sinks.dtype} {tuple(sinks.shape)} on {sinks.device}. Pass one float for each of the "
            f"{sizes.heads} query heads, on {sizes.device}."
        )


def check_per_score(tensor: Tensor, name: str, sizes: Sizes) -> None:
    full = sizes.batch, sizes.heads, sizes.q_len, sizes.k_len
    fits = tensor.dim() == 4 and all(size in (1, wanted) for size, wanted in zip(tensor.shape, full, strict=True))
    if not fits or tensor.device != sizes.device:
        raise InputError(
            f"{name} is {tuple(tensor.shape)} on {tensor.device}. Pass a 4-D tensor on {sizes.device} that "
            f"broadcasts to [rows, heads, queries, keys] = {full}."
        )
