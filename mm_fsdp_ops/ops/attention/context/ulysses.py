"""Ulysses: ranks trade their tokens of all heads for all tokens of some heads. Any token and head counts work.

A rank's heads run in a few groups, so that one group travels while another computes, and buffers are a group's size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.distributed.link import Handle
from mm_fsdp_ops.distributed.splits import HeadShare, even_ranges, split_heads
from mm_fsdp_ops.ops.attention.context.head_exchange import Cut, HeadExchange
from mm_fsdp_ops.ops.attention.engine import Attention, Tape
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Gradients, Scoring, accumulator_dtype

MAX_GROUPS = 4
LEAST_GROUP_VALUES = 2**19
"""In a group's queries. The exchange of a smaller group would be mostly latency."""
NONE = range(0)


class HeadGroup(NamedTuple):
    """Some of one rank's heads."""

    heads: HeadShare
    kv_in: range
    """The KV heads that travel with its queries. If it reads others, an earlier group has brought them."""
    kv_out: range
    """The KV heads whose gradients are complete once it has run."""

    @property
    def queries(self) -> slice:
        return slice(self.heads.query.start, self.heads.query.stop)


def head_groups(
    heads: int, kv_heads: int, ranks: int, values_per_head: int, under_ring: bool
) -> list[tuple[HeadGroup, ...]]:
    """For each group, every rank's part of it. No KV head travels twice, in this exchange or in a ring's inside it.

    So groups end where KV heads do, unless a rank has just one and there is no ring.
    """
    shares, readers = split_heads(heads, kv_heads, ranks), heads // kv_heads
    by_query = [len(share.kv) == 1 and not under_ring for share in shares]
    parts = max(len(share.query if split else share.kv) for share, split in zip(shares, by_query, strict=True))
    count = max(min(MAX_GROUPS, parts, len(shares[0].query) * values_per_head // LEAST_GROUP_VALUES), 1)

    def groups(share: HeadShare, split: bool) -> list[HeadGroup]:
        if split:
            return [
                HeadGroup(HeadShare(query, share.kv), NONE if i else share.kv, share.kv if i == count - 1 else NONE)
                for i, query in enumerate(even_ranges(share.query, count))
            ]
        return [HeadGroup(part, part.kv, part.kv) for part in share.by_kv(count, readers)]

    return list(zip(*map(groups, shares, by_query), strict=True))


class _Stage(NamedTuple):
    """One group of heads on this rank."""

    mine: HeadGroup
    inner: Attention | None
    """None if this rank has no heads in the group."""
    inputs: HeadExchange
    output: HeadExchange
    gradients: HeadExchange


class UlyssesAttention:
    def __init__(
        self,
        inner: Callable[[HeadShare], Attention],
        groups: Sequence[Sequence[HeadGroup]],
        group: dist.ProcessGroup,
        tokens: Sequence[int],
        spec: AttentionSpec,
    ) -> None:
        """`inner` makes the attention for some heads. `tokens` has the length of a row on each rank."""
        self._spec, self._tokens = spec, tokens[group.rank()]
        self._shares_kv = sum(len(x.kv_out) for parts in groups for x in parts) > spec.kv_heads

        def stage(parts: Sequence[HeadGroup]) -> _Stage:
            mine, queries = parts[group.rank()], [x.heads.query for x in parts]

            def with_keys(kv: list[range]) -> HeadExchange:
                cuts = Cut(queries, spec.head_dim), Cut(kv, spec.head_dim), Cut(kv, spec.value_dim)
                return HeadExchange(group, tokens, spec.batch, cuts)

            return _Stage(
                mine,
                inner(mine.heads) if mine.heads.query else None,
                with_keys([x.kv_in for x in parts]),
                HeadExchange(group, tokens, spec.batch, [Cut(queries, spec.value_dim)]),
                with_keys([x.kv_out for x in parts]),
            )

        self._stages = list(map(stage, groups))

    def elements_sent(self) -> tuple[int, int]:
        """To other ranks, in the forward and in the backward pass."""
        return (
            sum(x.inputs.elements_sent(True) + x.output.elements_sent(False) for x in self._stages),
            sum(x.output.elements_sent(True) + x.gradients.elements_sent(False) for x in self._stages),
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tape]:
        out, tape, kv = v.new_empty(*q.shape[:3], v.shape[3]), Tape([], []), list[Tensor]()
        arriving, leaving = [self._stages[0].inputs.to_heads([q, k, v])], list[Handle]()
        for number, stage in enumerate(self._stages, 1):
            arriving += [later.inputs.to_heads([q, k, v]) for later in self._stages[number : number + 1]]
            queries, *brought = arriving.pop(0)()
            kv = brought if stage.mine.kv_in or not kv else kv
            part, inner = queries.new_empty(*queries.shape[:2], 0, v.shape[3]), Tape([], [])
            if stage.inner:
                part, inner = stage.inner.forward(queries, kv[0], kv[1], scoring.of_heads(stage.mine.queries))
            tape.tensors.extend([queries, *kv, *inner.tensors])
            tape.states.append((3 + len(inner.tensors), inner.states))
            _finish(leaving)
            leaving.append(stage.output.to_tokens([part], [out], [False]))
        _finish(leaving)
        return out, tape

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, scoring: Scoring) -> Gradients:
        """The tape has the exchanged q, k and v; the arguments are not read."""
        dsinks = None if scoring.sinks is None else torch.zeros_like(scoring.sinks)
        results: list[Tensor] = []
        unsent: list[Tensor] = []
        arriving, leaving = [self._stages[0].output.to_heads([dout])], list[Handle]()
        for number, stage in enumerate(self._stages, 1):
            arriving += [later.output.to_heads([dout]) for later in self._stages[number : number + 1]]
            grads = _differentiate(stage, arriving.pop(0)()[0], tape, number - 1, scoring, dsinks)
            _finish(leaving)
            _hold_back(grads, unsent, stage.mine)
            results = results or self._blank_gradients(dout)
            leaving.append(stage.gradients.to_tokens(grads, results, [False, self._shares_kv, self._shares_kv]))
        _finish(leaving)
        dq, dk, dv = (x.to(dout.dtype) for x in results)
        return Gradients(dq, dk, dv, sinks=dsinks)

    def _blank_gradients(self, like: Tensor) -> list[Tensor]:
        """A KV head that several ranks read gets the sum of their gradients."""
        spec = self._spec
        make, dtype = (like.new_zeros, accumulator_dtype(like.dtype)) if self._shares_kv else (like.new_empty, None)
        kv = (make((spec.batch, self._tokens, spec.kv_heads, x), dtype=dtype) for x in (spec.head_dim, spec.value_dim))
        return [like.new_empty(spec.batch, self._tokens, spec.heads, spec.head_dim), *kv]


def _differentiate(
    stage: _Stage, dout: Tensor, tape: Tape, number: int, scoring: Scoring, dsinks: Tensor | None
) -> list[Tensor]:
    """It takes the group's tensors off the tape, so that they are freed before its gradients need their buffers."""
    count, states = tape.states[number]
    q, k, v, *tensors = (tape.tensors.pop(0) for _ in range(count))
    if stage.inner is None:
        return [q, k[:, :, :0], v[:, :, :0]]
    grads = stage.inner.backward(dout, q, k, v, Tape(tensors, states), scoring.of_heads(stage.mine.queries))
    if dsinks is not None and grads.sinks is not None:
        dsinks[stage.mine.queries] = grads.sinks
    return [grads.query, grads.key, grads.value]


def _hold_back(grads: list[Tensor], unsent: list[Tensor], mine: HeadGroup) -> None:
    """Where groups share a KV head, add its gradients up in `unsent`, and give them to the last group."""
    if mine.kv_in == mine.kv_out == mine.heads.kv:
        return
    if not unsent:
        unsent += [x.to(accumulator_dtype(x.dtype)) for x in grads[1:]]
    elif mine.heads.query:
        for total, term in zip(unsent, grads[1:], strict=True):
            total.add_(term)
    grads[1:] = [x[:, :, : len(mine.kv_out)] for x in unsent]


def _finish(leaving: list[Handle]) -> None:
    while leaving:
        leaving.pop()()
