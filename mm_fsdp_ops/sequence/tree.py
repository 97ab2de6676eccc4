"""Finds what the documents of a batch have in common from their start. Pure: no process group, no device.

Each document becomes a branch: the tokens that it computes itself, behind a prefix that it reads from other branches. A
token is shared only if the next one is the same too. So every computed token predicts one target, and every document
has at least one token of its own.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from mm_fsdp_ops.sequence.selection import concatenated_ranges


class Forks(NamedTuple):
    """Where each branch leaves another. A branch comes after its parent, and right before its own descendants."""

    parents: np.ndarray
    """The branch that has the token just before this one's first, or -1."""
    positions: np.ndarray
    """The position of the branch's first token, which is the length of the prefix that it reads."""

    def ancestors(self, branch: int) -> list[tuple[int, int]]:
        """Each branch that this one reads, and the position at which it stops reading that."""
        found = []
        while self.parents[branch] >= 0:
            found.append((int(self.parents[branch]), int(self.positions[branch])))
            branch = found[-1][0]
        return found

    def owners(self, branches: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The branch that computes the token which each of these sees at this position."""
        while (is_earlier := positions < self.positions[branches]).any():
            branches = np.where(is_earlier, self.parents[branches], branches)
        return branches


class Tree(NamedTuple):
    """The batch's tokens count over its documents in their order. Computed tokens count over the branches."""

    lengths: np.ndarray
    """Of the branches."""
    forks: Forks
    originals: np.ndarray
    """For each computed token, the batch's token that it was taken from."""
    sources: np.ndarray
    """For each of the batch's tokens, the computed token that stands for it."""

    @property
    def saving(self) -> float:
        """The share of the batch's tokens that need not be computed."""
        return 1 - len(self.originals) / len(self.sources)


def find_tree(records: np.ndarray, lengths: np.ndarray) -> Tree:
    """`records` has a row of integers for each token. Two tokens are the same if their rows are."""
    offsets = np.append(0, np.cumsum(lengths))
    documents = [records[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]
    by_content = sorted(range(len(documents)), key=lambda number: documents[number].tobytes())
    shared = [max(_common_length(documents[a], documents[b]) - 1, 0) for a, b in itertools.pairwise(by_content)]
    order, parents, positions = _branches(by_content, shared)

    branch_of = np.append(order.argsort(), -1)
    forks = Forks(branch_of[parents[order]], positions[order])
    own_lengths = lengths[order] - forks.positions
    originals = concatenated_ranges(offsets[order] + forks.positions, own_lengths)
    sources = np.empty(offsets[-1], np.int64)
    sources[originals] = np.arange(len(originals))
    for document in order[forks.positions > 0].tolist():  # A parent's sources are known by then.
        own, inherited, count = offsets[document], offsets[parents[document]], positions[document]
        sources[own : own + count] = sources[inherited : inherited + count]
    return Tree(own_lengths, forks, originals, sources)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = (first[:length] != second[:length]).ravel()
    place = int(differs.argmax())
    return place // first.shape[1] if differs[place] else length


def _branches(by_content: list[int], shared_with_next: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The documents in the order of their branches. Then, for each document, its parent and where it leaves that.

    At a fork, the side with the most documents continues the branch. So no branch has more than log2(documents)
    ancestors, however deep the tree is.
    """
    parents, positions = np.full(len(by_content), -1), np.zeros(len(by_content), np.int64)

    def joined(position: int, sides: list[list[int]]) -> list[int]:
        main, *others = sorted(sides, key=lambda side: (-len(side), side[0]))
        for side in others:
            parents[side[0]], positions[side[0]] = main[0], position
            main += side
        return main

    open_forks: list[tuple[int, list[list[int]]]] = [(0, [])]
    for document, shared in zip(by_content, [*shared_with_next, 0], strict=True):
        side = [document]
        while shared < open_forks[-1][0]:
            position, sides = open_forks.pop()
            side = joined(position, [*sides, side])
        if shared > open_forks[-1][0]:
            open_forks.append((shared, []))
        open_forks[-1][1].append(side)
    return np.array([document for tree in sorted(open_forks[0][1]) for document in tree]), parents, positions
