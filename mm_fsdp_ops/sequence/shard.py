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
from mm_fsdp_ops.sequence.tree import Tree


class Shard:
    """A plan, this rank's place in it, and how the plan's tokens map back to the batch. Padding is in no plan.

    This is a plain class, since FSDP2 rebuilds dataclasses and tuples on their way into a layer.
    """

    def __init__(
        self,
        plan: Plan,
        state: ParallelState | None,
        shape: tuple[int, int],
        real: np.ndarray,
        holes: bool = False,
        positions: range = range(0),
        tree: Tree | None = None,
        lengths: Sequence[int] | None = None,
    ) -> None:
        self.plan = plan
        self.state = state
        """None if this rank holds all of the plan's tokens."""
        self.is_one_row = True
        """False if the model gets the batch in its own shape and with its padding."""
        self.shape = shape
        """The rows and columns of the whole batch."""
        self.real = real
        """The index of each real token in the flattened batch."""
        self.lengths = plan.lengths if lengths is None else tuple(lengths)
        """Of the batch's documents. They are the plan's too, unless prefixes are shared."""
        self.tree = tree
        """Given if prefixes are shared."""
        self.kept = real if tree is None else real[tree.originals]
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
        self.compared_media = np.zeros(0, bool)
        """With shared prefixes, for each real token, whether its media were compared with those of its copies."""

    @classmethod
    def whole(cls, documents: Documents) -> Shard:
        """An unsharded batch, so that code for many ranks serves one rank too."""
        lengths = tuple(documents.lengths.tolist())
        pieces = tuple(Piece(document, 0, length) for document, length in enumerate(lengths))
        shard = cls(Plan(lengths, (pieces,)), None, documents.shape, documents.kept, documents.holes)
        shard.is_one_row = False
        return shard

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
        return np.arange(self.count) if self.is_one_row else self.kept

    @property
    def offsets(self) -> np.ndarray:
        """Where each of the batch's documents starts among the real tokens, and then their number."""
        return np.cumsum([0, *self.lengths])

    @property
    def sources(self) -> np.ndarray:
        """For each real token, the token of the plan that stands for it."""
        return np.arange(len(self.real)) if self.tree is None else self.tree.sources

    @functools.cached_property
    def copies(self) -> np.ndarray:
        """For each token of the plan, how many of the batch's tokens it stands for."""
        return np.bincount(self.sources)
