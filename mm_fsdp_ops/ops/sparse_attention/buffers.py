"""Brings each rank all the keys that its queries may pick, in the order of their positions.

A model may pool every few tokens of a document into one entry, and pick among those. A plain key is an entry of one
token. The rank that holds an entry's last token computes the entry.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.sequence.fetch import Fetch
from mm_fsdp_ops.sequence.runs import Runs
from mm_fsdp_ops.sequence.selection import concatenated_ranges
from mm_fsdp_ops.sequence.shard import Shard


class Span(NamedTuple):
    """A run of this rank's queries, and where its keys are."""

    at: int
    """The first query's index among this rank's tokens."""
    position: int
    """The first query's position in its document."""
    length: int
    base: int
    """The buffer's row for the document's entry 0. Entry `n` is in row `base + n`."""

    @property
    def stop(self) -> int:
        return self.position + self.length

    def between(self, start: int, stop: int) -> Span:
        """Its queries at these positions. The result may be empty."""
        first = min(max(start, self.position), self.stop)
        return Span(self.at + first - self.position, first, max(min(stop, self.stop) - first, 0), self.base)

    def in_tiles(self, height: int) -> list[Span]:
        """Cut at multiples of `height`, so that a tile lies alike in its document on any mesh."""
        starts = range(self.position // height * height, self.stop, height) if self.length else ()
        return [self.between(start, start + height) for start in starts]


class Buffer:
    """For one batch, and entries of `size` tokens. With a `reach`, a run gets only so many of the keys before it."""

    def __init__(self, shard: Shard, runs: Runs, device: torch.device, size: int = 1, reach: int | None = None) -> None:
        is_last = (_positions(runs) + 1) % size == 0
        entry_ending_at = np.cumsum(is_last) - 1
        held = [entry_ending_at[tokens[is_last[tokens]]] for tokens in shard.held]

        wanted = []
        for rank in range(len(held)):
            own = runs.held_by(rank)
            documents, starts, stops, stretch_of_run = _stretches(runs, own, size, reach)
            counts = stops - starts
            last_positions = (concatenated_ranges(starts, counts) + 1) * size - 1
            wanted.append(entry_ending_at[shard.plan.tokens_at(documents.repeat(counts), last_positions)])
            if rank == shard.rank:
                bases = (np.cumsum(counts) - stops)[stretch_of_run]
                columns = runs.start[own], runs.position[own], runs.length[own], bases
                self.spans = [Span(*fields) for fields in np.stack(columns, 1).tolist()]

        self.size, self.rows, self._own_entries = size, len(wanted[shard.rank]), len(held[shard.rank])
        self._fetch = None
        if not all(map(np.array_equal, held, wanted)):
            self._fetch = Fetch(held, wanted, shard.group, device)

    @property
    def rows_exchanged(self) -> tuple[int, ...]:
        """How many go to other ranks, and how many come from them."""
        return (0, 0) if self._fetch is None else self._fetch.rows_exchanged

    def filled_from(self, entries: Tensor) -> Tensor:
        """From this rank's own entries, in the order of its tokens. Differentiable. Every rank calls this."""
        return entries[: self._own_entries] if self._fetch is None else self._fetch(entries)


def _positions(runs: Runs) -> np.ndarray:
    """Of all the plan's tokens."""
    return concatenated_ranges(runs.position, runs.length)


def _stretches(runs: Runs, own: np.ndarray, size: int, reach: int | None) -> tuple[np.ndarray, ...]:
    """The document, first entry and end of each stretch of a rank's buffer, and the stretch that each run reads."""
    stops = (runs.position[own] + runs.length[own]) // size
    if reach is not None:
        return runs.document[own], (runs.position[own] - reach).clip(0), stops, np.arange(len(own))
    documents, stretch_of_run = np.unique(runs.document[own], return_inverse=True)
    furthest = np.zeros(len(documents), np.int64)
    np.maximum.at(furthest, stretch_of_run, stops)
    return documents, np.zeros_like(furthest), furthest, stretch_of_run


class Groups:
    """The tokens from which this rank pools its entries: each entry's own `size`, and `lead` tokens before those."""

    def __init__(self, shard: Shard, runs: Runs, device: torch.device, size: int, lead: int) -> None:
        positions, documents = _positions(runs), runs.document.repeat(runs.length)
        self._width, wanted = lead + size, []
        for rank, tokens in enumerate(shard.held):
            last = tokens[(positions[tokens] + 1) % size == 0]
            if not len(last):  # The weights that pool must get a gradient on every rank. Nothing reads this entry.
                last = np.zeros(1, np.int64)
            # Before a document's start, its first token is repeated. Models give those places no weight.
            members = (positions[last, None] + np.arange(1 - self._width, 1)).clip(0)
            wanted.append(shard.plan.tokens_at(documents[last].repeat(self._width), members.ravel()))
            if rank == shard.rank:
                self.starts = sent_to(device, members[:, lead].copy())
                """The position of each entry's first token."""
        self._fetch = Fetch(shard.held, wanted, shard.group, device)

    def of(self, states: Tensor) -> Tensor:
        """From `[tokens, channels]` to `[entries, lead + size, channels]`. Differentiable. Every rank calls this."""
        return self._fetch(states).unflatten(0, (-1, self._width))
