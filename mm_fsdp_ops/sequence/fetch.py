"""A batch's real tokens and the ranks that hold them, for the layers that work on tokens outside attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mm_fsdp_ops.sequence.documents import Documents
from mm_fsdp_ops.sequence.gather import all_to_all
from mm_fsdp_ops.sequence.shard import Shard


class Spread(NamedTuple):
    """Tokens count from 0 over the documents, padding left out. Ranks are those of `group`."""

    lengths: np.ndarray
    """Of the documents."""
    held: list[np.ndarray]
    """Each rank's tokens, in its order."""
    places: np.ndarray
    """Where this rank's tokens lie in its flattened batch."""
    group: ProcessGroup | None = None

    @classmethod
    def of_shard(cls, shard: Shard) -> Spread:
        held = [shard.plan.token_indices(rank).numpy() for rank in shard.state.cp_order]
        return cls(np.array(shard.plan.lengths), held, np.arange(shard.count), shard.state.cp_group)

    @classmethod
    def of_documents(cls, documents: Documents) -> Spread:
        """One rank holds everything."""
        return cls(documents.lengths, [np.arange(len(documents.kept))], documents.kept)

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.lengths])


class Fetch:
    """Gives each rank the rows that it wants, from whichever ranks hold them. Differentiable, in one all-to-all.

    `held` and `wanted` number the rows of every rank. Each row is held once, and may be wanted any number of times.
    """

    def __init__(
        self, held: Sequence[np.ndarray], wanted: Sequence[np.ndarray], group: ProcessGroup | None, device: torch.device
    ) -> None:
        holder, slot = np.empty((2, sum(map(len, held))), np.int64)
        for rank, rows in enumerate(held):
            holder[rows], slot[rows] = rank, np.arange(len(rows))
        me = 0 if group is None else group.rank()
        sent, sources = [slot[rows[holder[rows] == me]] for rows in wanted], holder[wanted[me]]
        self._splits = [len(x) for x in sent], np.bincount(sources, minlength=len(held)).tolist()
        self._sent = torch.from_numpy(np.concatenate(sent)).to(device)
        self._order = torch.from_numpy(sources.argsort(kind="stable").argsort()).to(device)
        self._group = group

    def __call__(self, x: Tensor) -> Tensor:
        """Rows of `x` past those that this rank holds are ignored."""
        sent = x.index_select(0, self._sent)
        return (
            sent if self._group is None else all_to_all(sent, *self._splits, self._group).index_select(0, self._order)
        )
