"""A recurrence over documents that are cut between ranks. Only states travel, and only for the cuts.

A run is an affine map of the state S that enters it:

    final state = transition @ S + final state from zero          out = out from zero + readers @ S

So all ranks compute all their runs from a zero state at once. Then they hand the true states down each document, in
fp32, and one matrix product corrects each run that has a parent.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.distributed.collectives import all_to_all
from mm_fsdp_ops.ops.first_order import first_order_only
from mm_fsdp_ops.ops.recurrence.interface import Options, Scan, Tokens
from mm_fsdp_ops.ops.recurrence.tiles import for_each_head
from mm_fsdp_ops.sequence.runs import Runs


class _Round(NamedTuple):
    """The runs of one depth hand their states to their children. Runs are numbered as `Passing.cut` has them."""

    leaving: list[int]
    outgoing: list[int]
    """How many of those go to each rank."""
    entering: list[int]
    incoming: list[int]


class Passing:
    """This rank's part, for one batch. Every layer uses the same."""

    def __init__(self, runs: Runs, group: ProcessGroup, device: torch.device) -> None:
        own = runs.held_by(group.rank())
        has_parent, has_child, depth = runs.has_parent, runs.has_child, runs.depth
        whole = own[~has_parent[own] & ~has_child[own]]
        opening = own[~has_parent[own] & has_child[own]]
        continuing = own[has_parent[own]]
        self.group = group
        self.lengths = [runs.length[numbers].tolist() for numbers in (whole, opening, continuing)]
        self.cut = [*opening, *continuing]
        self.openings = len(opening)
        order = runs.tokens_of(np.concatenate([whole, opening, continuing]))
        self._by_kind, self._back = sent_to(device, order), sent_to(device, order.argsort())

        self.rounds = []
        for child_depth in range(1, depth.max() + 1):
            children = np.flatnonzero(depth == child_depth)
            senders, receivers = runs.rank[children - 1], runs.rank[children]
            leaving = self._sorted_by_rank(children - 1, receivers, senders == group.rank())
            entering = self._sorted_by_rank(children, senders, receivers == group.rank())
            self.rounds.append(_Round(*leaving, *entering))

    def _sorted_by_rank(self, numbers: np.ndarray, ranks: np.ndarray, own: np.ndarray) -> tuple[list[int], list[int]]:
        ordered = numbers[own][ranks[own].argsort(kind="stable")]
        counts = np.bincount(ranks[own], minlength=self.group.size())
        return [self.cut.index(number) for number in ordered], counts.tolist()

    def scan(self, scan: Scan, tokens: Tokens, options: Options) -> Tensor:
        """Every rank of the group calls this, and takes part in its backward pass."""
        sizes = [sum(lengths) for lengths in self.lengths]
        parts = [tensor.index_select(0, self._by_kind).split(sizes) for tensor in tokens if tensor is not None]
        whole, opening, continuing = (Tokens(*kind) for kind in zip(*parts, strict=True))
        whole_lengths, opening_lengths, continuing_lengths = self.lengths

        dtype = torch.promote_types(tokens.v.dtype, torch.float32)
        heads, key_width, _ = tokens.state_shape
        finals = [tokens.v.new_empty(0, *tokens.state_shape, dtype=dtype)]
        transitions = tokens.v.new_empty(0, heads, key_width, key_width, dtype=dtype)
        # An empty kind keeps its empty inputs as its outputs, so that a rank with no tokens stays in the graph.
        outputs = [whole.v, opening.v, continuing.v]
        if whole_lengths:
            outputs[0], _ = scan(whole, options, whole_lengths, None, False)
        if opening_lengths:
            outputs[1], final = scan(opening, options, opening_lengths, None, True)
            assert final is not None
            finals.append(final)
        if continuing_lengths:
            as_affine = _by_decay_alone if tokens.beta is None else _by_wider_values
            outputs[2], final, readers, transitions = as_affine(scan, continuing, options, continuing_lengths)
            finals.append(final)

        anchor = sum(tensor[:0].sum() for tensor in tokens if tensor is not None)
        entering, anchor = _HandDown.apply(self, torch.cat(finals), transitions, anchor)
        if continuing_lengths:
            by_run = zip(readers.to(dtype).split(continuing_lengths), entering[self.openings :].unbind(), strict=True)
            corrections = [(run.transpose(0, 1) @ state).transpose(0, 1) for run, state in by_run]
            outputs[2] = (outputs[2] + torch.cat(corrections)).to(tokens.v.dtype)
        nothing = anchor.to(tokens.v.dtype).expand(0, *tokens.v.shape[1:])
        return torch.cat([*outputs, nothing]).index_select(0, self._back)


def _by_wider_values(scan: Scan, tokens: Tokens, options: Options, lengths: list[int]) -> Any:
    """K further columns of the state start as the identity, and have zero values. They end as the transition."""
    heads, key_width, value_width = tokens.state_shape
    wider = F.pad(tokens.v.to(torch.promote_types(tokens.v.dtype, torch.float32)), (0, key_width))
    identity = F.pad(torch.eye(key_width, dtype=wider.dtype, device=wider.device), (value_width, 0))
    initial = identity.expand(len(lengths), heads, -1, -1).contiguous()
    wide_out, wide_final = scan(tokens._replace(v=wider), options, lengths, initial, True)
    assert wide_final is not None
    out, readers = wide_out.split([value_width, key_width], -1)
    final, transitions = wide_final.split([value_width, key_width], -1)
    return out, final, readers, transitions


def _by_decay_alone(scan: Scan, tokens: Tokens, options: Options, lengths: list[int]) -> Any:
    """Without the delta rule, the state that enters only decays."""
    assert not options.normalize
    heads, key_width, _ = tokens.state_shape
    out, final = scan(tokens, options, lengths, None, True)
    assert final is not None
    decays = [run.cumsum(0).exp() for run in tokens.log_decay.to(final.dtype).split(lengths)]
    readers = for_each_head(tokens.q, heads) * (torch.cat(decays) * options.scale)
    totals = torch.stack([decay[-1] for decay in decays])
    return out, final, readers, totals[..., None] * torch.eye(key_width, dtype=final.dtype, device=final.device)


class _HandDown(torch.autograd.Function):
    """From each cut run's final state from zero, and its transition if it has a parent, to the state that enters it.

    `anchor` passes through. It puts this step into the graph of a rank that has no cut run, since others wait for it.
    """

    @staticmethod
    def forward(ctx: Any, passing: Passing, finals: Tensor, transitions: Tensor, anchor: Tensor) -> Any:
        entering = torch.zeros_like(finals)
        for turn in passing.rounds:
            leaving = finals.new_empty(len(turn.leaving), *finals.shape[1:])
            for place, run in enumerate(turn.leaving):
                leaving[place] = finals[run]
                if run >= passing.openings:
                    leaving[place].baddbmm_(transitions[run - passing.openings], entering[run])
            received = all_to_all(leaving, turn.outgoing, turn.incoming, passing.group)
            for run, state in zip(turn.entering, received, strict=True):
                entering[run] = state
        ctx.save_for_backward(transitions, entering)
        ctx.passing = passing
        return entering, anchor.clone()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_entering: Tensor, d_anchor: Tensor) -> Any:
        (transitions, entering), passing = ctx.saved_tensors, ctx.passing
        d_entering, d_finals = d_entering.clone(), torch.zeros_like(entering)
        for turn in reversed(passing.rounds):
            returned = entering.new_empty(len(turn.entering), *entering.shape[1:])
            for place, run in enumerate(turn.entering):
                returned[place] = d_entering[run]
            received = all_to_all(returned, turn.incoming, turn.outgoing, passing.group)
            for run, gradient in zip(turn.leaving, received, strict=True):
                d_finals[run] = gradient
                if run >= passing.openings:
                    d_entering[run].baddbmm_(transitions[run - passing.openings].mT, gradient)
        continuing = slice(passing.openings, None)
        return None, d_finals, d_finals[continuing] @ entering[continuing].mT, d_anchor
