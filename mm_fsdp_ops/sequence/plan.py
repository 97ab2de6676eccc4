"""Which rank holds which token. Pure: no process group, no device."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed.splits import near_even
from mm_fsdp_ops.sequence.balance import WORK_SLACK, Shares, balance, balance_trees
from mm_fsdp_ops.sequence.selection import concatenated_ranges
from mm_fsdp_ops.sequence.tree import Forks
from mm_fsdp_ops.sequence.work import CONTINUING_SURCHARGE, RECURRENT_TOKEN, token_costs

MAX_DOCUMENTS, MAX_RANKS = 2**20, 2**16
"""A plan's memory grows with these two, and not with the tokens."""
RECURRENT = 0
"""In `windows`, a recurrent layer. A negative number is a sparse layer that picks so many keys."""
SLACKS_IF_RECURRENT = WORK_SLACK, 0.15, 1.0
"""A cut slows recurrent layers down, so it may pay to leave attention less balanced. Each of these is tried."""


class Piece(NamedTuple):
    """Tokens `start:stop` of a document."""

    document: int
    start: int
    stop: int


class Run(NamedTuple):
    """Consecutive tokens of one document, as they lie in a tensor."""

    position: int
    """The first token's position in its document. A query's own key has the query's position."""
    at: int
    """The first token's index in the tensor."""
    length: int

    def without_padding(self, visible: np.ndarray) -> list[Run]:
        """The parts of this run that are left. `visible` has a boolean for each of its tokens."""
        edges = np.flatnonzero(np.diff(visible, prepend=False, append=False)).reshape(-1, 2).tolist()
        return [Run(self.position + start, self.at + start, stop - start) for start, stop in edges]


@dataclass(frozen=True, eq=False)
class Plan:
    """Which rank of a context-parallel group holds which token. Tokens count from 0 over all the documents.

    Each ring rank holds some pieces of documents. Its tokens, in order, are then cut near-evenly into U parts for
    Ulysses, and rank `r * U + u` holds part `u` of ring rank `r`.
    """

    lengths: tuple[int, ...]
    """The number of tokens in each document."""
    pieces: tuple[tuple[Piece, ...], ...]
    """For each ring rank, the pieces that it holds, in its order."""
    ulysses_size: int = 1
    causal: bool = True
    visible: np.ndarray | None = None
    """False for each token that is padding. Only callers that shard for themselves leave padding in a plan."""
    forks: Forks | None = None
    """Given if prefixes are shared. Each document is then a branch, with only the tokens that it computes itself."""

    @property
    def ring_size(self) -> int:
        return len(self.pieces)

    @functools.cached_property
    def longest(self) -> int:
        """The length of the longest document."""
        return max(self.lengths, default=0)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """Where each document starts, and then the number of tokens."""
        return np.cumsum([0, *self.lengths])

    @functools.cached_property
    def first_positions(self) -> np.ndarray:
        """The position of each document's first token. It is 0 unless the document continues a shared prefix."""
        return np.zeros(len(self.lengths), np.int64) if self.forks is None else self.forks.positions

    def ancestors(self, document: int) -> list[tuple[int, int]]:
        """The other documents that this one reads, each with the position at which it stops reading that."""
        return [] if self.forks is None else self.forks.ancestors(document)

    @functools.cached_property
    def ring_tokens(self) -> tuple[int, ...]:
        """The number of tokens that each ring rank holds."""
        return tuple(sum(stop - start for _, start, stop in pieces) for pieces in self.pieces)

    @functools.cached_property
    def token_counts(self) -> tuple[int, ...]:
        """The number of tokens that each of the U x R ranks holds."""
        return tuple(count for total in self.ring_tokens for count in near_even(total, self.ulysses_size))

    def token_indices(self, rank: int) -> Tensor:
        """The global tokens that a rank holds, in its order. Together the ranks hold each token once."""
        if not 0 <= rank < len(self.token_counts):
            raise InputError(f"rank is {rank}, but the plan has {len(self.token_counts)} ranks.")
        ring_rank = rank // self.ulysses_size
        documents, starts, stops = np.array(self.pieces[ring_rank], np.int64).reshape(-1, 3).T
        first = sum(self.token_counts[ring_rank * self.ulysses_size : rank])
        earlier = np.cumsum(stops - starts) - (stops - starts)
        end = first + self.token_counts[rank]
        starts, stops = ((starts + bound - earlier).clip(starts, stops) for bound in (first, end))
        return torch.from_numpy(concatenated_ranges(self.offsets[documents] + starts, stops - starts))

    def tokens_at(self, documents: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The global token that each of these documents has at this position, be it in a shared prefix."""
        owners = documents if self.forks is None else self.forks.owners(documents, positions)
        return self.offsets[owners] + positions - self.first_positions[owners]

    def ranks_of(self, tokens: np.ndarray) -> np.ndarray:
        """The rank that holds each of these global tokens."""
        return np.searchsorted(np.cumsum(self.token_counts), self.slots_of(tokens), "right")

    def slots_of(self, tokens: np.ndarray) -> np.ndarray:
        """Where these global tokens lie, if all ranks' tokens are laid end to end."""
        documents, starts, stops = np.array([piece for pieces in self.pieces for piece in pieces]).T
        firsts = self.offsets[documents] + starts
        earlier = np.cumsum(stops - starts) - (stops - starts)
        order = firsts.argsort()
        piece = order[np.searchsorted(firsts[order], tokens, "right") - 1]
        return earlier[piece] + tokens - firsts[piece]

    @functools.cached_property
    def pairs(self) -> tuple[int, ...]:
        """For each ring rank, the query-key pairs that one head computes in a layer with no window."""

        def pairs_of(document: int, start: int, stop: int) -> int:
            if not self.causal:
                return (stop - start) * self.lengths[document]
            return (stop - start) * (2 * int(self.first_positions[document]) + start + stop + 1) // 2

        return tuple(sum(itertools.starmap(pairs_of, pieces)) for pieces in self.pieces)

    @functools.cached_property
    def keys_received(self) -> tuple[int, ...]:
        """For each ring rank, the keys that it fetches from others in such a layer, if no prefix is shared."""
        counts = []
        for pieces in self.pieces:
            read = {document: stop if self.causal else self.lengths[document] for document, _, stop in sorted(pieces)}
            counts.append(sum(read.values()) - sum(stop - start for _, start, stop in pieces))
        return tuple(counts)

    @functools.cached_property
    def runs(self) -> list[dict[int, list[Run]]]:
        """For each ring rank, where its tokens of each document lie in its tensors."""
        by_rank, first_positions = [], self.first_positions.tolist()
        for pieces in self.pieces:
            by_document: dict[int, list[Run]] = {}
            index = 0
            for document, first, end in pieces:
                start, stop = first_positions[document] + first, first_positions[document] + end
                runs = by_document.setdefault(document, [])
                last = runs[-1] if runs else None
                if last and last.position + last.length == start and last.at + last.length == index:
                    runs[-1] = last._replace(length=stop - last.position)
                else:
                    runs.append(Run(start, index, stop - start))
                index += stop - start
            by_rank.append(by_document)
        return by_rank

    @functools.cached_property
    def key_runs(self) -> list[dict[int, list[Run]]]:
        """The same as `runs`, less the padding, which no query reads."""
        visible = self.visible
        if visible is None:
            return self.runs

        def unpadded(document: int, runs: list[Run]) -> list[Run]:
            mask = visible[self.offsets[document] :]
            return [part for run in runs for part in run.without_padding(mask[run.position :][: run.length])]

        return [{document: unpadded(document, runs) for document, runs in held.items()} for held in self.runs]


def plan_sequence(
    lengths: Sequence[int] | Tensor,
    ring_size: int = 1,
    ulysses_size: int = 1,
    causal: bool = True,
    *,
    windows: Sequence[int | None] | None = None,
) -> Plan:
    """Place documents of these lengths, as `shard_batch` does, so that tokens and attention work are both balanced.

    Documents stay whole where they can. No process group is needed, and the same arguments give the same plan.

    Args:
        lengths: The number of tokens in each document.
        ring_size, ulysses_size: The shape of the group, as for `init_parallel_state`.
        causal: False balances the work of bidirectional layers.
        windows: Each layer's `sliding_window`, None for full attention, 0 for a recurrent layer, or `-k` for a sparse
            layer that picks `k` keys. With recurrent layers, fewer documents are cut. The default is full attention.

    Returns:
        A `Plan`. `token_indices(rank)` gives the tokens that a rank holds, in its order, counted from 0 over all the
        documents. `token_counts` has the number of tokens on each of the U x R ranks. For each ring rank, `pairs` has
        the query-key pairs of one head in a layer with no window, and `keys_received` the keys that it fetches from
        other ranks in that layer's forward pass.

    Raises:
        InputError: If a length is negative or no integer, the lengths add up to 0 or to 2**31 or more, there are more
            than 2**20 of them, a size is not a positive integer, a window is no integer, or U x R is over 2**16.
    """
    sizes = _checked_lengths(lengths)
    for name, size in ("ring_size", ring_size), ("ulysses_size", ulysses_size):
        if not isinstance(size, int) or size < 1:
            raise InputError(f"{name} is {size!r}. Pass a positive integer.")
    if ring_size * ulysses_size > MAX_RANKS:
        raise InputError(f"ring_size x ulysses_size is {ring_size * ulysses_size}. Pass at most {MAX_RANKS} ranks.")
    return planned(sizes, ring_size, ulysses_size, causal, checked_windows(windows))


def planned(
    sizes: np.ndarray,
    ring_size: int,
    ulysses_size: int,
    causal: bool,
    layers: list[int | None],
    forks: Forks | None = None,
) -> Plan:
    """`plan_sequence` for arguments that are checked, and for the branches of a tree too."""
    attending = [window for window in layers if window != RECURRENT]
    costs = token_costs(sizes, causal, attending, 0 if forks is None else forks.positions)
    distribute: Callable[..., Shares] = (
        balance if forks is None else functools.partial(balance_trees, is_root=forks.parents < 0)
    )
    # A sparse layer trades no heads, so each rank of a Ulysses group needs a balanced share of its own.
    shares = ulysses_size if any(window is not None and window < 0 for window in layers) else 1
    slacks = SLACKS_IF_RECURRENT if RECURRENT in layers and ring_size * shares > 1 else [WORK_SLACK]
    placements = [_pieces_of(distribute(sizes, costs, ring_size * shares, slack), causal) for slack in slacks]
    if len(placements) > 1:
        placements.sort(key=lambda pieces: _time_in_pairs(pieces, costs, len(attending), layers.count(RECURRENT)))
    pieces = (sum(placements[0][first : first + shares], ()) for first in range(0, ring_size * shares, shares))
    return Plan(tuple(sizes.tolist()), tuple(pieces), ulysses_size, causal, forks=forks)


def _pieces_of(shares: Shares, causal: bool) -> tuple[tuple[Piece, ...], ...]:
    holders = defaultdict(list)
    for rank, held in enumerate(shares):
        for document, count in held:
            holders[document].append((rank, count))
    pieces: list[list[Piece]] = [[] for _ in shares]
    for document in sorted(holders):
        for rank, start, stop in _nested_runs(holders[document], causal):
            pieces[rank].append(Piece(document, start, stop))
    return tuple(map(tuple, pieces))


def _time_in_pairs(pieces: Sequence[Sequence[Piece]], costs: np.ndarray, attending: int, recurrent: int) -> int:
    """Each layer lasts as long as its busiest rank. The sums are of whole numbers, so that all ranks choose alike."""
    attention = recurrence = 0
    for held in pieces:
        documents, starts, stops = np.array(held, np.int64).reshape(-1, 3).T
        tokens = stops - starts
        attention = max(attention, int(tokens @ np.ceil(costs[documents]).astype(np.int64)))
        recurrence = max(recurrence, int(tokens.sum() + CONTINUING_SURCHARGE * tokens[starts > 0].sum()))
    return attending * attention + recurrent * RECURRENT_TOKEN * recurrence


def checked_windows(windows: Any) -> list[int | None]:
    if windows is None:
        return [None]
    is_list = isinstance(windows, list | tuple) and len(windows) > 0
    if not (is_list and all(size is None or isinstance(size, Integral) for size in windows)):
        raise InputError(
            f"windows is {windows!r:.80}. Pass a list with each layer's window, None for full attention, 0 for a "
            "recurrent layer, or -k for a sparse layer that picks k keys."
        )
    return [size and int(size) for size in windows]


def _checked_lengths(lengths: Sequence[int] | Tensor) -> np.ndarray:
    """This reads no further than the limit, since a range or an expanded tensor can be of any length."""
    flat = lengths[: MAX_DOCUMENTS + 1].tolist() if isinstance(lengths, Tensor) and lengths.dim() == 1 else lengths
    given = [] if isinstance(flat, Tensor) else list(itertools.islice(flat, MAX_DOCUMENTS + 1))
    if len(given) > MAX_DOCUMENTS:
        raise InputError(f"lengths has too many documents. Pass at most {MAX_DOCUMENTS}: those of one batch.")
    sizes = np.asarray(given)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or (sizes < 0).any() or not 0 < sizes.sum(dtype=float) < 2**31:
        raise InputError(f"lengths is {lengths!r:.80}. Pass a flat list of token counts, with 1 to 2**31 - 1 in all.")
    return sizes.astype(np.int64)


def _nested_runs(holders: list[tuple[int, int]], causal: bool) -> list[tuple[int, int, int]]:
    """Give each holder an early and a late run, working inwards from both ends of the document.

    A rank reads every key before its last token, so the largest shares go outermost, where they shorten the reach of
    all the others. Equal shares give the classic zigzag.
    """
    length = sum(count for _, count in holders)
    front, back, runs = 0, length, []
    for rank, count in sorted(holders, key=lambda holder: -holder[1]):
        early = count
        if causal and count < back - front:  # An odd token goes to the end that has given up fewer so far.
            early = (count + (front <= length - back)) // 2
        late = count - early
        runs += [(rank, front, front + early), (rank, back - late, back)]
        front, back = front + early, back - late
    return [(rank, start, stop) for rank, start, stop in runs if start < stop]
