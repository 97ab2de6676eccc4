"""Sparse attention on one document, with a score and a mask for every pair. The operator is checked against this."""

from __future__ import annotations

import torch
from torch import Tensor


def visible(tokens: int, size: int, device: torch.device) -> Tensor:
    """`[tokens, entries]`: whether a query has reached the last of an entry's `size` tokens."""
    last_tokens = torch.arange(size - 1, max(tokens, size - 1), size, device=device)
    return last_tokens <= torch.arange(tokens, device=device)[:, None]


def index_scores(q: Tensor, keys: Tensor, weights: Tensor, size: int) -> Tensor:
    scores = (weights[..., None] * (q @ keys.T).relu()).sum(1)
    return scores.masked_fill(~visible(len(q), size, q.device), -torch.inf)


def best(scores: Tensor, count: int) -> Tensor:
    """The earliest of equal scores wins, and -1 stands for no pick."""
    values, picks = torch.nn.functional.pad(scores, (0, count), value=-torch.inf).sort(descending=True, stable=True)
    return picks.masked_fill(values == -torch.inf, -1)[..., :count]


def shown_by(picks: Tensor, keys: int) -> Tensor:
    """From `[..., picks]` to a mask `[..., keys]`."""
    nothing = picks.new_zeros(*picks.shape[:-1], keys + 1, dtype=torch.bool)
    return nothing.scatter(-1, picks.long() + 1, True)[..., 1:]


def attention(q: Tensor, k: Tensor, v: Tensor, shown: Tensor, scale: float, sinks: Tensor | None = None) -> Tensor:
    """`shown` is `[queries, 1 or KV heads, keys]`."""
    k, v, shown = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v, shown))
    scores = (torch.einsum("qhd,khd->qhk", q, k) * scale).masked_fill(~shown, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores)[:, None].expand(len(q), -1, 1)], -1)
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)
