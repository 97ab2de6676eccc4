"""Ulysses: ranks trade their tokens of all heads for all tokens of some heads. Any token and head counts work."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.distributed.splits import HeadShare, split_heads
from mm_fsdp_ops.ops.attention.engine import Attention, Tape
from mm_fsdp_ops.ops.attention.kernels.interface import (
    AttentionSpec,
    Gradients,
    Kernel,
    KernelCall,
    Partial,
    Scoring,
    accumulator_dtype,
)


def regroup(kernel: Kernel, spec: AttentionSpec, mine: HeadShare) -> Kernel:
    """Kernels need equal groups. A cut through a group (9:3 on two ranks gives 3 + 2) needs local copies of keys."""
    readers = Counter(head // (spec.heads // spec.kv_heads) - mine.kv.start for head in mine.query)
    if len(set(readers.values())) <= 1:
        return kernel
    group = math.gcd(*readers.values())
    index = [kv_head for kv_head, count in readers.items() for _ in range(count // group)]
    return _Regrouped(kernel, torch.tensor(index, device=spec.device))


class _Regrouped(Kernel):
    """Copies KV heads inside each kernel call, so that no exchange carries the copies."""

    def __init__(self, kernel: Kernel, index: Tensor) -> None:
        self._kernel, self._index = kernel, index

    def gap(self, spec: AttentionSpec) -> str | None:
        return self._kernel.gap(spec)

    def has_sinks(self, device: torch.device) -> bool:
        return self._kernel.has_sinks(device)

    def head_dims(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        return self._kernel.head_dims(head_dim, value_dim)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Partial:
        return self._kernel.forward(q, k.index_select(2, self._index), v.index_select(2, self._index), call, scoring)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: KernelCall, scoring: Scoring
    ) -> Gradients:
        copies = k.index_select(2, self._index), v.index_select(2, self._index)
        grads = self._kernel.backward(dout, q, *copies, merged, call, scoring)
        dtype = accumulator_dtype(k.dtype)
        dk, dv = (
            x.new_zeros(x.shape, dtype=dtype).index_add_(2, self._index, grad.to(dtype)).to(x.dtype)
            for x, grad in ((k, grads.key), (v, grads.value))
        )
        return Gradients(grads.query, dk, dv)


class _Cut(NamedTuple):
    """How the heads of one tensor are shared out."""

    by_rank: list[range]
    heads: int
    width: int

    def channels(self, rank: int) -> int:
        return len(self.by_rank[rank]) * self.width


class UlyssesAttention:
    """On the wire a token is one record holding its q, k and v, so what arrives is in order and needs no copy."""

    def __init__(self, inner: Attention, group: dist.ProcessGroup, tokens: Sequence[int], spec: AttentionSpec) -> None:
        self._inner, self._group, self._rank = inner, group, group.rank()
        self._tokens, self._rows = tokens, spec.batch
        query, kv = (list(side) for side in zip(*split_heads(spec.heads, spec.kv_heads, len(tokens)), strict=True))
        self._heads = slice(query[self._rank].start, query[self._rank].stop)
        self._inputs = [
            _Cut(query, spec.heads, spec.head_dim),
            _Cut(kv, spec.kv_heads, spec.head_dim),
            _Cut(kv, spec.kv_heads, spec.value_dim),
        ]
        self._output = [_Cut(query, spec.heads, spec.value_dim)]

    def elements_sent(self) -> tuple[int, int]:
        """To other ranks, in the forward and in the backward pass."""

        def total(scattered: list[_Cut], gathered: list[_Cut]) -> int:
            sent = map(sum, zip(self._splits(scattered)[0], self._splits(gathered)[1], strict=True))
            return sum(count for rank, count in enumerate(sent) if rank != self._rank)

        return total(self._inputs, self._output), total(self._output, self._inputs)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tape]:
        q, k, v = self._to_heads([q, k, v], self._inputs)
        out, tape = v.new_empty(*q.shape[:3], v.shape[3]), Tape([], [])
        if q.shape[2]:  # With more ranks than heads, some get none.
            out, tape = self._inner.forward(q, k, v, self._local(scoring))
        return self._to_tokens([out], self._output)[0], Tape([q, k, v, *tape.tensors], tape.states)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, scoring: Scoring) -> Gradients:
        """The tape has the exchanged q, k and v; the arguments are not read."""
        *grads, _, my_dsinks = self._inner_backward(dout, tape, scoring)
        dsinks = None if scoring.sinks is None else torch.zeros_like(scoring.sinks)
        if dsinks is not None and my_dsinks is not None:
            dsinks[self._heads] = my_dsinks
        dq, dk, dv = self._to_tokens(grads, self._inputs)
        return Gradients(dq, dk, dv, sinks=dsinks)

    def _inner_backward(self, dout: Tensor, tape: Tape, scoring: Scoring) -> Gradients:
        """The exchanged tensors end with this call, before the gradients need their buffers."""
        q, k, v, *tensors = tape.tensors
        tape.tensors.clear()
        (dout,) = self._to_heads([dout], self._output)
        if not q.shape[2]:
            return Gradients(q, k, v)
        return self._inner.backward(dout, q, k, v, Tape(tensors, tape.states), self._local(scoring))

    def _local(self, scoring: Scoring) -> Scoring:
        return scoring if scoring.sinks is None else scoring._replace(sinks=scoring.sinks[self._heads])

    def _splits(self, cuts: list[_Cut]) -> tuple[list[int], list[int]]:
        """The elements of my tokens in each rank's heads, and of each rank's tokens in my heads."""
        record = [self._rows * sum(cut.channels(rank) for cut in cuts) for rank in range(len(self._tokens))]
        return [self._tokens[self._rank] * size for size in record], [n * record[self._rank] for n in self._tokens]

    def _fields(self, buffer: Tensor, tokens: int, cuts: list[_Cut], rank: int) -> list[Tensor]:
        """`[B, tokens, N, D]` views of the records in a buffer, for that rank's heads."""
        channels = [cut.channels(rank) for cut in cuts]
        parts = buffer.view(tokens, self._rows, sum(channels)).transpose(0, 1).split(channels, 2)
        return [x.unflatten(2, (len(cut.by_rank[rank]), cut.width)) for x, cut in zip(parts, cuts, strict=True)]

    def _by_rank(self, buffer: Tensor, cuts: list[_Cut]) -> list[list[Tensor]]:
        parts = buffer.split(self._splits(cuts)[0])
        return [self._fields(part, self._tokens[self._rank], cuts, rank) for rank, part in enumerate(parts)]

    def _to_heads(self, tensors: Sequence[Tensor], cuts: list[_Cut]) -> list[Tensor]:
        outgoing, incoming = self._splits(cuts)
        sent, received = tensors[0].new_empty(sum(outgoing)), tensors[0].new_empty(sum(incoming))
        for rank, fields in enumerate(self._by_rank(sent, cuts)):
            for field, x, cut in zip(fields, tensors, cuts, strict=True):
                field.copy_(x[:, :, cut.by_rank[rank].start : cut.by_rank[rank].stop])
        dist.all_to_all_single(received, sent, incoming, outgoing, group=self._group)
        return self._fields(received, sum(self._tokens), cuts, self._rank)

    def _to_tokens(self, tensors: list[Tensor], cuts: list[_Cut]) -> list[Tensor]:
        """Empties `tensors`, so that at most two copies of them exist at a time."""
        incoming, outgoing = self._splits(cuts)
        if len(tensors) == 1:
            sent = tensors[0].transpose(0, 1).contiguous().view(-1)
        else:
            sent = tensors[0].new_empty(sum(outgoing))
            for field in self._fields(sent, sum(self._tokens), cuts, self._rank):
                field.copy_(tensors.pop(0))
            del field
        tensors.clear()
        received = sent.new_empty(sum(incoming))
        dist.all_to_all_single(received, sent, incoming, outgoing, group=self._group)
        del sent
        by_tensor = zip(*self._by_rank(received, cuts), strict=True)
        return [_joined(parts, cut) for parts, cut in zip(by_tensor, cuts, strict=True)]


def _joined(parts: Sequence[Tensor], cut: _Cut) -> Tensor:
    """A KV head that several ranks read gets the sum of their gradients."""
    if sum(map(len, cut.by_rank)) == cut.heads:
        return torch.cat(tuple(parts), 2)
    first = parts[0]
    total = first.new_zeros(*first.shape[:2], cut.heads, cut.width, dtype=accumulator_dtype(first.dtype))
    for part, heads in zip(parts, cut.by_rank, strict=True):
        total[:, :, heads.start : heads.stop] += part
    return total.to(first.dtype)
