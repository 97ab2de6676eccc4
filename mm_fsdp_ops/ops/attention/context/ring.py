"""Ring attention. At stage `s` a rank fetches, straight from rank `r - s`, only the keys that its queries read.

Each fetch runs while the stage before it computes, so a rank holds at most two peers' keys. A stage in which a rank
neither reads nor is read costs it no call.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.ops.attention.blocks import Block
from mm_fsdp_ops.ops.attention.context.ring_schedule import Placement
from mm_fsdp_ops.ops.attention.engine import BackwardPass, ForwardPass, GradientSum, Tape
from mm_fsdp_ops.ops.attention.kernel_calls import Step, Tokens, steps_for
from mm_fsdp_ops.ops.attention.kernels.interface import Band, Gradients, Kernel, KernelLayout, Options


class Stage(NamedTuple):
    owner: int
    incoming: int
    """The number of the owner's keys that this rank reads."""
    steps: list[Step]
    """On those keys."""
    reader: int
    outgoing: Tokens | None
    """The keys of this rank that the reader reads."""

    @property
    def idle(self) -> bool:
        return not self.incoming and self.outgoing is None


class Schedule(NamedTuple):
    own: list[Step]
    stages: list[Stage]

    @classmethod
    def of(cls, placement: Placement, rank: int, band: Band, layout: KernelLayout) -> Schedule:
        size = len(placement.queries)
        stages = []
        for shift in range(1, size):
            owner, reader = (rank - shift) % size, (rank + shift) % size
            blocks = placement.blocks(rank, owner, band)
            read, sent = _keys_read(blocks), _keys_read(placement.blocks(reader, rank, band))
            steps = steps_for(_rebased(blocks, read), band, layout)
            incoming = sum(stop - start for start, stop in read)
            stages.append(Stage(owner, incoming, steps, reader, Tokens(sent) if sent else None))
        return cls(steps_for(placement.blocks(rank, rank, band), band, layout), stages)

    @property
    def keys_sent(self) -> int:
        return sum(stage.outgoing.count for stage in self.stages if stage.outgoing)

    @property
    def keys_received(self) -> int:
        return sum(stage.incoming for stage in self.stages)


def _keys_read(blocks: list[Block]) -> list[tuple[int, int]]:
    ranges: list[tuple[int, int]] = []
    for start, stop in sorted((block.k0, block.k1) for block in blocks):
        if ranges and start <= ranges[-1][1]:
            start, stop = ranges[-1][0], max(stop, ranges.pop()[1])
        ranges.append((start, stop))
    return ranges


def _rebased(blocks: list[Block], ranges: list[tuple[int, int]]) -> Iterator[Block]:
    """From the owner's key indices to those of the buffer that holds `ranges`."""
    starts = [start for start, _ in ranges]
    placed = [0, *itertools.accumulate(stop - start for start, stop in ranges)]
    for block in blocks:
        at = bisect.bisect_right(starts, block.k0) - 1
        shift = placed[at] - starts[at]
        yield block._replace(k0=block.k0 + shift, k1=block.k1 + shift)


class _Exchange:
    """Sends one pair of key-like and value-like tensors and receives another, each in one buffer. Ranks are global."""

    def __init__(
        self, group: dist.ProcessGroup, like: tuple[Tensor, Tensor], sent: list[Tensor], to: int, count: int, of: int
    ) -> None:
        self._like = like
        self._operations = []  # They keep the buffers alive until the transfer ends.
        if sent:
            buffer, parts = self._buffer(sent[0].shape[1])
            for part, x in zip(parts, sent, strict=True):
                part.copy_(x)
            self._operations.append(dist.P2POp(dist.isend, buffer, to, group))
        buffer, self._received = self._buffer(count)
        if count:
            self._operations.append(dist.P2POp(dist.irecv, buffer, of, group))
        self._requests = dist.batch_isend_irecv(self._operations) if self._operations else []

    def _buffer(self, tokens: int) -> tuple[Tensor, list[Tensor]]:
        rows, _, heads, _ = self._like[0].shape
        sizes = [rows * tokens * heads * x.shape[3] for x in self._like]
        buffer = self._like[0].new_empty(sum(sizes))
        parts = zip(buffer.split(sizes), self._like, strict=True)
        return buffer, [part.view(rows, tokens, heads, x.shape[3]) for part, x in parts]

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        self._operations.clear()
        self._requests.clear()
        return self._received


class RingAttention:
    """Messages match by order alone, and NCCL and HCCL run a group's calls one after another.

    So every rank posts its share of one common sequence: fetch 1, fetch 2, return 1, fetch 3, return 2 and so on. The
    backward pass steps through its idle stages to keep that order. The forward pass has no returns, and may skip them.
    """

    def __init__(self, kernel: Kernel, schedule: Schedule, group: dist.ProcessGroup) -> None:
        self._kernel, self._own, self._group = kernel, schedule.own, group
        ranks = dist.get_process_group_ranks(group)
        self._stages = [
            stage._replace(owner=ranks[stage.owner], reader=ranks[stage.reader]) for stage in schedule.stages
        ]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tape]:
        running = ForwardPass(self._kernel, q, v.shape[3], options)
        fetched = self._prefetch(k, v, [stage for stage in self._stages if not stage.idle])
        running.run(self._own, k, v)
        for stage, (keys, values) in fetched:
            running.run(stage.steps, keys, values)
        out, lse = running.finish()
        return out, Tape([out, lse], running.states)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, options: Options) -> Gradients:
        """The rank's own keys come last, so that their compute hides the return of the last gradients."""
        running = BackwardPass(self._kernel, dout, q, tape, options)
        dk, dv = GradientSum(k), GradientSum(v)
        returning: list[tuple[Tokens | None, _Exchange]] = []

        def collect() -> None:
            while returning:
                tokens, exchange = returning.pop()
                for total, term in zip((dk, dv), exchange.wait(), strict=True):
                    if tokens is not None:
                        total.add(tokens, term)

        def differentiate(stage: Stage, fetched: list[Tensor]) -> None:
            theirs = GradientSum(fetched[0]), GradientSum(fetched[1])
            running.run(stage.steps, states, fetched.pop(0), fetched.pop(), *theirs)  # They end with this stage.
            collect()
            # The kernel has rounded these to the input dtype already, so sending them in it loses nothing.
            sent = [grad.total() for grad in theirs if stage.incoming]
            count = stage.outgoing.count if stage.outgoing else 0
            returning.append((stage.outgoing, _Exchange(self._group, (k, v), sent, stage.owner, count, stage.reader)))

        states = iter(tape.states[len(self._own) :])
        for stage, fetched in self._prefetch(k, v, self._stages):
            if not stage.idle:
                differentiate(stage, fetched)
        running.run(self._own, iter(tape.states), k, v, dk, dv)
        collect()
        return running.finish(dk, dv)

    def _prefetch(self, k: Tensor, v: Tensor, stages: list[Stage]) -> Iterator[tuple[Stage, list[Tensor]]]:
        """Start the first fetch now, and each later one just before the previous stage's keys are handed out."""
        exchanges = (
            _Exchange(self._group, (k, v), [tokens.take(k), tokens.take(v)] if tokens else [], reader, incoming, owner)
            for owner, incoming, _, reader, tokens in stages
        )

        def arrivals(exchange: _Exchange | None) -> Iterator[tuple[Stage, list[Tensor]]]:
            for stage in stages:
                assert exchange is not None
                received, exchange = exchange.wait(), next(exchanges, None)
                yield stage, received

        return arrivals(next(exchanges, None))
