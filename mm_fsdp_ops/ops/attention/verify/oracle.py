"""Attention as the textbook writes it, in float64. It shares no code with the backends or the emulator."""

from collections.abc import Sequence

import torch
from torch import Tensor


def visibility(
    batch: int,
    q_len: int,
    k_len: int,
    *,
    causal: bool,
    window: Sequence[int] | None = None,
    lengths: Sequence[int] | None = None,
    k_lengths: Sequence[int] | None = None,
    padding: Tensor | None = None,
) -> Tensor:
    """`[B, 1, Sq, Sk]`. `lengths` lists the documents over the flattened batch; `window` is a (left, right) pair."""
    lengths = lengths or [q_len] * batch
    k_lengths = k_lengths or (lengths if q_len == k_len else [k_len] * batch)
    left, right = window or (-1, -1)
    blocks = []
    for queries, keys in zip(lengths, k_lengths, strict=True):
        ahead = torch.arange(keys)[None] - (torch.arange(queries)[:, None] + keys - queries)
        seen = torch.ones(queries, keys, dtype=torch.bool)
        if causal:
            seen &= ahead <= 0
        if left >= 0:
            seen &= ahead >= -left
        if right >= 0:
            seen &= ahead <= right
        blocks.append(seen)
    flat = torch.block_diag(*blocks).view(batch, q_len, batch, k_len)
    seen = torch.stack([flat[row, :, row] for row in range(batch)])[:, None]
    return seen if padding is None else seen & padding.bool()[:, None, None]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | float | None = None,
    kept: Tensor | float = 1.0,
) -> Tensor:
    """`[B, N, S, D]` in, `[B, S, N, D]` out."""
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if bias is not None:
        scores = scores + bias
    scores = scores.masked_fill(~seen, -1e300)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]] * seen * kept
    return (weights @ v).transpose(1, 2)
