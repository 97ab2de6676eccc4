"""One rank's part of a batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.distributed import ProcessGroup

from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.sequence.documents import Documents
from mm_fsdp_ops.sequence.plan import Piece, Plan, plan_sequence


class Shard:
    """A plan, this rank's place in it, and how the plan's tokens map back to the batch. Padding is in no plan.

    This is a plain class, since FSDP2 rebuilds dataclasses and tuples on their way into a layer.
    """

    def __init__(
        self,
        plan: Plan,
        state: ParallelState | None,
        shape: tuple[int, int],
        kept: np.ndarray,
        holes: bool = False,
        positions: range = range(0),
    ) -> None:
        self.plan = plan
        self.state = state
        """None if the batch is not sharded: this rank then holds it whole, in its own shape and with its padding."""
        self.shape = shape
        """The rows and columns of the whole batch."""
        self.kept = kept
        """For each token of the plan, its index in the flattened batch."""
        self.holes = holes
        """Whether padding was taken from inside a document."""
        self.positions = positions
        """From the lowest position in the whole batch to the highest."""
        self.count = plan.token_counts[state.cp_rank if state else 0]
        """The number of real tokens on this rank. A rank with none runs one filler token, which nothing reads."""
        self.whole_batch: dict[str, Any] = {}
        """The inputs as they were before sharding."""
        self.media: list[str] = []
        """The names of its images, video and audio. They stay where they are; a tower moves only its own share."""

    @classmethod
    def whole(cls, documents: Documents) -> Shard:
        """An unsharded batch, so that code for many ranks serves one rank too."""
        lengths = tuple(documents.lengths.tolist())
        pieces = tuple(Piece(document, 0, length) for document, length in enumerate(lengths))
        return cls(Plan(lengths, (pieces,)), None, documents.shape, documents.kept, documents.holes)

    @classmethod
    def of_row(cls, lengths: Sequence[int], state: ParallelState | None) -> Shard:
        """One packed row with no padding, as checks and benchmarks need it."""
        sizes = (state.ring_size, state.ulysses_size) if state else (1, 1)
        return cls(plan_sequence(lengths, *sizes), state, (1, sum(lengths)), np.arange(sum(lengths)))

    def __repr__(self) -> str:
        return f"Shard({self.count} of {len(self.kept)} tokens, rank {self.rank} of {len(self.plan.token_counts)})"

    @property
    def group(self) -> ProcessGroup | None:
        return self.state.cp_group if self.state else None

    @property
    def rank(self) -> int:
        """This rank's number in `group`."""
        return self.state.cp_group.rank() if self.state else 0

    @functools.cached_property
    def held(self) -> list[np.ndarray]:
        """For each rank of `group`, the plan's tokens that it holds, in its order."""
        return [self.plan.token_indices(rank).numpy() for rank in (self.state.cp_order if self.state else [0])]

    @property
    def own_tokens(self) -> np.ndarray:
        """Where this rank's tokens, or its filler token, lie in the flattened batch."""
        return self.kept[self.held[self.rank]] if self.count else self.kept[:1]

    @property
    def places(self) -> np.ndarray:
        """Where this rank's real tokens lie in its own flattened input."""
        return np.arange(self.count) if self.state else self.kept
