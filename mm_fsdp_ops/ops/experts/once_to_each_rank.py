"""Sends a token once to each rank that has any of its experts. That rank returns one row: its share of the token's sum.

A token's picks travel beside it as notes. A note has the token's row in the message, and the pick's score.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from mm_fsdp_ops.distributed.collectives import all_to_all
from mm_fsdp_ops.ops.attention.selective_checkpoint import kept_or_computed
from mm_fsdp_ops.sequence.fetch import copies_of, sums_of

MOST_ROWS_FOR_A_PICK = 0.85
"""Above this, sending a row for each pick is taken to be faster, since its permutes are fused."""


def rows_for_a_token(experts: int, picks: int, ranks: int) -> float:
    """The mean number of ranks that a token goes to, its own included, if it picks at random."""
    return ranks * (1 - math.comb(experts - experts // ranks, picks) / max(math.comb(experts, picks), 1))


def saves_rows(experts: int, picks: int, ranks: int) -> bool:
    return rows_for_a_token(experts, picks, ranks) <= MOST_ROWS_FOR_A_PICK * picks


class _Message(NamedTuple):
    outgoing: list[int]
    incoming: list[int]
    group: dist.ProcessGroup
    is_kept: bool
    """Whether a checkpoint that keeps attention's results keeps what arrives too."""

    def reversed(self) -> _Message:
        return self._replace(outgoing=self.incoming, incoming=self.outgoing)

    def send(self, rows: Tensor) -> Tensor:
        return all_to_all(rows, self.outgoing, self.incoming, self.group)

    def once(self, receive: Callable[[], Tensor]) -> Tensor:
        return kept_or_computed(receive) if self.is_kept else receive()


def mix_over_ranks(
    x: Tensor,
    picks: Tensor,
    scores: Tensor,
    counts: Tensor,
    run: Callable[[Tensor, Tensor], Tensor],
    group: dist.ProcessGroup,
    keeps_rows: bool,
) -> Tensor:
    """`counts` has each expert's picks. `run` takes rows in the order of this rank's experts, and their counts."""
    ranks, held = group.size(), len(counts) // group.size()
    owners = picks.int().div(held, rounding_mode="floor")
    goes_to = (owners[..., None] == torch.arange(ranks, dtype=torch.int32, device=x.device)).any(1)
    sizes = torch.cat([counts.view(ranks, held), goes_to.sum(0, dtype=torch.int32)[:, None]], 1)
    one_each = _Message([1] * ranks, [1] * ranks, group, keeps_rows)
    arriving = one_each.once(lambda: one_each.send(sizes))
    # The host has to know the sizes of the messages. This is the one time that it waits.
    both_ways = torch.stack([sizes, arriving])
    note_sizes, row_sizes = torch.stack([both_ways[..., :-1].sum(2), both_ways[..., -1].long()]).tolist()
    of_notes, of_rows = (_Message(sent, taken, group, keeps_rows) for sent, taken in (note_sizes, row_sizes))

    tokens = _order_of(~goes_to.T)[: sum(of_rows.outgoing)].int().remainder(len(x))
    places = goes_to.cumsum(0, dtype=torch.int32).gather(1, owners.long()) - 1
    wide = torch.promote_types(scores.dtype, torch.float32)
    notes = torch.stack([places.to(wide), scores.to(wide)], -1).flatten(0, 1).index_select(0, _order_of(picks))
    received, notes = _Send.apply(copies_of(x, tokens), of_rows), _Send.apply(notes, of_notes)
    return _Return.apply(_shares_of(received, notes, arriving, run), of_rows.reversed(), tokens, len(x))


def _order_of(keys: Tensor) -> Tensor:
    """Ascend would sort integers on its slow AI CPU."""
    return keys.flatten().float().argsort(stable=True)


def _shares_of(rows: Tensor, notes: Tensor, arriving: Tensor, run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """For each row, the weighted sum over this rank's experts. Each rank's notes are sorted by expert."""
    counts, row_counts = arriving[:, :-1], arriving[:, -1]
    if not len(rows):
        # Kernels leave gradients unwritten for no rows, and other ranks wait for this one's. So one row of zeros runs.
        only_the_first = pad(torch.ones_like(counts[0, :1]), (0, counts.shape[1] - 1))
        return (run(pad(rows, (0, 0, 0, 1)), only_the_first) * notes.sum().to(rows.dtype))[:0]
    cells = torch.arange(counts.numel(), dtype=torch.int32, device=rows.device)
    cell_of_note = cells.repeat_interleave(counts.flatten(), output_size=len(notes))
    first_rows = (row_counts.cumsum(0, dtype=torch.int32) - row_counts)[:, None].expand_as(counts).flatten()
    by_expert = _order_of(cell_of_note.remainder(counts.shape[1]))
    row_of_note = (notes[:, 0].int() + first_rows.index_select(0, cell_of_note)).index_select(0, by_expert)
    results = run(copies_of(rows, row_of_note), counts.sum(0, dtype=torch.int32))
    return _Sums.apply(results * notes[:, 1:].index_select(0, by_expert).to(rows.dtype), row_of_note, len(rows))


class _Sums(torch.autograd.Function):
    """It saves no tensor, and neither does `_Return`. So a recomputation can stop before the rows go back."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, count: int) -> Tensor:
        ctx.index = index
        return sums_of(rows, index, count)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.index_select(0, ctx.index), None, None


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, message: _Message) -> Tensor:
        ctx.message = message
        return message.once(lambda: message.send(rows))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.message.reversed().send(grad), None


class _Return(torch.autograd.Function):
    """Brings the ranks' shares back, and adds up each token's."""

    @staticmethod
    def forward(ctx: Any, shares: Tensor, message: _Message, tokens: Tensor, count: int) -> Tensor:
        ctx.message, ctx.tokens = message, tokens
        sums = message.once(lambda: sums_of(message.send(shares), tokens, count))
        return sums.clone() if message.is_kept else sums  # A model may add to it in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.message.reversed().send(grad.index_select(0, ctx.tokens)), None, None, None
