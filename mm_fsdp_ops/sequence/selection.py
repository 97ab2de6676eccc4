"""Picks some of a tensor's tokens, as a view wherever that is possible."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def concatenated_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, joined."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def among_zeros(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """`count` rows of zeros, with `rows` at `index`. Differentiable, also when there are no rows.

    Two rules of Ascend shape this. An out-of-place `index_copy` with an empty index leaves its whole result unwritten.
    And a copy into a tensor that needs a gradient has `index_fill` for its backward, which may sync for every index.
    """
    return rows.new_zeros(count, *rows.shape[1:]).index_copy_(0, index, rows)


class Selection:
    """Some `(start, stop)` ranges of tokens: a view if they are consecutive, or else an index that layers share."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._starts, stops = np.array(list(ranges)).T
        self._lengths = stops - self._starts
        self.count = int(self._lengths.sum())
        self.start, self.stop = int(self._starts.min()), int(stops.max())
        self.is_view = bool((self._starts[1:] == stops[:-1]).all())
        self._indices: dict[torch.device, Tensor] = {}

    @property
    def may_repeat(self) -> bool:
        """False if it is certain that no token occurs twice."""
        return not self.is_view and bool((np.diff(self._starts) < self._lengths[:-1]).any())

    def within(self, outer: Selection) -> Selection:
        """The same tokens, in the view that `outer` takes."""
        starts = self._starts - outer.start
        return Selection(zip(starts, starts + self._lengths, strict=True))

    def are_all(self, count: int) -> bool:
        return self.is_view and self.start == 0 and self.count == count

    def covers(self, tensor: Tensor) -> bool:
        return self.are_all(tensor.shape[1])

    def take(self, tensor: Tensor, dim: int = 1) -> Tensor:
        if not self.is_view:
            return tensor.index_select(dim, self._index(tensor.device))
        return tensor if self.count == tensor.shape[dim] else tensor.narrow(dim, self.start, self.count)

    def put(self, tensor: Tensor, values: Tensor, dim: int = 1) -> None:
        if self.is_view:
            self.take(tensor, dim).copy_(values)
        else:
            tensor.index_copy_(dim, self._index(tensor.device), values.to(tensor.dtype))

    def add(self, tensor: Tensor, values: Tensor) -> None:
        if self.is_view:
            self.take(tensor).add_(values)
        elif values.itemsize > tensor.itemsize:  # Round the sum, and not the term too. No token may repeat.
            self.put(tensor, self.take(tensor) + values)
        else:
            tensor.index_add_(1, self._index(tensor.device), values.to(tensor.dtype))

    def _index(self, device: torch.device) -> Tensor:
        if device not in self._indices:
            with torch.inference_mode(False):
                self._indices[device] = torch.from_numpy(concatenated_ranges(self._starts, self._lengths)).to(device)
        return self._indices[device]
