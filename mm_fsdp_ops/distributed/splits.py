"""Arithmetic for dividing tokens, heads and ranks."""

from __future__ import annotations

import itertools
from typing import NamedTuple


def near_even(total: int, parts: int) -> list[int]:
    """Sizes that add up to `total`. The first `total % parts` of them are one larger than the rest."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def even_ranges(whole: range, parts: int) -> list[range]:
    """`whole` in consecutive ranges of those sizes."""
    edges = itertools.accumulate(near_even(len(whole), parts), initial=whole.start)
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def factor_pairs(ranks: int) -> list[tuple[int, int]]:
    """Every `(ulysses_size, ring_size)` with this product."""
    return [(ulysses, ranks // ulysses) for ulysses in range(1, ranks + 1) if ranks % ulysses == 0]


class HeadShare(NamedTuple):
    """One rank's query heads, and the KV heads that those read."""

    query: range
    kv: range

    def by_kv(self, parts: int, readers: int) -> list[HeadShare]:
        """Cut near-evenly between KV heads, each of which `readers` query heads of the whole layer read."""
        first, stop = self.query.start, self.query.stop
        return [
            HeadShare(range(max(kv.start * readers, first), min(kv.stop * readers, stop)), kv)
            for kv in even_ranges(self.kv, parts)
        ]


def split_heads(heads: int, kv_heads: int, ranks: int) -> list[HeadShare]:
    """Deal the query heads near-evenly. A KV head goes to every rank that has one of its query heads."""
    group = heads // kv_heads
    return [HeadShare(x, range(x.start // group, -(-x.stop // group))) for x in even_ranges(range(heads), ranks)]
