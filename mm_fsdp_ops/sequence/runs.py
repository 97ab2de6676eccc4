"""A rank's tokens as runs: stretches of one document that lie together. A run's parent is the run just before it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mm_fsdp_ops.sequence.plan import Plan
from mm_fsdp_ops.sequence.selection import concatenated_ranges
from mm_fsdp_ops.sequence.shard import Shard


class Runs(NamedTuple):
    """All runs of a batch, in the order of the plan's tokens. So a run that has a parent comes right after it."""

    rank: np.ndarray
    """Which rank of the group holds it."""
    start: np.ndarray
    """Its first token, among that rank's tokens."""
    length: np.ndarray
    first_token: np.ndarray
    """Its first token, among the plan's."""
    position: np.ndarray
    """Its first token's position in its document."""
    document: np.ndarray

    @classmethod
    def of(cls, shard: Shard) -> Runs:
        """The group may number its ranks in another order than the plan does."""
        runs = cls.of_plan(shard.plan)
        return runs._replace(rank=np.argsort(shard.state.cp_order)[runs.rank]) if shard.state else runs

    @classmethod
    def of_plan(cls, plan: Plan) -> Runs:
        """With all ranks' tokens laid end to end, a run begins wherever a piece or a rank does."""
        pieces = [piece for held in plan.pieces for piece in held]
        documents, starts, stops = np.array(pieces, np.int64).reshape(-1, 3).T
        piece_edges, rank_edges = np.append(0, np.cumsum(stops - starts)), np.cumsum([0, *plan.token_counts])
        edges = np.union1d(piece_edges, rank_edges)
        firsts = edges[:-1]
        piece, rank = (np.searchsorted(among, firsts, "right") - 1 for among in (piece_edges, rank_edges))
        position = starts[piece] + firsts - piece_edges[piece]
        first_token = plan.offsets[documents[piece]] + position
        table = cls(rank, firsts - rank_edges[rank], np.diff(edges), first_token, position, documents[piece])
        return cls(*(column[table.first_token.argsort()] for column in table))

    @property
    def has_parent(self) -> np.ndarray:
        return self.position > 0

    @property
    def has_child(self) -> np.ndarray:
        return np.append(self.has_parent[1:], False)

    @property
    def depth(self) -> np.ndarray:
        """How many runs of its document come before it."""
        numbers = np.arange(len(self.rank))
        return numbers - np.maximum.accumulate(np.where(self.has_parent, 0, numbers))

    def held_by(self, rank: int) -> np.ndarray:
        """The numbers of a rank's runs, in the order of its tokens."""
        numbers = np.flatnonzero(self.rank == rank)
        return numbers[self.start[numbers].argsort()]

    def tokens_of(self, numbers: np.ndarray) -> np.ndarray:
        """Where the tokens of these runs lie among their rank's."""
        return concatenated_ranges(self.start[numbers], self.length[numbers])
