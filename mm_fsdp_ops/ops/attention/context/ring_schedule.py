"""Where each ring rank's tokens lie in their documents. The ring works from this, whoever did the sharding."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mm_fsdp_ops.ops.attention.blocks import Block, Run, blocks_between
from mm_fsdp_ops.ops.attention.geometry import Geometry, visible_runs
from mm_fsdp_ops.ops.attention.kernels.interface import Band
from mm_fsdp_ops.sequence.plan import Piece

Holding = dict[int, list[Run]]
"""One ring rank's runs, by document."""


class Placement(NamedTuple):
    queries: list[Holding]
    keys: list[Holding]
    """The same, less padding."""
    packed: bool
    padded: bool = False

    @classmethod
    def of_pieces(cls, pieces: Sequence[Iterable[Piece]], packed: bool) -> Placement:
        holdings = []
        for held in pieces:
            holding: Holding = {}
            index = 0
            for document, start, stop in held:
                runs = holding.setdefault(document, [])
                if runs and runs[-1].position + runs[-1].length == start:
                    runs[-1] = runs[-1]._replace(length=stop - runs[-1].position)
                else:
                    runs.append(Run(start, index, stop - start))
                index += stop - start
            holdings.append(holding)
        return cls(holdings, holdings, packed)

    @classmethod
    def of_ranges(cls, ranges: Sequence[Sequence[tuple[int, int]]], geometry: Geometry, packed: bool) -> Placement:
        """Each ring rank holds the same ranges of every row. Unless they are all alike, the rows are flattened."""
        offsets, length = geometry.documents.queries, geometry.q_len
        rows = range(geometry.batch if packed or not geometry.dense else 1)

        def pieces(held: Sequence[tuple[int, int]]) -> Iterable[Piece]:
            for start, stop in ((row * length + start, row * length + stop) for row in rows for start, stop in held):
                while start < stop:
                    document = bisect.bisect_right(offsets, start) - 1
                    end = min(stop, offsets[document + 1])
                    yield Piece(document, start - offsets[document], end - offsets[document])
                    start = end

        placement = cls.of_pieces([pieces(held) for held in ranges], packed or geometry.packed)
        if geometry.visible is None:
            return placement
        visible = geometry.visible.ravel()

        def unpadded(document: int, run: Run) -> list[Run]:
            first = offsets[document] + run.position
            return visible_runs(run, visible[first : first + run.length])

        keys = [
            {document: [part for run in runs for part in unpadded(document, run)] for document, runs in holding.items()}
            for holding in placement.queries
        ]
        return placement._replace(keys=keys, padded=True)

    @property
    def longest(self) -> int:
        """The most tokens of one document on one rank."""
        return max(sum(run.length for run in runs) for holding in self.queries for runs in holding.values())

    def blocks(self, reader: int, owner: int, band: Band) -> list[Block]:
        """`reader`'s queries against `owner`'s keys."""
        queries, keys = self.queries[reader], self.keys[owner]
        shared = sorted(queries.keys() & keys.keys())
        return [block for document in shared for block in blocks_between(queries[document], keys[document], band)]
