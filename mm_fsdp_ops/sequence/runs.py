"""A rank's tokens as runs: stretches of one document that lie together. A run's parent has the token before it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mm_fsdp_ops.sequence.plan import Plan
from mm_fsdp_ops.sequence.selection import concatenated_ranges
from mm_fsdp_ops.sequence.shard import Shard


class Runs(NamedTuple):
    """All runs of a batch, in the order of the plan's tokens. So a run comes after its parent."""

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
    parent: np.ndarray
    """The run that ends just before it, or -1. The end of a shared prefix has several children."""

    @classmethod
    def of(cls, shard: Shard) -> Runs:
        """The group may number its ranks in another order than the plan does."""
        runs = cls.of_plan(shard.plan)
        return runs._replace(rank=np.argsort(shard.state.cp_order)[runs.rank]) if shard.state else runs

    @classmethod
    def of_plan(cls, plan: Plan) -> Runs:
        """With all ranks' tokens laid end to end, a run begins wherever a piece or a rank does, and at each fork."""
        pieces = [piece for held in plan.pieces for piece in held]
        documents, starts, stops = np.array(pieces, np.int64).reshape(-1, 3).T
        piece_edges, rank_edges = np.append(0, np.cumsum(stops - starts)), np.cumsum([0, *plan.token_counts])
        branches = np.flatnonzero(plan.first_positions)
        fork_edges = plan.slots_of(plan.tokens_at(branches, plan.first_positions[branches] - 1)) + 1
        edges = np.unique(np.concatenate([piece_edges, rank_edges, fork_edges]))
        firsts = edges[:-1]
        piece, rank = (np.searchsorted(among, firsts, "right") - 1 for among in (piece_edges, rank_edges))
        document, index = documents[piece], starts[piece] + firsts - piece_edges[piece]
        first_token, position = plan.offsets[document] + index, plan.first_positions[document] + index

        order = first_token.argsort()
        token_before = plan.tokens_at(document, (position - 1).clip(0))
        parent = np.where(position > 0, np.searchsorted(first_token[order], token_before, "right") - 1, -1)
        columns = rank, firsts - rank_edges[rank], np.diff(edges), first_token, position, document, parent
        return cls(*(column[order] for column in columns))

    @property
    def has_parent(self) -> np.ndarray:
        return self.position > 0

    @property
    def has_child(self) -> np.ndarray:
        return np.isin(np.arange(len(self.rank)), self.parent)

    @property
    def depth(self) -> np.ndarray:
        """How many ancestors it has."""
        depth = np.zeros_like(self.parent)
        for run in np.flatnonzero(self.has_parent):
            depth[run] = depth[self.parent[run]] + 1
        return depth

    def held_by(self, rank: int) -> np.ndarray:
        """The numbers of a rank's runs, in the order of its tokens."""
        numbers = np.flatnonzero(self.rank == rank)
        return numbers[self.start[numbers].argsort()]

    def tokens_of(self, numbers: np.ndarray) -> np.ndarray:
        """Where the tokens of these runs lie among their rank's."""
        return concatenated_ranges(self.start[numbers], self.length[numbers])
