"""PyTorch's fused CPU kernel, called once for each document so that no T x T mask exists."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mm_fsdp_ops.ops.attention.kernels.interface import (
    Call,
    Gradients,
    Kernel,
    KernelLayout,
    Options,
    Partial,
    Problem,
    Segments,
    accumulator_dtype,
    unit_stride,
)
from mm_fsdp_ops.ops.attention.kernels.spans import outside, spans_of

_forward = torch._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

# Neighbouring documents share one masked call while they fit in this many tokens: a call costs more than they do.
SHARED_TOKENS = 64
# The kernel has no window, and its causal mask starts at the top left. Other bands run in masked tiles this high.
TILE_ROWS = 192


class _Piece(NamedTuple):
    rows: slice
    keys: slice
    causal: bool = False
    spans: tuple[Tensor, Tensor] | None = None


class CpuFlash(Kernel):
    backend = "torch"
    name = "cpu-flash"
    dense_layout = KernelLayout.BNSD

    def gap(self, problem: Problem) -> str | None:
        return "softcap" if problem.softcap else "dropout" if problem.dropout else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, options: Options) -> Partial:
        pieces, _ = _pieces(call, q.shape[1], k.shape[1])
        q, k, v = _operands(q, k, v)
        if len(pieces) == 1 and pieces[0].spans is None:
            out, lse = _forward(q, k, v, 0.0, pieces[0].causal, attn_mask=_mask(options.mask, q), scale=options.scale)
            return Partial(out.transpose(1, 2), lse)
        outs, lses = [], []
        for piece in pieces:
            rows, keys, causal, _ = piece
            operands = q[:, :, rows], k[:, :, keys], v[:, :, keys]
            out, lse = _forward(*operands, 0.0, causal, attn_mask=_tile_mask(piece, q), scale=options.scale)
            outs.append(out.transpose(1, 2))
            lses.append(lse.mT)
        return Partial(torch.cat(outs, 1), torch.cat(lses, 1).mT)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: Call, options: Options
    ) -> Gradients:
        pieces, keys_are_split = _pieces(call, q.shape[1], k.shape[1])
        kv_heads = k.shape[2]
        q, k, v = _operands(q, k, v)
        dout, out = unit_stride(dout).transpose(1, 2), unit_stride(merged.out).transpose(1, 2)

        def run(piece: _Piece) -> list[Tensor]:
            rows, keys, causal, _ = piece
            mask = _tile_mask(piece, q) if options.mask is None else _mask(options.mask, q)
            operands = dout[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows]
            grads = _backward(*operands, merged.lse[:, :, rows], 0.0, causal, attn_mask=mask, scale=options.scale)
            return [grad.transpose(1, 2) for grad in grads]

        if keys_are_split:
            dq, dk, dv = (_joined(parts) for parts in zip(*map(run, pieces), strict=True))
        else:
            dq = torch.empty_like(q).transpose(1, 2)
            dk, dv = (torch.zeros_like(x, dtype=accumulator_dtype(x.dtype)).transpose(1, 2) for x in (k, v))
            for piece in pieces:
                dq[:, piece.rows], dk_part, dv_part = run(piece)
                dk[:, piece.keys] += dk_part
                dv[:, piece.keys] += dv_part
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


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _mask(mask: Tensor | None, q: Tensor) -> Tensor | None:
    if mask is None:
        return None
    if mask.dtype == torch.bool:
        return torch.full_like(mask, -torch.inf, dtype=q.dtype).masked_fill_(mask, 0).contiguous()
    return mask.to(accumulator_dtype(q.dtype)).contiguous()


def _tile_mask(piece: _Piece, q: Tensor) -> Tensor | None:
    return None if piece.spans is None else _mask(~outside(*piece.spans, piece.keys), q)


def _pieces(call: Call, q_len: int, k_len: int) -> tuple[list[_Piece], bool]:
    """The kernel calls, in query order, and whether each key belongs to exactly one of them."""

    def build() -> tuple[list[_Piece], bool]:
        pieces = list(_cut(call, q_len, k_len))
        return pieces, [0, *(piece.keys.stop for piece in pieces)] == [*(piece.keys.start for piece in pieces), k_len]

    return call.memo(("cpu", q_len, k_len), build)


def _cut(call: Call, q_len: int, k_len: int) -> Iterator[_Piece]:
    first, stop = map(torch.from_numpy, spans_of(call, q_len, k_len))
    left, right = call.band
    for q0, q1, k0, k1, count in _neighbours(call.segments or Segments((0, q_len), (0, k_len))):
        if count == 1 and (left is None or left >= k1 - k0 - 1):
            sees_all = right is None or right >= q1 - q0 - 1
            if sees_all or (right == 0 and q1 - q0 == k1 - k0):
                yield _Piece(slice(q0, q1), slice(k0, k1), causal=not sees_all)
                continue
        for start in range(q0, q1, TILE_ROWS):
            rows = slice(start, min(start + TILE_ROWS, q1))
            keys = slice(int(first[0, rows.start]), int(stop[0, rows.stop - 1]))
            yield _Piece(rows, keys, spans=(first[:, rows], stop[:, rows]))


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
