"""Packs blocks into as few kernel calls as their bands allow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.ops.attention.blocks import Block
from mm_fsdp_ops.ops.attention.kernels.interface import CAUSAL, Band, Call, KernelLayout, Segments


def concatenated_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


class Tokens:
    """A selection of tokens: a view if they are consecutive, or else an index that every layer reuses."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._starts, stops = np.array(list(ranges)).T
        self._lengths = stops - self._starts
        self.count = int(self._lengths.sum())
        self._first = int(self._starts[0]) if (self._starts[1:] == stops[:-1]).all() else None
        self._indices: dict[torch.device, Tensor] = {}

    def are_all(self, count: int) -> bool:
        return self._first == 0 and self.count == count

    def covers(self, x: Tensor) -> bool:
        return self.are_all(x.shape[1])

    def take(self, x: Tensor, dim: int = 1) -> Tensor:
        if self._first is None:
            return x.index_select(dim, self._index(x.device))
        return x if self.count == x.shape[dim] else x.narrow(dim, self._first, self.count)

    def put(self, x: Tensor, values: Tensor, dim: int = 1) -> None:
        if self._first is None:
            x.index_copy_(dim, self._index(x.device), values)
        else:
            x.narrow(dim, self._first, self.count).copy_(values)

    def add(self, x: Tensor, values: Tensor) -> None:
        if self._first is None:
            x.index_add_(1, self._index(x.device), values.to(x.dtype))
        else:
            x.narrow(1, self._first, self.count).add_(values)

    def _index(self, device: torch.device) -> Tensor:
        if device not in self._indices:
            with torch.inference_mode(False):
                self._indices[device] = torch.from_numpy(concatenated_ranges(self._starts, self._lengths)).to(device)
        return self._indices[device]


class Step(NamedTuple):
    """One kernel call. No query occurs in it twice."""

    queries: Tokens
    keys: Tokens
    call: Call


def steps_for(blocks: Iterable[Block], band: Band, layout: KernelLayout) -> list[Step]:
    """`band` is the layer's. Only TND can put several blocks in one call."""
    groups: list[tuple[Band, list[Block]]] = []
    for block in sorted(blocks, key=lambda block: block[:4]):
        for shared, members in groups if layout is KernelLayout.TND else ():
            if members[-1].q1 <= block.q0 and block.fits(shared):
                members.append(block)
                break
        else:
            # A square block is usually a whole document, and the next may be long enough to feel the layer's band.
            square = layout is KernelLayout.TND and block.q1 - block.q0 == block.k1 - block.k0
            groups.append((band if square and block.fits(band) else block.band, [block]))
    return [_step(shared, members, layout) for shared, members in groups]


def _step(band: Band, blocks: list[Block], layout: KernelLayout) -> Step:
    if band.windowed:  # Kernels are faster without a window that no block feels.
        plain = CAUSAL if band.right == 0 else Band(None, None)
        band = plain if all(block.fits(plain) for block in blocks) else band
    segments = Segments.from_lengths((b.q1 - b.q0 for b in blocks), (b.k1 - b.k0 for b in blocks))
    return Step(
        Tokens((block.q0, block.q1) for block in blocks),
        Tokens((block.k0, block.k1) for block in blocks),
        Call(layout, band, segments if layout is KernelLayout.TND else None),
    )
