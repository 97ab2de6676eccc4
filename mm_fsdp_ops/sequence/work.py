"""How much work a kernel does for some queries and keys, counted in query-key pairs. Arguments may be arrays."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

TILE = 128
"""Fused kernels compute whole tiles of this many queries and keys, however few of a tile's pairs are visible."""


# What a cut document costs its holders beside its pairs, as the pairs that take as long. These are for 32:8 heads of
# 128 at the speeds that `plan` assumes, and change little with the model, since all its costs grow with the heads.
CALL = 200_000  # A kernel call, with the small operations round it.
MERGED_ROW = 180  # Merging one query's results.
FETCHED_KEY = 30  # One key's returned gradient.

RECURRENT_FLOPS = 1200
"""A recurrent kernel takes as long for a token, forward and backward, as this many of attention's FLOPs for each number
of its state. That fits 138 ms for 32K tokens, as published for Ascend, with Qwen3.5's state at 150 TFLOP/s."""
RECURRENT_TOKEN = RECURRENT_FLOPS * 128 // 14
"""The same in pairs, for a state that has 128 numbers for each channel of attention. A pair has 14 FLOPs a channel."""
RECURRENT_FORWARD, WIDENED = 0.25, 1.7
"""The forward pass's assumed share of that time, and the delta rule's FLOPs with values that are twice as wide."""
CONTINUING_SURCHARGE = RECURRENT_FORWARD * WIDENED
"""A run that continues a document takes one more forward pass, with such values. Mamba's scans pay a little less."""
INDEXER_SHARE = 1 / 32
"""An indexer's FLOPs for a pair, as a share of attention's. It is 1/28 in Qwen4 and 1/60 in GLM-5."""


def token_costs(lengths: np.ndarray, causal: bool, windows: Sequence[int | None], prefixes: Any = 0) -> np.ndarray:
    """For each document, the pairs that a token costs on average over the layers. `windows` is the planner's.

    `prefixes` has the number of shared tokens that each document reads before its own.
    """
    if not windows:
        return np.ones(len(lengths))
    total = np.zeros(len(lengths))
    for window, layers in Counter(windows).items():
        side = None if window is None else min(abs(window), 2**31) - 1
        if window is not None and window < 0:  # It reads as many keys as a window would, and scores them all.
            total += layers * INDEXER_SHARE * computed_pairs(lengths, prefixes + lengths, None, 0)
        total += layers * computed_pairs(lengths, prefixes + lengths, side, 0 if causal else side)
    return total / len(windows) / np.maximum(lengths, 1)


def share_overhead(tokens: np.ndarray, token_cost: np.ndarray, rounds: int) -> np.ndarray:
    """The cost of holding part of a cut document: an early and a late run, each with a call and a partial tile."""
    keys = 1.5 * token_cost
    return 2 * CALL * rounds + MERGED_ROW * tokens + (TILE + FETCHED_KEY) * keys


def visible_pairs(q0: Any, q1: Any, k0: Any, k1: Any, left: int | None, right: int | None) -> Any:
    """The pairs of queries `q0:q1` and keys `k0:k1`, if a query sees `left` keys before its own and `right` after."""

    def up_to(distance: int) -> Any:
        first, stop = q0 + distance, q1 + distance
        return _triangle(stop - k0) - _triangle(first - k0) - _triangle(stop - k1) + _triangle(first - k1)

    pairs = 1.0 * (q1 - q0) * (k1 - k0) if right is None else up_to(right)
    return pairs if left is None else pairs - up_to(-left - 1)


def computed_pairs(queries: Any, keys: Any, left: int | None, right: int | None, tile: int = TILE) -> Any:
    """The pairs in the tiles that a kernel computes, where the last query's own key is the last key.

    On average, the edge of a band leaves half of a tile unused.
    """
    rows, columns = -(-queries // tile) * tile, -(-keys // tile) * tile
    left, right = (None if side is None else side + tile // 2 for side in (left, right))
    return visible_pairs(columns - rows, columns, 0, columns, left, right)


def _triangle(side: Any) -> Any:
    side = np.maximum(side, 0.0)
    return side * (side + 1) / 2
