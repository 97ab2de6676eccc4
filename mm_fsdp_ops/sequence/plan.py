"""Which rank holds which token. Pure: no process group, no device."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.ops.attention.kernel_calls import concatenated_ranges
from mm_fsdp_ops.sequence.balance import balance


class Piece(NamedTuple):
    """Tokens `start:stop` of a document."""

    document: int
    start: int
    stop: int


def near_even(total: int, parts: int) -> list[int]:
    """The first `total % parts` sizes are one larger."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def splits(ranks: int) -> list[tuple[int, int]]:
    """Every `(ulysses_size, ring_size)` with this product."""
    return [(ulysses, ranks // ulysses) for ulysses in range(1, ranks + 1) if ranks % ulysses == 0]


@dataclass(frozen=True, eq=False)
class Plan:
    """A ring rank's pieces, in order, are cut near-evenly over Ulysses. Rank `r * U + u` has cut `u`."""

    lengths: tuple[int, ...]
    pieces: tuple[tuple[Piece, ...], ...]
    ulysses_size: int
    causal: bool

    @property
    def ring_size(self) -> int:
        return len(self.pieces)

    @functools.cached_property
    def longest(self) -> int:
        return max(self.lengths, default=0)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.lengths])

    @functools.cached_property
    def token_counts(self) -> tuple[int, ...]:
        """For each rank."""
        held = (sum(stop - start for _, start, stop in pieces) for pieces in self.pieces)
        return tuple(count for total in held for count in near_even(total, self.ulysses_size))

    def token_indices(self, rank: int) -> Tensor:
        """The global tokens that a rank holds, in its order. Together the ranks hold each token once."""
        if not 0 <= rank < len(self.token_counts):
            raise InputError(f"rank is {rank}, but the plan has {len(self.token_counts)} ranks.")
        ring_rank = rank // self.ulysses_size
        documents, starts, stops = np.array(self.pieces[ring_rank], np.int64).reshape(-1, 3).T
        first = sum(self.token_counts[ring_rank * self.ulysses_size : rank])
        indices = concatenated_ranges(self.offsets[documents] + starts, stops - starts)
        return torch.from_numpy(indices[first : first + self.token_counts[rank]])

    @functools.cached_property
    def pairs(self) -> tuple[int, ...]:
        """For each ring rank, the query-key pairs that one head computes in a layer with no window."""
        return tuple(
            sum(
                (stop - start) * (start + stop + 1) // 2 if self.causal else (stop - start) * self.lengths[document]
                for document, start, stop in pieces
            )
            for pieces in self.pieces
        )

    @functools.cached_property
    def keys_received(self) -> tuple[int, ...]:
        """For each ring rank, the keys that it fetches from others in the forward pass of such a layer."""
        counts = []
        for pieces in self.pieces:
            read = {document: stop if self.causal else self.lengths[document] for document, _, stop in pieces}
            counts.append(sum(read.values()) - sum(stop - start for _, start, stop in pieces))
        return tuple(counts)


def plan_sequence(
    lengths: Sequence[int] | Tensor, ring_size: int = 1, ulysses_size: int = 1, causal: bool = True
) -> Plan:
    """Place documents of these lengths, as `shard_batch` does, so that tokens and attention work are both balanced.

    Documents stay whole where they can. The same arguments give the same plan on every rank.
    """
    sizes = np.asarray(lengths.tolist() if isinstance(lengths, Tensor) else list(lengths))
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or (sizes < 0).any() or not 0 < sizes.sum() < 2**31:
        raise InputError(f"lengths is {lengths!r:.80}. Pass a flat list of token counts, with 1 to 2**31 - 1 in all.")
    for name, size in ("ring_size", ring_size), ("ulysses_size", ulysses_size):
        if not isinstance(size, int) or size < 1:
            raise InputError(f"{name} is {size!r}. Pass a positive integer.")
    holders = defaultdict(list)
    for rank, shares in enumerate(balance(sizes.astype(np.int64), ring_size)):
        for document, count in shares:
            holders[document].append((rank, count))
    pieces: list[list[Piece]] = [[] for _ in range(ring_size)]
    for document in sorted(holders):
        for rank, start, stop in _nest(holders[document], causal):
            pieces[rank].append(Piece(document, start, stop))
    return Plan(tuple(sizes.tolist()), tuple(map(tuple, pieces)), ulysses_size, causal)


def _nest(holders: list[tuple[int, int]], causal: bool) -> list[tuple[int, int, int]]:
    """Give each holder an early and a late run, working inwards from both ends of the document.

    A rank reads every key before its last token, so the largest shares go outermost, where they shorten the reach of
    all the others. Equal shares give the classic zigzag.
    """
    length = sum(count for _, count in holders)
    front, back, runs = 0, length, []
    for rank, count in sorted(holders, key=lambda holder: -holder[1]):
        early = (count + (front <= length - back)) // 2 if causal and count < back - front else count
        runs += [(rank, front, front + early), (rank, back - (count - early), back)]
        front, back = front + early, back - (count - early)
    return [run for run in runs if run[1] < run[2]]
