"""Decides how many tokens of which document each ring rank holds.

An early and a late run of equal length cost the same for each token wherever they lie in their document, so each
document has one cost for a token. Each rank in turn takes tokens from the costliest documents left and from the
cheapest, in the one proportion that gives it both its share of tokens and its share of work. What is left then has the
same mean cost as before, so the next rank can do likewise. That balances any batch exactly with at most two cuts for
each rank, and a cut is skipped whenever whole documents come close enough.

A cut has costs of its own, which are known only afterwards. So the tokens are distributed again, with less work
for the ranks that had more of those costs, and the best attempt is kept.
"""

import bisect
import itertools
import math

import numpy as np

from mm_fsdp_ops.sequence.work import share_overhead

# The running total over the ranks may miss its target by this fraction of one rank's share. So a single rank misses its
# own share by at most twice as much.
TOKEN_SLACK, WORK_SLACK = 0.006, 0.01
MAX_TRADES, MAX_CANDIDATES = 8, 128
ATTEMPTS = 3
MAX_RELIEF = 0.02
"""The most of a rank's work that the costs of cuts may move. They are estimates, and more gains nothing."""
MAX_ROUNDS = 8
"""The ring repeats a cut's kernel calls in about one round for each shard's worth of keys, up to this many."""


Shares = list[list[tuple[int, int]]]
"""For each rank, the `(document, token count)` pairs that it holds."""


def balance(lengths: np.ndarray, costs: np.ndarray, ranks: int, work_slack: float = WORK_SLACK) -> Shares:
    """`costs` has the work of one token of each document. More slack leaves more documents whole."""
    # Whole numbers, so that no sum depends on the order in which a CPU adds it up. All ranks must get the same plan.
    costs = np.ceil(costs).astype(np.int64)
    relief, attempts = np.zeros(ranks), []
    rounds = int(np.clip(2 * costs.max() * ranks // lengths.sum(), 1, MAX_ROUNDS))
    for attempt in range(1, ATTEMPTS + 1):
        shares = _distribute(lengths, costs, relief, work_slack)
        work, overhead = np.array([_work(held, lengths, costs, rounds) for held in shares]).T
        attempts.append((max(work + overhead), attempt, shares))
        if np.ptp(overhead) <= work_slack * work.max():
            break
        relief += (overhead - relief) / attempt
    return min(attempts)[2]


def balance_trees(lengths: np.ndarray, costs: np.ndarray, ranks: int, work_slack: float, is_root: np.ndarray) -> Shares:
    """As `balance`, for branches that come tree by tree. A tree that one rank holds whole sends no keys.

    So each tree first counts as one document. Those that would be cut are taken apart into their branches.
    """
    starts_a_unit = is_root.copy()
    for attempt in itertools.count(1):
        firsts = np.flatnonzero(starts_a_unit)
        branches = np.diff(firsts, append=len(lengths))
        tokens = np.add.reduceat(lengths, firsts)
        shares = balance(tokens, np.add.reduceat(lengths * np.ceil(costs), firsts) / tokens, ranks, work_slack)
        cut = {unit for held in shares for unit, count in held if count < tokens[unit] and branches[unit] > 1}
        if not cut:
            break
        for unit in cut if attempt < ATTEMPTS else range(len(firsts)):
            starts_a_unit[firsts[unit] : firsts[unit] + branches[unit]] = True

    def branches_of(unit: int, count: int) -> list[tuple[int, int]]:
        numbers = range(firsts[unit], firsts[unit] + branches[unit])
        return [(number, min(count, int(lengths[number]))) for number in numbers]

    return [[share for unit, count in held for share in branches_of(unit, count)] for held in shares]


def _work(held: list[tuple[int, int]], lengths: np.ndarray, costs: np.ndarray, rounds: int) -> tuple[float, float]:
    """A rank's work on its tokens, and what its cuts add."""
    documents, counts = np.array(held, np.int64).reshape(-1, 2).T
    cut = counts < lengths[documents]
    return counts @ costs[documents], math.fsum(share_overhead(counts[cut], costs[documents[cut]], rounds))


def _distribute(lengths: np.ndarray, costs: np.ndarray, relief: np.ndarray, work_slack: float) -> Shares:
    """Each rank gets less work by as much as its `relief` is above the mean."""
    ranks = len(relief)
    order = np.lexsort((-lengths, -costs))
    left, cost = lengths[order], costs[order]
    total_tokens, total_work = int(left.sum()), int(left @ cost)
    slack = TOKEN_SLACK * total_tokens / ranks, work_slack * total_work / ranks
    max_relief = MAX_RELIEF * total_work / ranks
    relief = (relief - math.fsum(relief) / ranks).clip(-max_relief, max_relief)
    work_so_far = np.cumsum((total_work + math.fsum(relief)) / ranks - relief)
    shares = []
    for rank, ranks_left in enumerate(reversed(range(ranks))):
        unfinished = left > 0
        order, left, cost = order[unfinished], left[unfinished], cost[unfinished]
        tokens = int(left.sum()) - total_tokens * ranks_left // ranks
        work = int(left @ cost) - (total_work - work_so_far[rank])
        taken = _take(left, cost, tokens, work, slack) if ranks_left and len(left) else left
        shares.append(list(zip(order[taken > 0].tolist(), taken[taken > 0].tolist(), strict=True)))
        left = left - taken
    return shares


def _take(left: np.ndarray, cost: np.ndarray, tokens: int, work: float, slack: tuple[float, float]) -> np.ndarray:
    """Choose how many tokens of each document one rank takes. The documents are sorted from costliest to cheapest.

    The exact answer cuts one costly and one cheap document. Whole documents are tried first, and then a cut of the
    costly one alone.
    """
    if tokens <= 0:
        return np.zeros_like(left)
    costly = _from_front(left, _tokens_from_costliest(left, cost, tokens, work))
    exact = costly + _from_front((left - costly)[::-1], tokens - int(costly.sum()))[::-1]
    whole = np.where(exact == left, left, 0)
    # As complex numbers in units of the slack, an error within the unit circle is good enough.
    unit = 1 / slack[0] + 1j * cost / slack[1]
    target = tokens / slack[0] + 1j * work / slack[1]
    for start in whole, np.maximum(whole, costly):
        taken = _improved_by_trades(start, left, unit, target)
        if taken is not None:
            return taken
    return exact


def _from_front(left: np.ndarray, tokens: int) -> np.ndarray:
    return np.clip(tokens - (np.cumsum(left) - left), 0, left)


def _tokens_from_costliest(left: np.ndarray, cost: np.ndarray, tokens: int, work: float) -> int:
    """How many of `tokens` can come from the costliest documents, and the rest from the cheapest, within `work`."""
    counts, works = np.append(0.0, np.cumsum(left)), np.append(0.0, np.cumsum(left * cost))

    def total(costly: int) -> float:
        front, before_back = np.interp((costly, counts[-1] - tokens + costly), counts, works)
        return front + works[-1] - before_back

    return bisect.bisect_right(range(1, tokens + 1), max(work, total(0)), key=total)


def _improved_by_trades(start: np.ndarray, left: np.ndarray, unit: np.ndarray, target: complex) -> np.ndarray | None:
    """Add, drop or swap whole documents, the best trade first, until the error is small. None if it stays large."""
    taken, size = start.copy(), left * unit
    error = (taken * unit).sum() - target
    for _ in range(MAX_TRADES):
        if abs(error) <= 1:
            return taken
        held, free = _candidates(taken == left), _candidates(taken == 0)
        # The error after each trade. The appended 0 stands for dropping, or adding, no document.
        after = error - np.append(size[held], 0)[:, None] + np.append(size[free], 0)
        drop, add = divmod(int((after.real**2 + after.imag**2).argmin()), len(free) + 1)
        if abs(after[drop, add]) >= abs(error):
            break
        error = after[drop, add]
        taken[held[drop : drop + 1]] = 0
        taken[free[add : add + 1]] = left[free[add : add + 1]]
    return taken if abs(error) <= 1 else None


def _candidates(is_eligible: np.ndarray) -> np.ndarray:
    documents = np.flatnonzero(is_eligible)
    return documents[:: len(documents) // MAX_CANDIDATES + 1]
