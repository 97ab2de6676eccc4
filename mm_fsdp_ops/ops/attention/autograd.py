"""Runs prepared attention under autograd. It converts the caller's layout, seeds dropout and saves the tape."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops.attention.engine import Tape
from mm_fsdp_ops.ops.attention.kernels.interface import Gradients, Scoring
from mm_fsdp_ops.ops.attention.prepare import PreparedAttention
from mm_fsdp_ops.ops.attention.routing import record, recorders
from mm_fsdp_ops.ops.attention.selective_checkpoint import is_keeping, run_once


def draw_seed() -> Tensor:
    """Draw from the CPU's default generator. Checkpointing restores that, so a recomputation drops the same weights."""
    return torch.randint(2**62, (), device="cpu")


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Kernels draw from default generators, which ranks often seed alike. Lend them a stream of this rank's own."""
    seed += 0x9E3779B1 * (dist.get_rank() if dist.is_initialized() else 0)
    accelerators = [] if device.type == "cpu" else [device.index]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for index in accelerators:
            torch.get_device_module(device).default_generators[index].manual_seed(seed)
        yield


def scoring_with(prepared: PreparedAttention, bias: Tensor | None, sinks: Tensor | None) -> Scoring:
    return prepared.scoring if bias is None and sinks is None else prepared.scoring._replace(bias=bias, sinks=sinks)


def run_forward(
    prepared: PreparedAttention, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, seed: Tensor | None
) -> tuple[Tensor, Tape]:
    if seed is None:
        return prepared.attention.forward(q, k, v, scoring)
    with _seeded(q.device, int(seed)):
        return prepared.attention.forward(q, k, v, scoring)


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
    with ExitStack() as stack:
        if torch.is_autocast_enabled(dout.device.type):
            stack.enter_context(torch.autocast(dout.device.type, enabled=False))
        dq, dk, dv, dbias, dsinks = prepared.attention.backward(dout, q, k, v, tape, scoring)
    if heads_first:
        dq, dk, dv = dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)
    return Gradients(dq, dk, dv, dbias, dsinks)


def _recorded_forward(prepared: PreparedAttention, *arguments: Any) -> tuple[Tensor, Tape]:
    if recorders:
        record(prepared.route)
    return run_forward(prepared, *arguments)


class _Attend(torch.autograd.Function):
    """Takes q, k and v in the caller's layout, and returns `[B, S, N, Dv]`."""

    @staticmethod
    def forward(
        ctx: Any, prepared: PreparedAttention, heads_first: bool, q: Tensor, k: Tensor, v: Tensor, bias: Any, sinks: Any
    ) -> Tensor:
        inputs = q, k, v
        if heads_first:
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        scoring, seed = scoring_with(prepared, bias, sinks), draw_seed() if prepared.scoring.dropout else None
        if not is_keeping():
            out, tape = _recorded_forward(prepared, q, k, v, scoring, seed)
        elif prepared.keepable:
            out, tape = run_once(functools.partial(_recorded_forward, prepared, q, k, v, scoring, seed), q)
        else:
            raise UnsupportedError(
                f"{prepared.route.kernel} cannot run under skip_flash_attn_recompute. Turn that off."
            )
        ctx.save_for_backward(
            bias, sinks, *(inputs if prepared.saves_inputs else [q.new_empty(0, 0, 0, 0)] * 3), *tape.tensors
        )
        ctx.rest = prepared, heads_first, tape.states
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> Any:
        prepared, heads_first, states = ctx.rest
        bias, sinks, q, k, v, *tensors = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, the tape now has the only references.
        grads = run_backward(
            prepared, heads_first, dout, q, k, v, Tape(tensors, states), scoring_with(prepared, bias, sinks)
        )
        return None, None, *grads


# Function.apply is a Python wrapper for functorch, which this function does not serve. It costs as much as the rest of
# the dispatch.
attend = super(torch.autograd.Function, _Attend).apply
