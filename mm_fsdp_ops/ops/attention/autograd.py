"""Runs prepared attention under autograd. It converts the caller's layout, seeds dropout and saves the tape."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from mm_fsdp_ops.core import ranges
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.distributed.randomness import draw_seed, own_stream
from mm_fsdp_ops.ops.attention.arguments import HEADS_FIRST, Arguments
from mm_fsdp_ops.ops.attention.engine import Tape
from mm_fsdp_ops.ops.attention.kernels.interface import Gradients, Scoring
from mm_fsdp_ops.ops.attention.prepare import PreparedAttention
from mm_fsdp_ops.ops.attention.routing import record, recorders
from mm_fsdp_ops.ops.attention.selective_checkpoint import KEEPER


def scoring_with(prepared: PreparedAttention, bias: Tensor | None, sinks: Tensor | None) -> Scoring:
    return prepared.scoring if bias is None and sinks is None else prepared.scoring._replace(bias=bias, sinks=sinks)


@ranges.in_range(ranges.ATTENTION)
def run_forward(
    prepared: PreparedAttention,
    heads_first: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    seed: Tensor | None,
) -> tuple[Tensor, Tape]:
    """q, k and v are in the caller's layout. `seed` is for dropout."""
    if heads_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if seed is None:
        return prepared.attention.forward(q, k, v, scoring)
    with own_stream(q.device, int(seed)):
        return prepared.attention.forward(q, k, v, scoring)


def run_or_recall(prepared: PreparedAttention, *arguments: Any) -> tuple[Tensor, Tape]:
    """`run_forward` and a record of its route, unless a checkpoint has kept the results."""

    def run() -> tuple[Tensor, Tape]:
        record(prepared.route)
        return run_forward(prepared, *arguments)

    keeper = KEEPER.get()
    if keeper is None:
        return run() if recorders else run_forward(prepared, *arguments)
    if not prepared.keepable:
        raise UnsupportedError(f"{prepared.route.kernel} cannot run under skip_flash_attn_recompute. Turn that off.")
    return keeper(run)


@ranges.in_range(ranges.ATTENTION)
def run_backward(
    prepared: PreparedAttention,
    heads_first: bool,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tape: Tape,
    scoring: Scoring,
) -> Gradients:
    """q, k and v, and their gradients, are in the caller's layout."""
    if heads_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    device = dout.device.type
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        dq, dk, dv, dbias, dsinks = prepared.attention.backward(dout, q, k, v, tape, scoring)
    if heads_first:
        dq, dk, dv = dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)
    return Gradients(dq, dk, dv, dbias, dsinks)


def require_same_boundaries(checksum: Tensor | None, other: Tensor | None) -> None:
    """The two come from the forward pass, and from its recomputation or the backward pass."""
    if checksum is not other and checksum is not None and other is not None and int(checksum) != int(other):
        raise InputError(
            "The mask, positions or offsets of an attention call were overwritten before its backward pass, which "
            "needs them. Pass a clone of a buffer that you refill."
        )


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "The second derivative of fused attention is not implemented. Load the model with attn_implementation='eager'."
    )


class _FirstOrder(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that differentiating them raises and drops no term."""

    @staticmethod
    def forward(ctx: Any, grads: Gradients, *sources: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(grads)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        refuse_second_derivative()


class _Attend(torch.autograd.Function):
    """Takes q, k and v in the caller's layout, and returns `[B, S, N, Dv]`."""

    @staticmethod
    def forward(ctx: Any, prepared: PreparedAttention, heads_first: bool, dense: bool, *tensors: Any) -> Tensor:
        """`tensors` are q, k, v, the bias, the sinks, and then whatever is saved in place of q, k and v."""
        q, k, v, bias, sinks = tensors[:5]
        if prepared.shortcut and KEEPER.get() is None and not ranges.listeners:
            if recorders:
                record(prepared.route)
            out, lse = prepared.shortcut(q, k, v)
            ctx.save_for_backward(prepared.checksum, None, None, q, k, v, out, lse)
            ctx.rest = prepared, heads_first, []
            return out
        seed = draw_seed() if prepared.scoring.dropout else None
        out, tape = run_or_recall(prepared, heads_first, q, k, v, scoring_with(prepared, bias, sinks), seed)
        saved = list(tape.tensors)
        if dense and not out.is_contiguous():  # Local attention saves its result first.
            saved[0] = out = out.contiguous()
        ctx.save_for_backward(prepared.checksum, bias, sinks, *(tensors[5:] or tensors[:3]), *saved)
        ctx.rest = prepared, heads_first, tape.states
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        prepared, heads_first, states = ctx.rest
        checksum, bias, sinks, q, k, v, *tensors = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, the tape now has the only references.
        require_same_boundaries(prepared.checksum, checksum)
        tape, scoring = Tape(tensors, states), scoring_with(prepared, bias, sinks)
        with torch.no_grad():
            grads = run_backward(prepared, heads_first, dout, q, k, v, tape, scoring)
        if torch.is_grad_enabled():  # The caller passed create_graph=True.
            grads = _FirstOrder.apply(grads, dout, q, k, v, bias, sinks)
        return None, None, None, *grads, None, None, None


# Function.apply is a Python wrapper for functorch, which this function does not serve. It costs as much as the rest of
# the dispatch.
_apply = super(torch.autograd.Function, _Attend).apply


def attend(prepared: PreparedAttention, x: Arguments, dense: bool = False) -> Tensor:
    """`dense` is for local attention whose caller will make the result contiguous, as every model's layer does.

    A BNSD kernel's result is a transposed view. If the caller copied it, both would be kept for the backward pass.
    """
    inputs = x.query, x.key, x.value
    # Stand-ins hold no memory, but keep the graph's edges for _FirstOrder.
    stand_ins = () if prepared.saves_inputs else [tensor[:0].reshape(0, 0, 0, 0).clone() for tensor in inputs]
    return _apply(prepared, x.layout in HEADS_FIRST, dense, *inputs, x.bias, x.sinks, *stand_ins)
