"""The fallback: exact attention in plain torch operations, a few queries at a time, on any device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mm_fsdp_ops.ops.attention.kernels.interface import (
    AttentionSpec,
    Gradients,
    KernelCall,
    KernelLayout,
    Partial,
    Scoring,
    accumulator_dtype,
)
from mm_fsdp_ops.ops.attention.kernels.isolation import MaskingKernel
from mm_fsdp_ops.ops.attention.kernels.spans import outside, spans_of, spans_on

# A tile holds at most this many scores, or MIN_ROWS queries' worth, which is less than the keys themselves take.
TILE_SCORES = {"cpu": 2**21}
DEVICE_TILE_SCORES = 2**26
MIN_ROWS, MAX_ROWS = 16, 512


class _Tile(NamedTuple):
    rows: slice
    keys: slice
    scores: Tensor
    """`[B, N, rows, keys]`, -inf where hidden."""
    slope: Tensor | None
    """The derivative of the softcap."""
    kept: Tensor | None
    """Dropout's factors."""


class Blockwise(MaskingKernel):
    backend = "torch"
    name = "blockwise"
    dense_layout = KernelLayout.BNSD

    def gap(self, spec: AttentionSpec) -> None:
        return None

    def head_dims(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        return head_dim, value_dim

    def masks_strangers(self, call: KernelCall, scoring: Scoring) -> bool:
        packed = call.segments is not None and len(call.segments.queries) > 2
        return packed or call.spans is not None or scoring.mask is not None

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Partial:
        seed = int(torch.randint(2**62, (), device="cpu")) if scoring.dropout else None
        out = q.new_zeros(*q.shape[:3], v.shape[3])
        q, k, v = map(_heads_first, (q, k, v))
        lse = q.new_full(q.shape[:3], -torch.inf)
        for tile in _tiles(q, k, call, scoring, seed):
            lse[:, :, tile.rows] = tile.scores.logsumexp(-1)
            weights = _probabilities(tile, lse)
            if tile.kept is not None:
                weights *= tile.kept
            out[:, tile.rows] = _by_group(weights, v[:, :, tile.keys]).transpose(1, 2)
        return Partial(out, lse, seed)

    def _backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: KernelCall, scoring: Scoring
    ) -> Gradients:
        dtype, kv_heads = q.dtype, k.shape[2]
        dout, q, k, v, out = map(_heads_first, (dout, q, k, v, merged.out))
        delta = (dout * out).sum(-1, keepdim=True)
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        bias = scoring.bias
        dbias = None if bias is None else torch.zeros_like(bias, dtype=q.dtype)
        for tile in _tiles(q, k, call, scoring, merged.state):
            rows, keys = tile.rows, tile.keys
            weights = _probabilities(tile, merged.lse)
            dscores = _by_group(dout[:, :, rows], v[:, :, keys].mT)
            if tile.kept is not None:
                dscores *= tile.kept
            dscores = dscores.sub_(delta[:, :, rows]).mul_(weights)
            if tile.kept is not None:
                weights *= tile.kept
            if dbias is not None:
                part = _window(dbias, rows, keys)
                part += dscores.sum_to_size(part.shape)
            dscores *= scoring.scale if tile.slope is None else tile.slope.mul_(scoring.scale)
            dq[:, :, rows] = _by_group(dscores, k[:, :, keys])
            dk[:, :, keys] += _grouped(dscores, kv_heads).mT @ _grouped(q[:, :, rows], kv_heads)
            dv[:, :, keys] += _grouped(weights, kv_heads).mT @ _grouped(dout[:, :, rows], kv_heads)
        dq, dk, dv = (x.transpose(1, 2).to(dtype) for x in (dq, dk, dv))
        return Gradients(dq, dk, dv, None if dbias is None or bias is None else dbias.to(bias.dtype))


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2).to(accumulator_dtype(x.dtype))


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """Stack the rows of the query heads that share a KV head, so that keys need no repeating."""
    return x.reshape(x.shape[0], kv_heads, -1, x.shape[3])


def _by_group(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    return (_grouped(per_query_head, per_kv_head.shape[1]) @ per_kv_head).view(*per_query_head.shape[:3], -1)


def _window(x: Tensor, rows: slice, keys: slice) -> Tensor:
    return x[:, :, rows if x.shape[2] > 1 else slice(None), keys if x.shape[3] > 1 else slice(None)]


def _probabilities(tile: _Tile, lse: Tensor) -> Tensor:
    lse = lse[:, :, tile.rows, None]
    return tile.scores.sub_(lse.masked_fill(lse == -torch.inf, 0)).exp_()


def _tiles(q: Tensor, k: Tensor, call: KernelCall, scoring: Scoring, seed: int | None) -> Iterator[_Tile]:
    """Both passes walk the same tiles in the same order, so one seed gives both the same dropout."""
    batch, heads, q_len, _ = q.shape
    device = q.device
    first, stop = spans_on(device, call, q_len, k.shape[2])
    bounds = call.memo(
        ("tiles", batch * heads, q_len, k.shape[2], device),
        lambda: _cut(call, batch * heads, q_len, k.shape[2], device),
    )
    generator = None if seed is None else torch.Generator(device).manual_seed(seed)
    for rows, keys in bounds:
        scores = _by_group(q[:, :, rows], k[:, :, keys].mT).mul_(scoring.scale)
        slope = kept = None
        if scoring.softcap:
            scores = scores.div_(scoring.softcap).tanh_()
            slope = 1 - scores.square()
            scores *= scoring.softcap
        for term in scoring.bias, scoring.mask:
            if term is not None and term.dtype == torch.bool:
                scores.masked_fill_(~_window(term, rows, keys), -torch.inf)
            elif term is not None:
                scores += _window(term, rows, keys)
        scores.masked_fill_(outside(first[:, rows], stop[:, rows], keys), -torch.inf)
        if generator is not None:
            chance = torch.rand(scores.shape, generator=generator, device=device, dtype=torch.float32)
            kept = (chance >= scoring.dropout).to(scores.dtype).div_(1 - scoring.dropout)
        yield _Tile(rows, keys, scores, slope, kept)


def _cut(call: KernelCall, planes: int, q_len: int, k_len: int, device: torch.device) -> list[tuple[slice, slice]]:
    first, stop = spans_of(call, q_len, k_len)
    budget = TILE_SCORES.get(device.type, DEVICE_TILE_SCORES) // planes
    bounds, start = [], 0
    while start < q_len:
        height = 2 * MAX_ROWS
        while height > MIN_ROWS:
            height //= 2
            rows = slice(start, min(start + height, q_len))
            keys = slice(int(first[:, rows].min()), int(stop[:, rows].max()))
            if height * (keys.stop - keys.start) <= budget:
                break
        if keys.stop > keys.start:
            bounds.append((rows, keys))
        start = rows.stop
    return bounds
