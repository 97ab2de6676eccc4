"""A recurrence over documents that are cut between ranks, or that fork from a shared prefix. Only states travel.

A run is an affine map of the state S that enters it:

    final state = transition @ S + final state from zero          out = out from zero + readers @ S

So all ranks compute all their runs from a zero state at once. Then they hand the true states down each document, in
fp32, and one matrix product corrects each run that has a parent.

The backward pass hands the states' gradients back up in the same way. A run then knows both the state that entered it
and the gradient of the one that left, so the kernel runs on it once more as on any other run, and gives the gradients.
"""

from __future__ import annotations

import itertools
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
    crosses_ranks: bool


class Passing:
    """This rank's part, for one batch. Every layer uses the same."""

    def __init__(self, runs: Runs, group: ProcessGroup | None, device: torch.device) -> None:
        rank, self._ranks = (0, 1) if group is None else (group.rank(), group.size())
        own = runs.held_by(rank)
        has_parent, has_child, depth = runs.has_parent, runs.has_child, runs.depth
        whole = own[~has_parent[own] & ~has_child[own]]
        opening = own[~has_parent[own] & has_child[own]]
        continuing = own[has_parent[own]]
        self._group = group
        self.lengths = [runs.length[numbers].tolist() for numbers in (whole, opening, continuing)]
        self.continuing = [slice(*run) for run in itertools.pairwise([0, *itertools.accumulate(self.lengths[-1])])]
        self.cut = {run: number for number, run in enumerate([*opening, *continuing])}
        self.openings = len(opening)
        order = runs.tokens_of(np.concatenate([whole, opening, continuing]))
        self._by_kind, self._back = sent_to(device, order), sent_to(device, order.argsort())

        self.rounds = []
        for child_depth in range(1, depth.max() + 1):
            children = np.flatnonzero(depth == child_depth)
            parents = runs.parent[children]
            senders, receivers = runs.rank[parents], runs.rank[children]
            leaving = self._sorted_by_rank(parents, receivers, senders == rank)
            entering = self._sorted_by_rank(children, senders, receivers == rank)
            self.rounds.append(_Round(*leaving, *entering, bool((senders != receivers).any())))

    def _sorted_by_rank(self, numbers: np.ndarray, ranks: np.ndarray, own: np.ndarray) -> tuple[list[int], list[int]]:
        ordered = numbers[own][ranks[own].argsort(kind="stable")]
        counts = np.bincount(ranks[own], minlength=self._ranks)
        return [self.cut[number] for number in ordered], counts.tolist()

    def _exchanged(self, states: Tensor, turn: _Round, outgoing: list[int], incoming: list[int]) -> Tensor:
        return (
            states
            if self._group is None or not turn.crosses_ranks
            else all_to_all(states, outgoing, incoming, self._group)
        )

    def scan(self, scan: Scan, tokens: Tokens, options: Options) -> Tensor:
        """Every rank of the group calls this, and takes part in its backward pass."""
        sizes = [sum(lengths) for lengths in self.lengths]
        parts = [tensor.index_select(0, self._by_kind).split(sizes) for tensor in tokens if tensor is not None]
        whole, opening, continuing = (Tokens(*kind) for kind in zip(*parts, strict=True))
        whole_lengths, opening_lengths, _ = self.lengths

        # An empty kind keeps its empty inputs as its outputs, so that a rank with no tokens stays in the graph.
        whole_out, opening_out = whole.v, opening.v
        finals = tokens.v.new_empty(0, *tokens.state_shape, dtype=_wide_dtype(tokens))
        if whole_lengths:
            whole_out, _ = scan(whole, options, whole_lengths, None, False)
        if opening_lengths:
            opening_out, final = scan(opening, options, opening_lengths, None, True)
            assert final is not None
            finals = final
        continuing_out = _Continue.apply(self, scan, options, finals, *continuing)
        return torch.cat([whole_out, opening_out, continuing_out]).index_select(0, self._back)

    def hand_down(self, finals: Tensor, transitions: Tensor) -> Tensor:
        """From the cut runs' final states from zero, to the true state that enters each continuing run."""
        entering = torch.zeros_like(finals)
        for turn in self.rounds:
            leaving = finals.new_empty(len(turn.leaving), *finals.shape[1:])
            for place, run in enumerate(turn.leaving):
                leaving[place] = finals[run]
                if run >= self.openings:
                    leaving[place].baddbmm_(transitions[run - self.openings], entering[run])
            received = self._exchanged(leaving, turn, turn.outgoing, turn.incoming)
            for run, state in zip(turn.entering, received, strict=True):
                entering[run] = state
        return entering[self.openings :]

    def hand_up(self, d_entering: Tensor, transitions: Tensor) -> Tensor:
        """From what each continuing run's own outputs ask of its entering state, to each cut run's final gradient."""
        d_finals = d_entering.new_zeros(len(self.cut), *d_entering.shape[1:])
        for turn in reversed(self.rounds):
            returned = d_finals.new_empty(len(turn.entering), *d_finals.shape[1:])
            for place, run in enumerate(turn.entering):
                returned[place] = d_entering[run - self.openings]
                returned[place].baddbmm_(transitions[run - self.openings].mT, d_finals[run])
            received = self._exchanged(returned, turn, turn.incoming, turn.outgoing)
            for run, gradient in zip(turn.leaving, received, strict=True):
                d_finals[run] += gradient
        return d_finals


class _Continue(torch.autograd.Function):
    """The outputs of the runs that continue a document. A rank that has none calls it too, since others wait for it."""

    @staticmethod
    def forward(
        ctx: Any, passing: Passing, scan: Scan, options: Options, opening_finals: Tensor, *inputs: Any
    ) -> Tensor:
        tokens, lengths = Tokens(*inputs), passing.lengths[-1]
        out, finals, readers, transitions = _as_affine(scan, tokens, options, lengths)
        entering = passing.hand_down(torch.cat([opening_finals, finals]), transitions)
        for run, state in zip(passing.continuing, entering, strict=True):
            out[run] += (readers[run].transpose(0, 1) @ state).transpose(0, 1)
        ctx.save_for_backward(readers.contiguous(), transitions, entering, *tokens)
        ctx.passing, ctx.scan, ctx.options = passing, scan, options
        return out.to(tokens.v.dtype, copy=True)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_out: Tensor) -> Any:
        readers, transitions, entering, *inputs = ctx.saved_tensors
        passing, lengths = ctx.passing, ctx.passing.lengths[-1]
        tokens = Tokens(*inputs).map(lambda tensor: tensor.detach().requires_grad_())
        with torch.autocast(d_out.device.type, enabled=False):
            d_entering = torch.empty_like(entering)
            for run, state in zip(passing.continuing, d_entering, strict=True):
                state.copy_(readers[run].permute(1, 2, 0) @ d_out[run].transpose(0, 1).to(state.dtype))
            d_finals = passing.hand_up(d_entering, transitions)

            d_tokens = Tokens(*inputs)  # With no run, they are empty.
            if lengths:
                with torch.enable_grad():
                    results = ctx.scan(tokens, ctx.options, lengths, entering, True)
                present = [tensor for tensor in tokens if tensor is not None]
                d_tokens = Tokens(*torch.autograd.grad(results, present, [d_out, d_finals[passing.openings :]]))
        return None, None, None, d_finals[: passing.openings], *d_tokens


def _wide_dtype(tokens: Tokens) -> torch.dtype:
    return torch.promote_types(tokens.v.dtype, torch.float32)


def _as_affine(scan: Scan, tokens: Tokens, options: Options, lengths: list[int]) -> Any:
    """The outputs and the final states from zero, the readers, and the transitions. All are in fp32."""
    heads, key_width, value_width = tokens.state_shape
    v = tokens.v.to(_wide_dtype(tokens))
    if not lengths:
        shapes = (heads, key_width, value_width), (heads, key_width), (heads, key_width, key_width)
        return v, *(v.new_empty(0, *shape) for shape in shapes)
    identity = torch.eye(key_width, dtype=v.dtype, device=v.device)

    if tokens.beta is None:  # Without the delta rule, the state that enters only decays.
        assert not options.normalize
        out, finals = scan(tokens._replace(v=v), options, lengths, None, True)
        decays = [run.cumsum(0).exp() for run in tokens.log_decay.to(v.dtype).split(lengths)]
        readers = for_each_head(tokens.q, heads) * (torch.cat(decays) * options.scale)
        return out, finals, readers, torch.stack([decay[-1] for decay in decays])[..., None] * identity

    # K further columns of the state start as the identity, and have zero values. They end as the transition.
    initial = F.pad(identity, (value_width, 0)).expand(len(lengths), heads, -1, -1).contiguous()
    wide_out, wide_finals = scan(tokens._replace(v=F.pad(v, (0, key_width))), options, lengths, initial, True)
    assert wide_finals is not None
    out, readers = wide_out.split([value_width, key_width], -1)
    finals, transitions = wide_finals.split([value_width, key_width], -1)
    return out, finals, readers, transitions
