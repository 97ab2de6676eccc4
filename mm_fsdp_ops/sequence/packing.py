"""Puts whole documents into packs, and the packs into steps of even work.

A saved sampler state names a place in what these functions return, so their results are part of its format. They use
only what numpy keeps the same in every release: raw PCG64 bits, stable sorts and elementwise arithmetic.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

TOKEN_WORK = 24576
"""A token's work outside attention, in query-key pairs, for a dense model of width 4,096."""
SPARE_PACK_RATIO = 100
"""An epoch may have one pack in this many more than it needs. That room lets each epoch mix its documents anew."""
LENGTH_BAND = 16
"""Documents are placed together if their lengths differ by at most one part in this many."""


class EpochPacks(NamedTuple):
    """The packs of all replicas for one epoch."""

    documents: np.ndarray
    """The documents, pack after pack."""
    offsets: np.ndarray
    """Where each pack starts in `documents`, and then its end."""
    packs: np.ndarray
    """`[steps, replicas]`: the pack that each replica takes in each step."""

    def pack(self, step: int, replica: int) -> np.ndarray:
        number = self.packs[step, replica]
        return self.documents[self.offsets[number] : self.offsets[number + 1]]

    def after(self, steps: int) -> np.ndarray:
        """The documents that the first `steps` steps leave unused, in ascending order."""
        unused = np.ones(self.packs.size, bool)
        unused[self.packs[:steps]] = False
        return np.sort(self.documents[np.repeat(unused, np.diff(self.offsets))])


class _StableRandom:
    """Random numbers that depend on the key alone. The methods of numpy's `Generator` may change between releases."""

    def __init__(self, key: Sequence[int]) -> None:
        self._bits = np.random.PCG64(list(key))

    def fractions(self, count: int) -> np.ndarray:
        return (self._bits.random_raw(count) >> np.uint64(11)) * 2.0**-53

    def permutation(self, count: int) -> np.ndarray:
        return _stable_argsort(self._bits.random_raw(count))


def count_steps(lengths: np.ndarray, capacity: int, replicas: int) -> int:
    """The number of steps in every epoch. Each length is between 1 and `capacity`."""
    return _steps_for(sum(repeats for repeats, _ in _first_fit(lengths, capacity)), len(lengths), replicas)


def plan_steps(lengths: np.ndarray, capacity: int, replicas: int, key: Sequence[int]) -> EpochPacks:
    """Pack the documents into `count_steps` steps, in a way that `key` decides.

    A pack is empty only if there are more packs than documents.
    """
    random = _StableRandom(key)
    patterns = _first_fit(lengths, capacity)
    count = replicas * _steps_for(sum(repeats for repeats, _ in patterns), len(lengths), replicas)
    # The longest documents come first, and equal ones in random order.
    order = random.permutation(len(lengths))
    order = order[_stable_argsort(-lengths[order])]
    lengths = lengths[order]
    pack_of = _place(lengths, capacity, count, _packs_of_documents(patterns), random)
    _fill_empty_packs(pack_of, count)
    # A step takes packs of similar work. The steps are shuffled, and so are the replicas within each.
    by_work = _stable_argsort(np.bincount(pack_of, _work(lengths), count)).reshape(-1, replicas)
    replica_order = _stable_argsort(random.fractions(count).reshape(by_work.shape))
    packs = np.take_along_axis(by_work, replica_order, 1)[random.permutation(len(by_work))]
    offsets = np.append(0, np.bincount(pack_of, minlength=count).cumsum())
    return EpochPacks(order[_stable_argsort(pack_of)], offsets, packs)


def _steps_for(packs: int, documents: int, replicas: int) -> int:
    return max(-(-packs // replicas), min(packs + packs // SPARE_PACK_RATIO, documents) // replicas)


def _work(lengths: np.ndarray) -> np.ndarray:
    return lengths * (lengths + float(TOKEN_WORK))


def _stable_argsort(values: np.ndarray) -> np.ndarray:
    return np.argsort(values, kind="stable")


Pattern = tuple[int, dict[int, int]]
"""A number of packs, and how many documents of each length every one of them holds."""


def _first_fit(lengths: np.ndarray, capacity: int) -> list[Pattern]:
    """First-fit decreasing. Equal packs are made at once, so the loop runs over lengths and not over documents."""
    unique, counts = np.unique(lengths, return_counts=True)
    sizes = unique.tolist()
    left = dict(zip(sizes, counts.tolist(), strict=True))
    patterns = []
    while sizes:
        room, end, contents = capacity, len(sizes), {}
        while (end := bisect.bisect_right(sizes, room, 0, end) - 1) >= 0:
            size = sizes[end]
            contents[size] = min(left[size], room // size)
            room -= size * contents[size]
        repeats = min(left[size] // count for size, count in contents.items())
        for size, count in contents.items():
            left[size] -= repeats * count
            if not left[size]:
                del sizes[bisect.bisect_left(sizes, size)]
        patterns.append((repeats, contents))
    return patterns


def _packs_of_documents(patterns: list[Pattern]) -> np.ndarray:
    """The pack of each document, from the longest document to the shortest."""
    runs, first = [], 0
    for repeats, contents in patterns:
        runs += [(-size, first, repeats, per_pack) for size, per_pack in contents.items()]
        first += repeats
    _, firsts, packs, per_pack = np.array(sorted(runs), np.int64).reshape(-1, 4).T
    numbers = np.arange(packs.sum()) + np.repeat(firsts - (packs.cumsum() - packs), packs)
    return np.repeat(numbers, np.repeat(per_pack, packs))


def _place(lengths: np.ndarray, capacity: int, count: int, first_fit: np.ndarray, random: _StableRandom) -> np.ndarray:
    """The pack of each document, for descending `lengths`.

    The first try places all documents freely. Each further one leaves more of the longest where `first_fit` has them.
    """
    for eighths, gaps_first in (0, False), (0, True), (2, True), (4, True), (6, True):
        distributor = _Distributor(lengths, capacity, count, first_fit[: len(lengths) * eighths // 8], random)
        if distributor.distribute(gaps_first):
            return distributor.pack_of
    return first_fit


class _Distributor:
    """Gives documents, longest first, to packs that have little work so far."""

    def __init__(
        self, lengths: np.ndarray, capacity: int, count: int, fixed: np.ndarray, random: _StableRandom
    ) -> None:
        self.lengths, self.random, self.placed = lengths, random, len(fixed)
        self.pack_of = np.append(fixed, np.zeros(len(lengths) - len(fixed), np.int64))
        self.room = capacity - np.bincount(fixed, lengths[: len(fixed)], count).astype(np.int64)
        self.work = np.bincount(fixed, _work(lengths[: len(fixed)]), count).astype(np.float64)

    def distribute(self, gaps_first: bool) -> bool:
        """Return whether all documents fit. With `gaps_first`, packs with room for just one more come first."""
        negated = -self.lengths
        while self.placed < len(self.lengths):
            longest = int(self.lengths[self.placed])
            end = int(np.searchsorted(negated, longest // LENGTH_BAND - longest, "right"))
            packs = np.flatnonzero(self.room >= longest)
            if not len(packs):
                return False
            if gaps_first:
                gaps = packs[self.room[packs] < 2 * longest]
                self._give(_lowest(gaps, self.room[gaps], end - self.placed))
            while self.placed < end:
                packs = packs[self.room[packs] >= longest]
                if not len(packs):
                    break
                # Noise as large as one document's work varies the packs, and the shorter documents make up for it.
                work = self.work[packs] + self.random.fractions(len(packs)) * _work(self.lengths[self.placed])
                self._give(_lowest(packs, work, min(end - self.placed, -(-len(packs) // 2))))
        return True

    def _give(self, packs: np.ndarray) -> None:
        """Give each of these packs one of the next documents."""
        packs = packs[self.random.permutation(len(packs))]
        span = slice(self.placed, self.placed + len(packs))
        self.pack_of[span] = packs
        self.placed = span.stop
        self.room[packs] -= self.lengths[span]
        self.work[packs] += _work(self.lengths[span])


def _lowest(packs: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """The `count` packs with the lowest values. `argpartition` would break ties in its own way on each machine."""
    if count >= len(packs):
        return packs
    border = np.partition(values, count - 1)[count - 1]
    return np.append(packs[values < border], packs[values == border])[:count]


def _fill_empty_packs(pack_of: np.ndarray, count: int) -> None:
    """Move the longest documents that share a pack with a longer one into the empty packs."""
    empty = np.flatnonzero(np.bincount(pack_of, minlength=count) == 0)
    if len(empty):
        movable = np.ones(len(pack_of), bool)
        movable[np.unique(pack_of, return_index=True)[1]] = False
        moved = np.flatnonzero(movable)[: len(empty)]
        pack_of[moved] = empty[: len(moved)]
