"""Moves rows of a tensor from the ranks that hold them to the ranks that want them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mm_fsdp_ops.distributed.collectives import all_to_all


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
