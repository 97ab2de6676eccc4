"""Attention as one opaque operator for torch.compile. Boundaries stay tensors, so a new packing is the same graph."""

from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.settings import Settings
from mm_fsdp_ops.distributed.randomness import draw_seed
from mm_fsdp_ops.ops.attention.arguments import HEADS_FIRST, Arguments, Layout
from mm_fsdp_ops.ops.attention.autograd import (
    refuse_second_derivative,
    require_same_boundaries,
    run_backward,
    run_forward,
    run_or_recall,
    scoring_with,
)
from mm_fsdp_ops.ops.attention.engine import Flattened, Tape
from mm_fsdp_ops.ops.attention.kernels.interface import Band, accumulator_dtype
from mm_fsdp_ops.ops.attention.layer_mask import check_delivery
from mm_fsdp_ops.ops.attention.prepare import PreparedAttention, prepare_local
from mm_fsdp_ops.ops.attention.selective_checkpoint import KEEPER

# The operator's arguments are the fields of Arguments in order, with dropout's seed after the tensors.
_DIFFERENTIABLE = "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks"
_TENSORS = f"{_DIFFERENTIABLE}, Tensor? mask, Tensor? positions, Tensor? q_offsets, Tensor? k_offsets, Tensor? seed"
_ARGUMENTS = (
    f"{_TENSORS}, str layout, int? left, int? right, float? scale, float? softcap, float dropout, bool deterministic, "
    "bool ring_in_bnsd, SymInt? first_key, str backend, bool strict"
)
_DIFFERENTIABLE_COUNT, _TENSOR_COUNT = _DIFFERENTIABLE.count("Tensor"), _TENSORS.count("Tensor")


def compiled_attention(arguments: Arguments) -> Tensor:
    """This is traced. It unpacks named tuples and never slices them, since torch 2.7 cannot trace that."""
    q, k, v, bias, sinks, mask, positions, q_offsets, k_offsets, layout, band, *middle, settings, _ = arguments
    offsets = (x if x is None or isinstance(x, Tensor) else torch.tensor(x) for x in (q_offsets, k_offsets))
    tensors = q, k, v, bias, sinks, mask, positions, *offsets, draw_seed() if arguments.dropout else None
    return torch.ops.mm_fsdp_ops.attention(*tensors, layout.value, *band, *middle, *settings)[0]


def _unpack(flat: tuple[Any, ...]) -> tuple[Arguments, Tensor | None]:
    """Return the call and dropout's seed."""
    *tensors, seed = flat[:_TENSOR_COUNT]
    layout, left, right, *middle, backend, strict = flat[_TENSOR_COUNT:]
    fields = *tensors, Layout(layout), Band(left, right), *middle, Settings(backend, strict)
    return Arguments._make([*fields, None]), seed


def _operands(prepared: PreparedAttention, arguments: Arguments, seed: Tensor | None) -> tuple[Any, ...]:
    """The arguments of `run_forward`."""
    scoring = scoring_with(prepared, arguments.bias, arguments.sinks)
    return prepared, arguments.layout in HEADS_FIRST, arguments.query, arguments.key, arguments.value, scoring, seed


def _attention_forward(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    arguments, seed = _unpack(flat)
    prepared = prepare_local(arguments)
    check_delivery(arguments, None)
    out, tape = run_or_recall(*_operands(prepared, arguments, seed))
    _, lse = tape.tensors
    if KEEPER.get() is not None:  # Compiled code may reuse the memory of an operator's results.
        out, lse = out.clone(), lse.clone()
    checksum = torch.tensor(0, device="cpu") if prepared.checksum is None else prepared.checksum.clone()
    return out.contiguous(), lse.contiguous().flatten(), checksum


def _fake_forward(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    arguments, _ = _unpack(flat)
    q = arguments.query.transpose(1, 2) if arguments.layout in HEADS_FIRST else arguments.query
    batch, tokens, heads, _ = q.shape
    lse = q.new_empty(batch * heads * tokens, dtype=accumulator_dtype(q.dtype))
    return (
        q.new_empty(batch, tokens, heads, arguments.value.shape[3]),
        lse,
        q.new_empty((), dtype=torch.long, device="cpu"),
    )


def _attention_backward(dout: Tensor, out: Tensor, lse: Tensor, checksum: Tensor, *flat: Any) -> list[Tensor]:
    arguments, seed = _unpack(flat)
    prepared = prepare_local(arguments)
    require_same_boundaries(prepared.checksum, checksum)
    if seed is not None:  # A kernel's dropout state cannot pass through a graph, but the seed brings it back.
        _, tape = run_forward(*_operands(prepared, arguments, seed))
    else:
        out = out.flatten(0, 1)[None] if isinstance(prepared.attention, Flattened) else out
        tape = Tape([out, lse.view(len(out), out.shape[2], -1)], [])
    scoring, heads_first = scoring_with(prepared, arguments.bias, arguments.sinks), arguments.layout in HEADS_FIRST
    grads = run_backward(prepared, heads_first, dout, arguments.query, arguments.key, arguments.value, tape, scoring)
    return [_strided_like(grad, x) for grad, x in zip(grads, flat, strict=False) if grad is not None]


def _strided_like(grad: Tensor, x: Tensor) -> Tensor:
    """The compiler relies on the strides that the fake function promised."""
    promised = _empty_like(x)
    return grad if grad.stride() == promised.stride() else promised.copy_(grad)


def _empty_like(x: Tensor) -> Tensor:
    """With the strides that `empty_like` gives a fake tensor. Before release 26.1, torch_npu's own are contiguous."""
    meta = torch.empty_strided(x.shape, x.stride(), device="meta")
    return x.new_empty_strided(x.shape, torch.empty_like(meta).stride())


def _fake_backward(dout: Tensor, out: Tensor, lse: Tensor, checksum: Tensor, *flat: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x in flat[:_DIFFERENTIABLE_COUNT] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSOR_COUNT])
    ctx.constants = inputs[_TENSOR_COUNT:]


def _differentiate(ctx: Any, dout: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, checksum, *tensors = ctx.saved_tensors
    grads = iter(torch.ops.mm_fsdp_ops.attention_backward(dout, out, lse, checksum, *tensors, *ctx.constants))
    flat = enumerate((*tensors, *ctx.constants))
    return tuple(next(grads) if index < _DIFFERENTIABLE_COUNT and x is not None else None for index, x in flat)


def _define(name: str, schema: str, real: Any, fake: Any) -> None:
    # A CUDA graph would replay the boundaries that were read on the CPU at its capture.
    tags = [getattr(torch.Tag, x) for x in ("pt2_compliant_tag", "cudagraph_unsafe") if hasattr(torch.Tag, x)]
    torch.library.define(f"mm_fsdp_ops::{name}", schema, tags=tags)
    torch.library.impl(f"mm_fsdp_ops::{name}", "default", torch.compiler.disable(real))
    torch.library.register_fake(f"mm_fsdp_ops::{name}", fake)


_SAVED = "Tensor dout, Tensor out, Tensor lse, Tensor checksum"
_define("attention", f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", _attention_forward, _fake_forward)
_define("attention_backward", f"({_SAVED}, {_ARGUMENTS}) -> Tensor[]", _attention_backward, _fake_backward)
torch.library.register_autograd("mm_fsdp_ops::attention", _differentiate, setup_context=_save)
torch.library.register_autograd("mm_fsdp_ops::attention_backward", refuse_second_derivative)
