"""Picks each query's best entries, a tile of queries at a time. Of entries with equal scores, the earlier one wins.

Picks are int32, count from the start of the query's document, and are -1 where a query has too few entries to see.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mm_fsdp_ops.ops.sparse_attention.buffers import Span

MOST_ROWS, FEWEST_ROWS, TILE_SCORES = 256, 16, 2**24
"""A tile has about so many scores, after the heads have been added up."""
PRODUCTS = {"cpu": 2**20}
DEVICE_PRODUCTS = 2**26
"""The most products of a query head and an entry that exist at a time."""


def slices_of(count: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def tiles_of(span: Span, scores_in_a_row: int) -> Iterator[Span]:
    rows = 2 ** max(TILE_SCORES // max(scores_in_a_row, 1), 1).bit_length() // 2
    yield from span.in_tiles(min(max(rows, FEWEST_ROWS), MOST_ROWS))


def positions_of(span: Span, device: torch.device) -> Tensor:
    """`[queries, 1]`. int64 would leave Ascend's AI Core."""
    return torch.arange(span.position, span.stop, dtype=torch.int32, device=device)[:, None]


def best(scores: Tensor, count: int) -> Tensor:
    """The `count` highest in each row, in no order. A score of -inf is never picked."""
    values, picks = scores.topk(count, sorted=False)
    # topk may take any of the entries that tie with its last one. Take the first of them.
    lowest = values.amin(-1, keepdim=True)
    is_tied = values == lowest
    ties_so_far = (scores == lowest).cumsum(-1, dtype=torch.int32)
    earliest = torch.searchsorted(ties_so_far, is_tied.cumsum(-1, dtype=torch.int32), out_int32=True)
    # A NaN ties with nothing, so its row keeps what topk has found.
    return torch.where(is_tied, earliest, picks.int()).masked_fill_(values == -torch.inf, -1)


def all_entries(positions: Tensor, count: int, size: int) -> Tensor:
    """The picks of queries that see at most `count` entries. A query sees an entry once it has its last token."""
    entries = torch.arange(count, dtype=torch.int32, device=positions.device)
    return torch.where((entries + 1) * size <= positions + 1, entries, -1)


def pick_entries(q: Tensor, keys: Tensor, weights: Tensor, span: Span, size: int, picks: Tensor) -> None:
    """Fill in this span's rows of `picks`. An entry's score is the sum over heads of `weight * relu(q . key)`.

    `q` is `[tokens, heads, width]`, `weights` is `[tokens, heads]`, and `keys` is the whole buffer, in fp32.
    """
    for tile in tiles_of(span, span.stop // size):
        rows, seen = slice(tile.at, tile.at + tile.length), tile.stop // size
        queries, scores = q[rows].float(), keys.new_empty(tile.length, seen)
        step = max(PRODUCTS.get(q.device.type, DEVICE_PRODUCTS) // (tile.length * q.shape[1]), 1)
        for part in slices_of(seen, step):
            scores[:, part] = (weights[rows, None] @ (queries @ keys[tile.base :][part].T).relu_())[:, 0]
        seen_by_all = (tile.position + 1) // size
        ends = torch.arange(seen_by_all + 1, seen + 1, dtype=torch.int32, device=q.device) * size
        scores[:, seen_by_all:].masked_fill_(ends > positions_of(tile, q.device) + 1, -torch.inf)
        picks[rows] = best(scores, picks.shape[-1])


def pick_blocks(q: Tensor, keys: Tensor, span: Span, size: int, local: int, picks: Tensor) -> None:
    """Fill in this span's rows of `picks`, `[tokens, heads, count]`. A block scores as the best key in it does.

    Each head picks for itself, and always takes the `local` blocks that end with the query's own.
    """
    for tile in tiles_of(span, span.stop * q.shape[1]):
        rows, positions = slice(tile.at, tile.at + tile.length), positions_of(tile, q.device)[..., None]
        scores = q[rows].float() @ keys[tile.base : tile.base + tile.stop].T
        scores.masked_fill_(torch.arange(tile.stop, dtype=torch.int32, device=q.device) > positions, -torch.inf)
        scores = F.pad(scores, (0, -tile.stop % size), value=-torch.inf).unflatten(-1, (-1, size)).amax(-1)
        starts = torch.arange(scores.shape[-1], dtype=torch.int32, device=q.device) * size
        scores.masked_fill_((starts <= positions) & (starts + local * size > positions), torch.inf)
        picks[rows] = best(scores, picks.shape[-1])


def tokens_in(picks: Tensor, size: int, positions: Tensor) -> Tensor:
    """From groups of `size` tokens to the tokens in them that come no later than the query."""
    tokens = (picks[..., None] * size + torch.arange(size, dtype=torch.int32, device=picks.device)).flatten(-2)
    return tokens.masked_fill_((tokens < 0) | (tokens > positions), -1)


def with_tail(picks: Tensor, size: int, positions: Tensor) -> Tensor:
    """The tokens of the picked entries, and those of the entry that the query has not yet completed."""
    unfinished = (positions + 1).div(size, rounding_mode="floor")
    return tokens_in(torch.cat([picks, unfinished], -1), size, positions)[..., :-1]
