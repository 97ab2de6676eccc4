"""Arithmetic for dividing tokens, heads and ranks."""

from __future__ import annotations

import itertools
from typing import NamedTuple


def near_even(total: int, parts: int) -> list[int]:
    """Sizes that add up to `total`. The first `total % parts` of them are one larger than the rest."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def factor_pairs(ranks: int) -> list[tuple[int, int]]:
    """Every `(ulysses_size, ring_size)` with this product."""
    return [(ulysses, ranks // ulysses) for ulysses in range(1, ranks + 1) if ranks % ulysses == 0]


class HeadShare(NamedTuple):
    """One rank's query heads, and the KV heads that those read."""

    query: range
    kv: range


def split_heads(heads: int, kv_heads: int, ranks: int) -> list[HeadShare]:
    """Deal the query heads near-evenly. A KV head goes to every rank that has one of its query heads."""
    group = heads // kv_heads
    edges = itertools.pairwise([0, *itertools.accumulate(near_even(heads, ranks))])
    return [HeadShare(range(start, stop), range(start // group, -(-stop // group))) for start, stop in edges]
