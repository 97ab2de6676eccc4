"""A rank's tokens as runs: stretches of one document that lie together. A run's parent is the run just before it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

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

    @classmethod
    def of(cls, shard: Shard) -> Runs:
        offsets, columns = shard.plan.offsets, []
        for rank, tokens in enumerate(shard.held):
            positions = tokens - offsets[np.searchsorted(offsets, tokens, "right") - 1]
            starts = np.flatnonzero((np.diff(tokens, prepend=-2) != 1) | (positions == 0))
            lengths = np.diff(starts, append=len(tokens))
            columns.append([np.full_like(starts, rank), starts, lengths, tokens[starts], positions[starts]])
        table = cls(*np.concatenate(columns, axis=1))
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
