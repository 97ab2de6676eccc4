"""Which keys each ring rank fetches from whom, and in which round. Every rank works out the same table.

If the keys that each rank reads are few enough for its budget, they come in one round. Otherwise the heads run in
groups. A group is the same share of every rank's work, so ranks that meet in every round still do not wait for each
other. Only if one group's keys are still too many are they cut into slices, since each slice costs a merge.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mm_fsdp_ops.ops.attention.blocks import clipped
from mm_fsdp_ops.ops.attention.kernels.interface import Band
from mm_fsdp_ops.ops.attention.overlay import Overlay
from mm_fsdp_ops.sequence.plan import Plan
from mm_fsdp_ops.sequence.work import TILE

READ = np.dtype([(x, np.int32) for x in ("reader", "owner", "step", "lane", "document", "position", "at", "length")])
"""A run of keys that one rank reads from another. `position`, `at` and `length` are as in a `Run` of the owner."""
MAX_STEP_KEYS = 2**20
"""Ascend's operator takes no more in a call."""
MAX_GROUPS = NODE_SIZE = 8
NO_STOP = 2**62
MAX_LANES = 3
"""An owner sends a reader a message for each document, up to this many, so that each arrives beside its other keys."""


class Timetable(NamedTuple):
    plan: Plan
    band: Band
    groups: int
    """The number of equal groups of KV heads."""
    budget: int
    """The most keys of one group's heads that a rank holds at a time."""
    reads: list[np.ndarray]
    """For each rank, the runs that it reads, by step. Step 0 is on its own keys, and each further one on a slice."""
    served: list[np.ndarray]
    """For each rank, the runs that others read from it, by reader and then in that reader's order."""
    slices: list[int]
    """The number of each rank's slices."""
    pace: int
    """The rounds that a group takes: as many as any rank has slices."""
    overlay: Overlay | None
    """Its groups count the plan's tokens."""

    @classmethod
    def of(cls, plan: Plan, band: Band, kv_heads: int, budget: int, overlay: Overlay | None = None) -> Timetable:
        """`budget` counts tokens, with all of `kv_heads`."""
        reads = _by(np.concatenate([np.zeros(0, READ), *_reads(plan, band, overlay)]), "reader", plan.ring_size)
        most, in_a_node = max(int(x["length"].sum()) for x in reads), len(plan.token_counts) <= NODE_SIZE
        groups, limit = _split(most, kv_heads, budget, in_a_node)
        reads = [_in_steps(x, limit) for x in reads]
        served, slices = _by(np.concatenate(reads), "owner", len(reads)), [int(x["step"].max(initial=0)) for x in reads]
        return cls(plan, band, groups, budget * groups, reads, served, slices, max(slices), overlay)

    def rounds(self, reader: int, group: int, step: int) -> tuple[int, int]:
        """The round that brings a slice, and the one that takes its gradients back.

        A rank holds two slices at a time, so it asks for the next but one when a slice is done. One that has fewer
        slices than others spreads them evenly over the rounds.
        """
        slices = self.slices[reader]
        earlier = group * slices + step - 1

        def after(done: int) -> int:
            return 1 - (-done * self.pace // slices)

        return earlier if earlier < 2 else after(earlier - 1), after(earlier + 1)


def _split(keys: int, kv_heads: int, budget: int, in_a_node: bool) -> tuple[int, int]:
    """The groups of heads for a rank that reads this many keys, and the most keys in a slice.

    Nothing hides the end of a lone round. Between nodes, where that takes longer, a second group soon pays.
    """
    if keys <= budget and (in_a_node or kv_heads == 1):
        return 1, min(budget, MAX_STEP_KEYS)
    divisors = [count for count in range(1, MAX_GROUPS + 1) if kv_heads % count == 0]
    groups = next((count for count in divisors if keys <= budget * count // 2), divisors[-1])
    return groups, min(budget * groups // 2, MAX_STEP_KEYS)


def default_budget(plan: Plan) -> int:
    """Two to four times the tokens of the fullest rank, and between those half of the batch."""
    return min(max(plan.ring_size // 2, 2), 4) * max(*plan.ring_tokens, 1)


def most_stages(plan: Plan, budget: int) -> int:
    """About the most slices that all ranks fetch in a pass, counting each group of heads, without making the table."""
    return sum(plan.keys_received) // min(budget // 2, MAX_STEP_KEYS // MAX_GROUPS)


def holders_of(plan: Plan) -> dict[int, list[int]]:
    """The ring ranks that hold or read each document, from the one with its first token on, if they are several."""
    holders: dict[int, dict[int, int]] = defaultdict(dict)
    for rank, held in enumerate(plan.runs):
        for document, runs in held.items():
            holders[document][rank] = runs[0].position
            for ancestor, _ in plan.ancestors(document):
                holders[ancestor].setdefault(rank, NO_STOP)
    return {document: sorted(x, key=x.__getitem__) for document, x in sorted(holders.items()) if len(x) > 1}


def _queries_by_document(plan: Plan) -> dict[int, dict[int, list[tuple[int, int, int]]]]:
    """For each document and ring rank, the runs that read it: their start, their end, and where they stop reading."""
    queries: dict[int, dict[int, list[tuple[int, int, int]]]] = defaultdict(lambda: defaultdict(list))
    for rank, held in enumerate(plan.runs):
        for document, runs in held.items():
            for read, stop in (document, NO_STOP), *plan.ancestors(document):
                queries[read][rank] += [(run.position, run.position + run.length, stop) for run in runs]
    return queries


def _reads(plan: Plan, band: Band, overlay: Overlay | None) -> Iterator[np.ndarray]:
    """Each reader starts with the holder before it and goes round, so that no two read from one owner at a time."""
    (left, right), queries = band, _queries_by_document(plan)
    for document, holders in holders_of(plan).items():
        reading = [(number, *run) for number, rank in enumerate(holders) for run in queries[document][rank]]
        reader, q0, q1, stops = np.array(reading, np.int64).T[:, :, None]
        owner, k0, at, length = _keys_of(plan, holders, document, np.unique(stops).tolist())
        k1, firsts = k0 + length, np.flatnonzero(np.diff(reader[:, 0], prepend=-1))
        # Queries read the start of a run that lies after them, and the end of one that lies before them.
        head = np.where(k0 >= q1, length if right is None else (q1 + right - k0).clip(0, length), 0)
        tail = np.where(k1 <= q0, length if left is None else (k1 - q0 + left).clip(0, length), 0)
        for start, stop in overlay.groups_of(plan, document) if overlay else ():
            has_queries = (q0 < stop) & (q1 > start)
            head = np.maximum(head, np.where(has_queries & (k0 >= q1), (stop - k0).clip(0, length), 0))
            if overlay and overlay.passes_window:
                tail = np.maximum(tail, np.where(has_queries & (k1 <= q0), (k1 - start).clip(0, length), 0))
        head, tail = (np.maximum.reduceat(part * (k1 <= stops), firsts) for part in (head, tail))
        sizes = np.stack([head, np.minimum(tail, length - head)], 2)
        sizes[owner, np.arange(len(owner))] = 0
        readers, runs, ends = sizes.nonzero()
        order = np.argsort((readers - owner[runs]) % len(holders), kind="stable")
        readers, runs, ends = readers[order], runs[order], ends[order]

        reads = np.zeros(len(runs), READ)
        reads["reader"], reads["owner"] = np.take(holders, readers), np.take(holders, owner[runs])
        reads["document"], reads["length"] = document, sizes[readers, runs, ends]
        skipped = ends * (length[runs] - reads["length"])
        reads["position"], reads["at"] = k0[runs] + skipped, at[runs] + skipped
        yield reads


def _keys_of(plan: Plan, holders: list[int], document: int, stops: list[int]) -> np.ndarray:
    """Four rows: the holder's number among `holders`, and the fields of its run. Runs end where branches leave."""
    found = []
    for number, rank in enumerate(holders):
        for start, stop in itertools.pairwise([0, *stops]):
            found += [(number, *run) for run in clipped(plan.key_runs[rank].get(document, ()), start, stop)]
    return np.array(found, np.int64).reshape(-1, 4).T


def _by(reads: np.ndarray, field: str, ranks: int) -> list[np.ndarray]:
    reads = reads[np.argsort(reads[field], kind="stable")]
    return np.split(reads, np.searchsorted(reads[field], range(1, ranks)))


def _in_steps(reads: np.ndarray, limit: int) -> np.ndarray:
    """Put each owner's runs together, and cut them into even slices of at most `limit` keys."""
    if not len(reads):
        return reads
    _, first, owners = np.unique(reads["owner"], return_index=True, return_inverse=True)
    reads = reads[np.lexsort((reads["at"], first[owners]))]
    starts, total = np.cumsum(reads["length"], dtype=np.int64) - reads["length"], int(reads["length"].sum())
    size = min(-(-total // (-(-total // limit) * TILE)) * TILE, limit)
    cuts = np.union1d(starts, np.arange(0, total, size))
    source = np.searchsorted(starts, cuts, "right") - 1
    reads = reads[source]
    reads["position"] += cuts - starts[source]
    reads["at"] += cuts - starts[source]
    reads["length"], reads["step"] = np.diff(cuts, append=total), cuts // size + 1
    reads["lane"] = _lanes(reads)
    return reads


def _lanes(reads: np.ndarray) -> np.ndarray | int:
    """Number the documents that come from each owner in each step. If they are too many, they share one message."""
    owner, step, document = (np.diff(reads[field], prepend=-1) != 0 for field in ("owner", "step", "document"))
    count = np.cumsum(owner | step | document)
    lanes = count - np.maximum.accumulate(count * (owner | step))
    return lanes if lanes.max() < MAX_LANES else 0
