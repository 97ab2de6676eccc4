"""What a model lays over a causal layer's band: groups of tokens that see each other, or chunks that do not."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops.attention.kernels.interface import Band
from mm_fsdp_ops.sequence.plan import Piece, Plan
from mm_fsdp_ops.sequence.selection import concatenated_ranges
from mm_fsdp_ops.sequence.shard import Shard
from mm_fsdp_ops.sequence.tree import Forks


@dataclass(frozen=True, eq=False)
class Overlay:
    groups: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    """`[groups, 2]`: the start and stop of each, such as an image's tokens, in the flattened batch and in order."""
    passes_window: bool = False
    """Whether a token also sees the earlier ones of its group that lie outside the layer's window."""
    chunk: int | None = None
    """Each document is cut after every so many tokens, and no token sees across a cut."""

    def groups_in(self, start: int, stop: int) -> list[list[int]]:
        """The groups of the document that has these tokens, counted from its start."""
        first, last = np.searchsorted(self.groups[:, 1], start, "right"), np.searchsorted(self.groups[:, 0], stop)
        return (self.groups[first:last].clip(start, stop) - start).tolist()

    def groups_of(self, plan: Plan, document: int) -> list[list[int]]:
        """The same as positions, for groups that count the plan's tokens."""
        first = int(plan.first_positions[document])
        return [[first + start, first + stop] for start, stop in self.groups_in(*plan.offsets[document : document + 2])]

    def further_bands(self, band: Band) -> list[Band]:
        """What a token sees of its group beside `band`. A negative side leaves out the keys nearest to the query."""
        later_keys = Band(-1, None)
        if self.passes_window and band.left is not None:
            return [later_keys, Band(None, -band.left - 1)]
        return [later_keys]

    def in_plan_of(self, shard: Shard) -> Overlay:
        """With groups that count the plan's tokens."""
        groups = np.searchsorted(shard.real, self.groups)
        if shard.tree is None or not len(groups):
            return dataclasses.replace(self, groups=groups)
        firsts, lasts = shard.sources[groups[:, 0]], shard.sources[groups[:, 1] - 1]
        groups = np.unique(np.stack([firsts, lasts + 1], 1), axis=0)
        branches = np.searchsorted(shard.plan.offsets, [firsts, lasts], "right")
        if (branches[0] != branches[1]).any() or (groups[1:, 0] < groups[:-1, 1]).any():
            raise UnsupportedError(
                "Documents part ways inside a group of tokens that all see each other, such as a bidirectional prompt. "
                "The tokens before that then differ too. Leave out share_prefixes."
            )
        return dataclasses.replace(self, groups=groups)


def chunked_plan(plan: Plan, chunk: int) -> Plan:
    """The same placement, with each chunk as a document. A branch's first chunk may continue one of its parent's."""
    starts = plan.first_positions
    stops = starts + plan.lengths
    counts = -(-stops // chunk) - starts // chunk
    chunk_zero = np.cumsum(counts) - counts - starts // chunk  # The number that a document's chunk 0 would have.
    document, beginnings = np.arange(len(counts)).repeat(counts), concatenated_ranges(starts // chunk, counts) * chunk
    firsts = np.maximum(beginnings, starts[document])
    lengths = np.minimum(beginnings + chunk, stops[document]) - firsts

    def cut(piece: Piece) -> Iterator[Piece]:
        start, stop = int(starts[piece.document]) + piece.start, int(starts[piece.document]) + piece.stop
        for number in (chunk_zero[piece.document] + np.arange(start // chunk, -(-stop // chunk))).tolist():
            yield Piece(number, *(np.array([start, stop]) - firsts[number]).clip(0, lengths[number]).tolist())

    forks = None
    if plan.forks is not None:
        parents = chunk_zero[plan.forks.parents[document]] + beginnings // chunk
        forks = Forks(np.where(firsts > beginnings, parents, -1), firsts - beginnings)
    pieces = tuple(tuple(part for piece in held for part in cut(piece)) for held in plan.pieces)
    return dataclasses.replace(plan, lengths=tuple(lengths.tolist()), pieces=pieces, forks=forks)
