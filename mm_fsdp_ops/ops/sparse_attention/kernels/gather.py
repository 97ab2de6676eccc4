"""Copies each query's picked keys out, and attends to the copies. It is plain torch, in fp32, on any device.

Shapes are named by T for a tile's queries, G for KV heads, H for the query heads that share one, and K for picks.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mm_fsdp_ops.ops.attention.kernels.determinism import deterministic_if
from mm_fsdp_ops.ops.attention.kernels.interface import Gradients, KernelCall, Partial, Scoring, accumulator_dtype
from mm_fsdp_ops.ops.sparse_attention.indexer import slices_of
from mm_fsdp_ops.ops.sparse_attention.kernels.interface import SparseKernel, picks_of

TILE_VALUES = {"cpu": 2**21}
DEVICE_TILE_VALUES = 2**27
"""The most numbers in a tile's copies. On a CPU they should stay in the cache."""


class _Tile(NamedTuple):
    rows: slice
    sources: Tensor
    """`[T * G * K]`: the row of each copy, in a table with a row for each token and KV head."""
    q: Tensor
    """`[T * G, H, width]`, scaled."""
    keys: Tensor
    values: Tensor
    """Both are `[T * G, K, width]`."""
    scores: Tensor
    """`[T * G, H, K]`, -inf where there is no pick."""


class Gather(SparseKernel):
    backend = "torch"
    name = "gather"

    def __init__(self, shared_values: bool) -> None:
        self._shared_values = shared_values

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Partial:
        out = q.new_empty(*q.shape[:3], v.shape[3])
        lse = q.new_empty(q.shape[1:3], dtype=accumulator_dtype(q.dtype))
        for tile in self._tiles(q, k, v, call, scoring):
            total = tile.scores.logsumexp(-1, keepdim=True)
            lse[tile.rows] = total.view(-1, q.shape[2])
            out[0, tile.rows] = (tile.scores.sub_(total).exp_() @ tile.values).view(-1, *out.shape[2:])
        return Partial(out, lse.T[None])

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: KernelCall, scoring: Scoring
    ) -> Gradients:
        wide, width = accumulator_dtype(q.dtype), self._row_width(k, v)
        dq, d_table = q.new_empty(q.shape), k.new_zeros(*k.shape[:3], width, dtype=wide)
        values_at = self._values_at(k, v)
        for tile in self._tiles(q, k, v, call, scoring):
            by_group = *tile.q.shape[:2], -1
            d_out, out = (x[0, tile.rows].to(wide).reshape(by_group) for x in (dout, merged.out))
            weights = tile.scores.sub_(merged.lse[0, :, tile.rows].T.reshape(by_group)).exp_()
            d_scores = (d_out @ tile.values.mT).sub_((d_out * out).sum(-1, keepdim=True)).mul_(weights)
            dq[0, tile.rows] = (d_scores @ tile.keys).mul_(scoring.scale).view(-1, *q.shape[2:])

            # Adding rows up costs more than computing them, so keys and values share one product and one sum.
            for_keys = F.pad(tile.q, (0, width - k.shape[3]))
            for_values = F.pad(d_out, (values_at.start, width - values_at.stop))
            d_rows = torch.cat([d_scores, weights], 1).mT @ torch.cat([for_keys, for_values], 1)
            with deterministic_if(scoring.deterministic):
                d_table.flatten(0, 2).index_add_(0, tile.sources, d_rows.flatten(0, 1))
        dv = torch.zeros_like(v) if self._shared_values else d_table[..., values_at]
        return Gradients(dq, d_table[..., : k.shape[3]], dv)

    def _values_at(self, k: Tensor, v: Tensor) -> slice:
        """In a row of the table, which has a key and then its value."""
        start = 0 if self._shared_values else k.shape[3]
        return slice(start, start + v.shape[3])

    def _row_width(self, k: Tensor, v: Tensor) -> int:
        return max(k.shape[3], self._values_at(k, v).stop)

    def _tiles(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Iterator[_Tile]:
        wide, kv_heads, picks = accumulator_dtype(q.dtype), k.shape[2], picks_of(call, scoring)
        count, heads = picks.shape[2], torch.arange(kv_heads, dtype=torch.int32, device=q.device)[:, None]
        table = (k if self._shared_values else torch.cat([k, v], 3)).to(wide).flatten(0, 2)
        step = TILE_VALUES.get(q.device.type, DEVICE_TILE_VALUES) // (kv_heads * count * table.shape[1])
        for rows in slices_of(len(picks), max(step, 1)):
            own = picks[rows].expand(-1, kv_heads, -1)
            sources = (own.clamp(min=0) * kv_heads + heads).flatten()
            copies = table.index_select(0, sources).unflatten(0, (-1, count))
            keys, values = copies[..., : k.shape[3]], copies[..., self._values_at(k, v)]
            queries = (q[0, rows].to(wide) * scoring.scale).reshape(len(keys), -1, q.shape[3])
            scores = (queries @ keys.mT).masked_fill_((own < 0).reshape(-1, 1, count), -torch.inf)
            yield _Tile(rows, sources, queries, keys, values, scores)
