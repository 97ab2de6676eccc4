"""Ring attention. At stage `s` a rank fetches, straight from rank `r - s`, only the keys that its queries read.

Each fetch runs while the stage before it computes, so a rank holds at most two peers' keys. A stage in which a rank
neither reads nor is read costs it no call.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.ops.attention.context.ring_schedule import RingSchedule, Stage
from mm_fsdp_ops.ops.attention.engine import BackwardPass, ForwardPass, GradientSum, Tape
from mm_fsdp_ops.ops.attention.kernels.interface import Gradients, Kernel, Scoring
from mm_fsdp_ops.sequence.selection import Selection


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
    backward pass calls through its idle stages to keep that order. The forward pass has no returns, and may skip them.
    """

    def __init__(self, kernel: Kernel, schedule: RingSchedule, group: dist.ProcessGroup) -> None:
        self._kernel, self._own, self._group = kernel, schedule.own, group
        ranks = dist.get_process_group_ranks(group)
        self._stages = [
            stage._replace(owner=ranks[stage.owner], reader=ranks[stage.reader]) for stage in schedule.stages
        ]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tape]:
        running = ForwardPass(self._kernel, q, v.shape[3], scoring)
        fetched = self._prefetch(k, v, [stage for stage in self._stages if not stage.idle])
        running.run(self._own, k, v)
        for stage, (keys, values) in fetched:
            running.run(stage.calls, keys, values)
        out, lse = running.finish()
        return out, Tape([out, lse], running.states)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, scoring: Scoring) -> Gradients:
        """The rank's own keys come last, so that their compute hides the return of the last gradients."""
        running = BackwardPass(self._kernel, dout, q, tape, scoring)
        dk, dv = GradientSum(k), GradientSum(v)
        returning: list[tuple[Selection | None, _Exchange]] = []

        def collect() -> None:
            while returning:
                tokens, exchange = returning.pop()
                for total, term in zip((dk, dv), exchange.wait(), strict=True):
                    if tokens is not None:
                        total.add(tokens, term)

        def differentiate(stage: Stage, fetched: list[Tensor]) -> None:
            theirs = GradientSum(fetched[0]), GradientSum(fetched[1])
            running.run(stage.calls, states, fetched.pop(0), fetched.pop(), *theirs)  # They end with this stage.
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
