"""One attention layer, forward and backward, as the events that each scheme goes through on a rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mm_fsdp_ops.bench.prices import BACKWARD, CAST_MOVES, COPY_MOVES, ELEMENT_BYTES, FORWARD, Direction, Prices
from mm_fsdp_ops.bench.timeline import SELF, Event, Number, Post, Wait, Work
from mm_fsdp_ops.ops.attention.context import ring_schedule
from mm_fsdp_ops.ops.attention.context.ring_schedule import RingSchedule, Stage
from mm_fsdp_ops.sequence.work import computed_pairs

Pass = Callable[[Prices, Direction, Number], Iterator[Event]]
"""The events of one pass over some heads. Its transfers' numbers start with the given one."""


def our_ring(
    schedule: RingSchedule, is_near: Callable[[int], bool], whole: Prices, direction: Direction, prefix: Number
) -> Iterator[Event]:
    """`is_near` tells whether a peer is in this rank's node."""
    prices, own = whole.of_group(schedule.groups), schedule.steps[0].keys
    for action in schedule.forward if direction is FORWARD else schedule.backward:
        if isinstance(action, Stage):
            if not action.step and schedule.groups > 1:
                yield prices.group_copies(own.rows, direction)
            step = schedule.steps[action.step]
            yield from prices.calls(step.calls, schedule.queries, step.keys, direction)
            continue
        number, stage, served = transfer = action.transfer
        if isinstance(action, ring_schedule.Wait):
            yield Wait((*prefix, number))
            yield from (prices.returned(x.rows, len(x.readers), own) for x in served if transfer.returns)
        elif transfer.returns:
            sources = schedule.steps[stage.step].sources if stage else []
            yield Post((*prefix, number), [(x, prices.on_the_ring(rows.count, is_near(x))) for x, _, rows in sources])
        else:
            gathered = [x.rows.count for x in served if not x.rows.is_view]
            yield prices.beside(COPY_MOVES * sum(gathered) * prices.key_bytes, 2 * len(gathered))
            sent = [(peer, prices.on_the_ring(x.rows.count, is_near(peer))) for x in served for peer in x.readers]
            yield Post((*prefix, number), sent)


class EvenRing(NamedTuple):
    """A ring in which all ranks are alike, and so are a rank's steps on fetched keys. One rank stands for all."""

    tokens: float
    own_pairs: float
    steps: int
    pairs: float
    queries: float
    keys: float
    """These three are a step's."""
    near: bool
    """Whether the whole ring is in one node."""

    @classmethod
    def zigzag(cls, lengths: Sequence[int], ranks: int, near: bool) -> EvenRing:
        """The classic placement. Half of a rank's steps have all its queries, and the others its late ones alone."""
        chunks = np.array(lengths) / (2 * ranks)
        own, other = computed_pairs(2 * chunks, 2 * chunks, None, 0), computed_pairs(chunks, 2 * chunks, None, None)
        tokens = sum(lengths) / ranks
        return cls(tokens, own.sum(), ranks - 1, other.sum(), 0.75 * tokens, tokens, near)

    def passed_on(self, prices: Prices, direction: Direction, prefix: Number) -> Iterator[Event]:
        """Keys go round the ring a step ahead of their use, and their gradients a step behind."""
        wire = [(SELF, prices.on_the_ring(self.keys, self.near))]
        for step in range(self.steps + 1):
            if step < self.steps:
                yield Post((*prefix, step, 0), wire)
            yield from self._step(step, prices, direction)
            if step < self.steps:
                yield Wait((*prefix, step, 0))
            if direction is BACKWARD and self.steps:
                if step:
                    yield Wait((*prefix, step - 1, 1))
                    yield prices.beside(BACKWARD.moves * self.keys * prices.key_bytes, 1)
                yield Post((*prefix, step, 1), wire)
        if direction is BACKWARD and self.steps:
            yield Wait((*prefix, self.steps, 1))

    def gathered(self, prices: Prices, direction: Direction, prefix: Number) -> Iterator[Event]:
        """An all-gather of the keys before the first step, and a reduce-scatter of their gradients after the last."""
        wire = [(SELF, prices.on_the_ring(self.keys * self.steps, self.near))]
        yield from (Post((*prefix, 0), wire), Wait((*prefix, 0)))
        for step in range(self.steps + 1):
            yield from self._step(step, prices, direction)
        if direction is BACKWARD:
            yield from (Post((*prefix, 1), wire), Wait((*prefix, 1)))

    def _step(self, step: int, prices: Prices, direction: Direction) -> Iterator[Work]:
        yield prices.kernel(self.pairs if step else self.own_pairs, direction)
        yield prices.statistics(self.queries if step else self.tokens, direction)
        if step and self.steps == 1:
            yield prices.beside(direction.moves * self.queries * prices.query_bytes, direction.launches)
        elif step:
            moves = direction.fp32_moves * self.queries + 2 * CAST_MOVES * self.tokens / self.steps
            yield prices.beside(moves * prices.query_bytes, direction.launches)


class Exchange(NamedTuple):
    """One group of heads under Ulysses. The counts are of heads, for the rank that gets most."""

    prices: Prices
    kv_in: int
    kv_out: int


def layer(inner: Pass, groups: Sequence[Exchange], ulysses: int, tokens: float) -> Iterator[Event]:
    """A Ulysses group moves as one, so one rank stands for it. `tokens` are the group's."""
    for turn, direction in enumerate((FORWARD, BACKWARD)):
        if ulysses == 1:
            yield from inner(groups[0].prices, direction, (turn, 0, 1))
        else:
            yield from _under_ulysses(inner, groups, ulysses, tokens, direction, turn)


def _under_ulysses(
    inner: Pass, groups: Sequence[Exchange], ulysses: int, tokens: float, direction: Direction, turn: int
) -> Iterator[Event]:
    """Each group's input is posted while the group before it is still to compute."""
    first = groups[0].prices
    rate = 1e9 * (first.machine.ulysses_gbs if ulysses <= first.machine.node_size else first.machine.ring_gbs)
    head_bytes, backward = tokens * first.head_dim * ELEMENT_BYTES, direction is BACKWARD

    def copy(heads: float) -> Work:
        return first.beside(COPY_MOVES * heads * head_bytes, 3)

    def exchange(number: Number, heads: float) -> Post:
        return Post(number, [(SELF, heads * head_bytes * (ulysses - 1) / ulysses / rate)], "ulysses")

    arriving = [x.prices.heads + (0 if backward else 2 * x.kv_in) for x in groups]
    leaving = [x.prices.heads + (2 * x.kv_out if backward else 0) for x in groups]
    yield from (copy(arriving[0]), exchange((turn, -1, 0), arriving[0]))
    for number, group in enumerate(groups):
        if number + 1 < len(groups):
            yield from (copy(arriving[number + 1]), exchange((turn, number, 0), arriving[number + 1]))
        yield Wait((turn, number - 1, 0))
        # q, k and v arrive as one record for each token, and Ascend's operator or the ring makes them contiguous.
        yield group.prices.beside(COPY_MOVES * tokens * (group.prices.query_bytes + group.prices.key_bytes), 3)
        yield from inner(group.prices, direction, (turn, number, 1))
        if number:
            yield from (Wait((turn, number - 1, 2)), copy(leaving[number - 1]))
        yield from (copy(backward * leaving[number]), exchange((turn, number, 2), leaving[number]))
    yield from (Wait((turn, len(groups) - 1, 2)), copy(leaving[-1]))
