"""Decides how many tokens of which document each ring rank holds.

An early and a late run of equal length cost the same for each token wherever they lie in their document, so a token's
work is proportional to the document's length. Each rank in turn takes tokens from the longest documents left and from
the shortest, in the one proportion that gives it both its share of tokens and its share of work. What is left then has
the same mean cost as before, so the next rank can do likewise. That balances any batch exactly with at most two cuts
for each rank, and a cut is skipped whenever whole documents come close enough.
"""

from __future__ import annotations

import bisect

import numpy as np

# The running total over the ranks may miss its target by this fraction of one rank's share. So a single rank misses its
# own share by at most twice as much.
TOKEN_SLACK, WORK_SLACK = 0.006, 0.01
MAX_TRADES, MAX_CANDIDATES = 8, 128


def balance(lengths: np.ndarray, ranks: int) -> list[list[tuple[int, int]]]:
    """Return, for each rank, the `(document, token count)` pairs that it holds."""
    order = np.argsort(-lengths, kind="stable")
    left, cost = lengths[order], lengths[order] + 1
    total_tokens, total_work = int(left.sum()), int(left @ cost)
    slack = TOKEN_SLACK * total_tokens / ranks, WORK_SLACK * total_work / ranks
    shares = []
    for remaining in reversed(range(ranks)):
        alive = left > 0
        order, left, cost = order[alive], left[alive], cost[alive]
        tokens = int(left.sum()) - total_tokens * remaining // ranks
        work = int(left @ cost) - total_work * remaining / ranks
        taken = _take(left, cost, tokens, work, slack) if remaining and len(left) else left
        shares.append(list(zip(order[taken > 0].tolist(), taken[taken > 0].tolist(), strict=True)))
        left = left - taken
    return shares


def _take(left: np.ndarray, cost: np.ndarray, tokens: int, work: float, slack: tuple[float, float]) -> np.ndarray:
    """Choose how many tokens of each document one rank takes. The documents are sorted from longest to shortest.

    The exact answer cuts one long and one short document. Whole documents are tried first, and then a cut of the long
    one alone.
    """
    if tokens <= 0:
        return np.zeros_like(left)
    long = _from_front(left, _tokens_from_longest(left, cost, tokens, work))
    exact = long + _from_front((left - long)[::-1], tokens - int(long.sum()))[::-1]
    whole = np.where(exact == left, left, 0)
    # As complex numbers in units of the slack, an error within the unit circle is good enough.
    unit = 1 / slack[0] + 1j * cost / slack[1]
    target = tokens / slack[0] + 1j * work / slack[1]
    for start in whole, np.maximum(whole, long):
        if (taken := _traded(start, left, unit, target)) is not None:
            return taken
    return exact


def _from_front(left: np.ndarray, tokens: int) -> np.ndarray:
    return np.clip(tokens - (np.cumsum(left) - left), 0, left)


def _tokens_from_longest(left: np.ndarray, cost: np.ndarray, tokens: int, work: float) -> int:
    """How many of `tokens` can come from the longest documents, and the rest from the shortest, within `work`."""
    counts, works = np.append(0.0, np.cumsum(left)), np.append(0.0, np.cumsum(left * cost))

    def total(long: int) -> float:
        front, before_back = np.interp((long, counts[-1] - tokens + long), counts, works)
        return front + works[-1] - before_back

    return bisect.bisect_right(range(1, tokens + 1), max(work, total(0)), key=total)


def _traded(start: np.ndarray, left: np.ndarray, unit: np.ndarray, target: complex) -> np.ndarray | None:
    """Add, drop or swap whole documents, the best trade first, until the error is small. None if it stays large."""
    taken, size = start.copy(), left * unit
    error = (taken * unit).sum() - target
    for _ in range(MAX_TRADES):
        if abs(error) <= 1:
            return taken
        held, free = (x[:: len(x) // MAX_CANDIDATES + 1] for x in map(np.flatnonzero, (taken == left, taken == 0)))
        after = error - np.append(size[held], 0)[:, None] + np.append(size[free], 0)
        drop, add = divmod(int((after.real**2 + after.imag**2).argmin()), len(free) + 1)
        if abs(after[drop, add]) >= abs(error):
            break
        error = after[drop, add]
        taken[held[drop : drop + 1]] = 0
        taken[free[add : add + 1]] = left[free[add : add + 1]]
    return taken if abs(error) <= 1 else None
