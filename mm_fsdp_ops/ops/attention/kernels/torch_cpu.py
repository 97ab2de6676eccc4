"""PyTorch's fused CPU kernel, called once for each document so that no T x T mask exists."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mm_fsdp_ops.ops.attention.kernels.interface import (
    AttentionSpec,
    Gradients,
    Kernel,
    KernelCall,
    KernelLayout,
    Partial,
    Scoring,
    Segments,
    Shortcut,
    accumulator_dtype,
    unit_stride,
)
from mm_fsdp_ops.ops.attention.kernels.isolation import MaskingKernel
from mm_fsdp_ops.ops.attention.kernels.spans import outside, spans_of

_forward = torch._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

# Neighbouring documents share one masked call while they fit in this many tokens: a call costs more than they do.
SHARED_TOKENS = 64
# The kernel has no window, and its causal mask starts at the top left. Other bands run in masked tiles this high.
TILE_ROWS = 192


class _Rectangle(NamedTuple):
    rows: slice
    keys: slice
    causal: bool = False
    spans: tuple[Tensor, Tensor] | None = None


class CpuFlash(MaskingKernel):
    backend = "torch"
    name = "cpu-flash"
    dense_layout = KernelLayout.BNSD

    def gap(self, spec: AttentionSpec) -> str | None:
        return "softcap" if spec.softcap else "dropout" if spec.dropout else None

    def shortcut(self, call: KernelCall, scoring: Scoring) -> Shortcut | None:
        tiles, _ = _rectangles(call, call.queries.count, call.keys.count)
        if len(tiles) > 1 or tiles[0].spans is not None or not _reads_grouped_heads():
            return None
        causal, scale = tiles[0].causal, scoring.scale

        def run(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            out, lse = _forward(unit_stride(q), unit_stride(k), unit_stride(v), 0.0, causal, scale=scale)
            return out.transpose(1, 2), lse

        return run

    def masks_strangers(self, call: KernelCall, scoring: Scoring) -> bool:
        segments = call.segments
        if scoring.mask is not None or segments is None:
            return scoring.mask is not None
        return call.memo("cpu shares", lambda: any(count > 1 for *_, count in _neighbours(segments)))

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Partial:
        tiles, _ = _rectangles(call, q.shape[1], k.shape[1])
        q, k, v = _operands(q, k, v)
        if len(tiles) == 1 and tiles[0].spans is None:
            out, lse = _forward(q, k, v, 0.0, tiles[0].causal, attn_mask=_mask(scoring.mask, q), scale=scoring.scale)
            return Partial(out.transpose(1, 2), lse)
        outs, lses = [], []
        for tile in tiles:
            rows, keys, causal, _ = tile
            operands = q[:, :, rows], k[:, :, keys], v[:, :, keys]
            out, lse = _forward(*operands, 0.0, causal, attn_mask=_tile_mask(tile, q, call), scale=scoring.scale)
            outs.append(out.transpose(1, 2))
            lses.append(lse.mT)
        return Partial(torch.cat(outs, 1), torch.cat(lses, 1).mT)

    def _backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: KernelCall, scoring: Scoring
    ) -> Gradients:
        tiles, keys_are_split = _rectangles(call, q.shape[1], k.shape[1])
        kv_heads = k.shape[2]
        q, k, v = _operands(q, k, v)
        dout, out = unit_stride(dout).transpose(1, 2), unit_stride(merged.out).transpose(1, 2)

        def run(tile: _Rectangle) -> list[Tensor]:
            rows, keys, causal, _ = tile
            mask = _tile_mask(tile, q, call) if scoring.mask is None else _mask(scoring.mask, q)
            operands = dout[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows]
            grads = _backward(*operands, merged.lse[:, :, rows], 0.0, causal, attn_mask=mask, scale=scoring.scale)
            return [grad.transpose(1, 2) for grad in grads]

        if keys_are_split:
            dq, dk, dv = (
                torch.cat(parts, 1) if parts[1:] else parts[0] for parts in zip(*map(run, tiles), strict=True)
            )
        else:
            dq = torch.empty_like(q).transpose(1, 2)
            dk, dv = (torch.zeros_like(x, dtype=accumulator_dtype(x.dtype)).transpose(1, 2) for x in (k, v))
            for tile in tiles:
                dq[:, tile.rows], dk_part, dv_part = run(tile)
                dk[:, tile.keys] += dk_part
                dv[:, tile.keys] += dv_part
        if k.shape[1] != kv_heads:
            dk, dv = (x.unflatten(2, (kv_heads, -1)).sum(3) for x in (dk, dv))
        return Gradients(dq, dk.to(q.dtype), dv.to(q.dtype))


@functools.cache
def _reads_grouped_heads() -> bool:
    """Older releases (2.7 is one) index keys by the query head and read out of bounds, so probe inside a buffer."""
    values = torch.arange(2.0, device="cpu").view(1, 2, 1, 1)
    out, _ = _forward(torch.zeros_like(values), values[:, :1], values[:, :1])
    return not out.any()


def _operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not _reads_grouped_heads() and q.shape[2] != k.shape[2]:
        k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    return unit_stride(q).transpose(1, 2), unit_stride(k).transpose(1, 2), unit_stride(v).transpose(1, 2)


def _mask(mask: Tensor | None, q: Tensor) -> Tensor | None:
    if mask is None:
        return None
    if mask.dtype == torch.bool:
        return torch.full_like(mask, -torch.inf, dtype=q.dtype).masked_fill_(mask, 0).contiguous()
    return mask.to(accumulator_dtype(q.dtype)).contiguous()


def _tile_mask(tile: _Rectangle, q: Tensor, call: KernelCall) -> Tensor | None:
    """A small mask costs more to build than to keep, so all layers share it."""
    rows, keys, _, spans = tile
    if spans is None:
        return None

    def build() -> Tensor | None:
        return _mask(~outside(*spans, keys), q)

    return build() if keys.stop - keys.start > SHARED_TOKENS else call.memo(("cpu mask", rows.start, q.dtype), build)


def _rectangles(call: KernelCall, q_len: int, k_len: int) -> tuple[list[_Rectangle], bool]:
    """The kernel calls, in query order, and whether each key belongs to exactly one of them."""

    def build() -> tuple[list[_Rectangle], bool]:
        tiles = list(_cut(call, q_len, k_len))
        return tiles, [0, *(tile.keys.stop for tile in tiles)] == [*(tile.keys.start for tile in tiles), k_len]

    return call.memo(("cpu", q_len, k_len), build)


def _cut(call: KernelCall, q_len: int, k_len: int) -> Iterator[_Rectangle]:
    first, stop = map(torch.from_numpy, spans_of(call, q_len, k_len))
    left, right = call.band
    for q0, q1, k0, k1, count in _neighbours(call.segments or Segments((0, q_len), (0, k_len))):
        if count == 1 and (left is None or left >= k1 - k0 - 1):
            sees_all = right is None or right >= q1 - q0 - 1
            if sees_all or (right == 0 and q1 - q0 == k1 - k0):
                yield _Rectangle(slice(q0, q1), slice(k0, k1), causal=not sees_all)
                continue
        for start in range(q0, q1, TILE_ROWS):
            rows = slice(start, min(start + TILE_ROWS, q1))
            keys = slice(int(first[0, rows.start]), int(stop[0, rows.stop - 1]))
            yield _Rectangle(rows, keys, spans=(first[:, rows], stop[:, rows]))


def _neighbours(segments: Segments) -> list[tuple[int, int, int, int, int]]:
    """Segment bounds with short neighbours joined, each with the number of segments in it."""
    groups: list[tuple[int, int, int, int, int]] = []
    for q0, q1, k0, k1 in segments.bounds():
        count = 1
        if groups and max(q1 - groups[-1][0], k1 - groups[-1][2]) <= SHARED_TOKENS:
            q0, _, k0, _, earlier = groups.pop()
            count += earlier
        groups.append((q0, q1, k0, k1, count))
    return groups


def load() -> list[Kernel]:
    return [CpuFlash()]
