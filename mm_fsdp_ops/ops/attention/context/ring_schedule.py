"""Which keys a ring rank fetches from whom, and which kernel calls it makes on them. Pure: no group, no device."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from mm_fsdp_ops.ops.attention.blocks import Block, blocks_between
from mm_fsdp_ops.ops.attention.kernel_calls import calls_for
from mm_fsdp_ops.ops.attention.kernels.interface import Band, KernelCall, KernelLayout
from mm_fsdp_ops.sequence.plan import Plan
from mm_fsdp_ops.sequence.selection import Selection


class Stage(NamedTuple):
    """One exchange, in which this rank reads the keys of `owner`, and `reader` reads the keys of this rank."""

    owner: int
    incoming: int
    """The number of the owner's keys that this rank reads."""
    calls: list[KernelCall]
    """The kernel calls on those keys."""
    reader: int
    outgoing: Selection | None
    """The keys of this rank that the reader reads."""

    @property
    def idle(self) -> bool:
        return not self.incoming and self.outgoing is None


class RingSchedule(NamedTuple):
    own: list[KernelCall]
    """The kernel calls on this rank's own keys."""
    stages: list[Stage]

    @classmethod
    def of(cls, plan: Plan, rank: int, band: Band, layout: KernelLayout) -> RingSchedule:
        size = plan.ring_size
        stages = []
        for shift in range(1, size):
            owner, reader = (rank - shift) % size, (rank + shift) % size
            blocks = blocks_of(plan, rank, owner, band)
            read, sent = _keys_read(blocks), _keys_read(blocks_of(plan, reader, rank, band))
            calls = calls_for(_rebased(blocks, read), band, layout)
            incoming = sum(stop - start for start, stop in read)
            stages.append(Stage(owner, incoming, calls, reader, Selection(sent) if sent else None))
        return cls(calls_for(blocks_of(plan, rank, rank, band), band, layout), stages)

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
    """Turn the blocks' indices into the owner's keys into indices into the buffer that holds `ranges` of them."""
    starts = [start for start, _ in ranges]
    placed = [0, *itertools.accumulate(stop - start for start, stop in ranges)]
    for block in blocks:
        at = bisect.bisect_right(starts, block.k0) - 1
        shift = placed[at] - starts[at]
        yield block._replace(k0=block.k0 + shift, k1=block.k1 + shift)


def blocks_of(plan: Plan, reader: int, owner: int, band: Band) -> list[Block]:
    """The blocks of one ring rank's queries against another's keys."""
    queries, keys = plan.runs[reader], plan.key_runs[owner]
    shared = sorted(queries.keys() & keys.keys())
    return [block for document in shared for block in blocks_between(queries[document], keys[document], band)]


def longest_share(plan: Plan) -> int:
    """The most tokens of one document that one ring rank holds."""
    return max(sum(run.length for run in runs) for held in plan.runs for runs in held.values())
