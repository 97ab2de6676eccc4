"""Ring attention: a rank keeps its queries, and fetches the keys that they read straight from their owners.

This file only carries out a `RingSchedule`. Keys are sent from where they lie, and arrive where the kernel reads them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mm_fsdp_ops.distributed.link import Handle, Link, Parcel
from mm_fsdp_ops.ops.attention.accumulators import GradientSum
from mm_fsdp_ops.ops.attention.context.ring_schedule import Post, Program, RingSchedule, Stage, Transfer, Wait
from mm_fsdp_ops.ops.attention.engine import BackwardPass, ForwardPass, Tape
from mm_fsdp_ops.ops.attention.kernels.interface import Gradients, Kernel, Scoring, accumulator_dtype


class RingGroup(NamedTuple):
    """The query heads that read one of the equal groups of KV heads, and the kernel for them."""

    heads: slice
    kernel: Kernel

    def part_of(self, x: Tensor) -> Tensor:
        """Several calls read it, so it is copied once here if each of them would copy it."""
        if self.heads == slice(0, x.shape[2]):
            return x
        return x[:, :, self.heads].contiguous() if self.kernel.copies_strided else x[:, :, self.heads]


class RingAttention:
    def __init__(self, groups: Sequence[RingGroup], schedule: RingSchedule, link: Link) -> None:
        self._groups, self._schedule, self._link = groups, schedule, link

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tape]:
        schedule, traffic = self._schedule, _Traffic(self._schedule, self._link, k, v)
        stages, out, lses, states = traffic.run(schedule.forward), _ByHeads(q.shape[2]), [], []
        for group in self._groups:
            heads, kernel = group
            running = ForwardPass(kernel, group.part_of(q), v.shape[3], scoring.of_heads(heads), schedule.queries)
            for step in schedule.steps:
                running.run(step.calls, *traffic.keys_for(next(stages)))
            part, lse = running.finish()
            out.put(heads, part)
            lses.append(lse)
            states += running.states
            del running, part
        next(stages, None)
        return out.whole, Tape([out.whole, _joined(lses, 1)], states)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, scoring: Scoring) -> Gradients:
        schedule, traffic, (out, lse) = self._schedule, _Traffic(self._schedule, self._link, k, v), tape.tensors
        stages, states, dq, dsinks = traffic.run(schedule.backward), iter(tape.states), _ByHeads(q.shape[2]), []
        for group in self._groups:
            heads, kernel = group
            merged, sinks = Tape([group.part_of(out), lse[:, heads]], []), scoring.of_heads(heads)
            running = BackwardPass(kernel, group.part_of(dout), group.part_of(q), merged, sinks, schedule.queries)
            for step in schedule.steps:
                stage = next(stages)
                running.run(step.calls, states, *traffic.keys_for(stage), *traffic.sums_for(stage))
            part, _, for_sinks = running.finish()
            dq.put(heads, part)
            dsinks += [] if for_sinks is None else [for_sinks]
            del running, merged, part
        next(stages, None)
        return Gradients(dq.whole, *traffic.own_gradients(), sinks=_joined(dsinks, 0) if dsinks else None)


class _Traffic:
    """The buffers of one pass. On the wire they are `[tokens, B, N, D]`, so that a range of tokens is contiguous."""

    def __init__(self, schedule: RingSchedule, link: Link, k: Tensor, v: Tensor) -> None:
        self._schedule, self._link = schedule, link
        self._own = [list(parts) for parts in zip(*(x.chunk(schedule.groups, 2) for x in (k, v)), strict=True)]
        self._wire: dict[int, list[Tensor]] = {}
        """The own keys of the groups that are being sent."""
        self._fetched: dict[Stage, list[Tensor]] = {}
        self._sums: dict[Stage, list[GradientSum]] = {}
        self._posted: dict[int, tuple[Handle, list[list[Tensor]]]] = {}

    def run(self, program: Program) -> Iterator[Stage]:
        """Post and wait as the program says, and yield each stage when its keys are here."""
        for action in program:
            if isinstance(action, Post):
                (self._post_gradients if action.transfer.returns else self._post_keys)(action.transfer)
            elif isinstance(action, Wait):
                self._wait(action.transfer)
            else:
                yield action

    def keys_for(self, stage: Stage) -> tuple[Tensor, Tensor]:
        """A stage's keys and values. Fetched ones are freed when the caller lets go of them."""
        self._wire.pop(stage.group - 1, None)
        wire = self._fetched.pop(stage) if stage.step else self._wire.get(stage.group)
        k, v = _swapped(wire) if wire else self._own[stage.group]
        return k, v

    def sums_for(self, stage: Stage) -> list[GradientSum]:
        self._sums[stage] = [GradientSum(x, self._schedule.steps[stage.step].keys) for x in self._own[stage.group]]
        return self._sums[stage]

    def own_gradients(self) -> tuple[Tensor, Tensor]:
        by_group = (self._sums.pop(Stage(group, 0)) for group in range(len(self._own)))
        dk, dv = (_joined([x.total() for x in sums], 2) for sums in zip(*by_group, strict=True))
        return dk, dv

    def _post_keys(self, transfer: Transfer) -> None:
        sent, received = [], []
        for group, lane, rows, readers in transfer.served:
            if group not in self._wire:
                self._wire[group] = _on_the_wire(self._own[group])
            tensors = [rows.take(x, 0) for x in self._wire[group]]
            sent += [Parcel(reader, lane, tensors) for reader in readers]
        if stage := transfer.stage:
            self._fetched[stage] = self._empty(self._schedule.steps[stage.step].keys.rows)
            received = self._by_source(stage, self._fetched[stage])
        self._posted[transfer.number] = self._link.post(transfer.number, sent, received), []

    def _post_gradients(self, transfer: Transfer) -> None:
        """The kernel has rounded them to the input dtype already, so they travel in it."""
        stacks = [self._empty(len(x.readers), x.rows.count) for x in transfer.served]
        received = [
            Parcel(reader, served.lane, [x[number] for x in stack])
            for served, stack in zip(transfer.served, stacks, strict=True)
            for number, reader in enumerate(served.readers)
        ]
        sent = []
        if stage := transfer.stage:
            sent = self._by_source(stage, _on_the_wire([x.total() for x in self._sums.pop(stage)]))
        self._posted[transfer.number] = self._link.post(transfer.number, sent, received), stacks

    def _wait(self, transfer: Transfer) -> None:
        wait, stacks = self._posted.pop(transfer.number)
        wait()
        for (group, _, rows, _), stack in zip(transfer.served, stacks, strict=False):
            for total, terms in zip(self._sums[Stage(group, 0)], stack, strict=True):
                term = terms[0] if len(terms) == 1 else terms.sum(0, dtype=accumulator_dtype(terms.dtype))
                total.add(rows, term.transpose(0, 1))

    def _by_source(self, stage: Stage, tensors: list[Tensor]) -> list[Parcel]:
        sources = self._schedule.steps[stage.step].sources
        return [Parcel(peer, lane, [rows.take(x, 0) for x in tensors]) for peer, lane, rows in sources]

    def _empty(self, *leading: int) -> list[Tensor]:
        return [x.new_empty(*leading, len(x), *x.shape[2:]) for x in self._own[0]]


class _ByHeads:
    """A `[B, S, N, D]` result that the groups fill in. A lone group's is taken as it is."""

    whole: Tensor

    def __init__(self, heads: int) -> None:
        self._heads = heads

    def put(self, heads: slice, part: Tensor) -> None:
        if part.shape[2] == self._heads:
            self.whole = part
            return
        if heads.start == 0:
            self.whole = part.new_empty(*part.shape[:2], self._heads, part.shape[3])
        self.whole[:, :, heads] = part


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _swapped(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.transpose(0, 1) for x in tensors]


def _on_the_wire(tensors: Sequence[Tensor]) -> list[Tensor]:
    """This copies nothing if they are one contiguous row."""
    return [x.contiguous() for x in _swapped(tensors)]
