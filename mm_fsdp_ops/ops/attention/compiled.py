"""Attention as one opaque operator for torch.compile. Boundaries stay tensors, so a new packing is the same graph."""

from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.settings import Settings
from mm_fsdp_ops.ops.attention.arguments import HEADS_FIRST, Layout
from mm_fsdp_ops.ops.attention.autograd import draw_seed, options_with, run_backward, run_forward
from mm_fsdp_ops.ops.attention.engine import Flattened, Tape
from mm_fsdp_ops.ops.attention.kernels.interface import Band, accumulator_dtype
from mm_fsdp_ops.ops.attention.layer_mask import check_delivery
from mm_fsdp_ops.ops.attention.prepare import Inputs, Job, local_job
from mm_fsdp_ops.ops.attention.routing import record
from mm_fsdp_ops.ops.attention.validation import Request
from mm_fsdp_ops.sequence.scope import BatchFacts

# The fields of Inputs, the dropout seed, and the fields of Request.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor? mask, Tensor? positions, "
    "Tensor? q_offsets, Tensor? k_offsets, Tensor? seed, str layout, int? left, int? right, float? scale, "
    "float? softcap, float dropout, bool deterministic, bool ring_in_bnsd, SymInt? first_key, str backend, bool strict"
)
_TENSORS = len(Inputs._fields) + 1


def compiled_attention(request: Request, inputs: Inputs) -> Tensor:
    """Traced code unpacks named tuples and never slices them, which torch 2.7 cannot trace."""
    *tensors, q_offsets, k_offsets = inputs
    layout, band, *middle, settings = request
    offsets = (x if x is None or isinstance(x, Tensor) else torch.tensor(x) for x in (q_offsets, k_offsets))
    seed = draw_seed() if request.dropout else None
    return torch.ops.mm_fsdp_ops.attention(*tensors, *offsets, seed, layout.value, *band, *middle, *settings)[0]


def _unpack(arguments: tuple[Any, ...]) -> tuple[Job, Inputs, bool, Tensor | None]:
    inputs = Inputs(*arguments[: _TENSORS - 1])
    layout, left, right, *middle, backend, strict = arguments[_TENSORS:]
    request = Request._make([Layout(layout), Band(left, right), *middle, Settings(backend, strict)])
    return local_job(request, inputs), inputs, request.layout in HEADS_FIRST, arguments[_TENSORS - 1]


def _forward(job: Job, inputs: Inputs, heads_first: bool, seed: Tensor | None) -> tuple[Tensor, Tape]:
    q, k, v = (x.transpose(1, 2) if heads_first else x for x in inputs[:3])
    return run_forward(job, q, k, v, options_with(job, inputs.bias, inputs.sinks), seed)


def _attention_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    job, inputs, heads_first, seed = _unpack(arguments)
    check_delivery(inputs, BatchFacts(inputs.positions))
    record(job.route)
    out, tape = _forward(job, inputs, heads_first, seed)
    return out.contiguous(), tape.tensors[1].contiguous().flatten()


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    q = query.transpose(1, 2) if Layout(rest[_TENSORS - 3]) in HEADS_FIRST else query
    batch, tokens, heads, _ = q.shape
    lse = q.new_empty(batch * heads * tokens, dtype=accumulator_dtype(q.dtype))
    return q.new_empty(batch, tokens, heads, value.shape[3]), lse


def _attention_backward(dout: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    job, inputs, heads_first, seed = _unpack(arguments)
    if seed is not None:  # A kernel's dropout state cannot pass through a graph, but the seed brings it back.
        tape = _forward(job, inputs, heads_first, seed)[1]
    else:
        out = out.flatten(0, 1)[None] if isinstance(job.attention, Flattened) else out
        tape = Tape([out, lse.view(len(out), out.shape[2], -1)], [])
    options = options_with(job, inputs.bias, inputs.sinks)
    grads = run_backward(job, heads_first, dout, inputs.query, inputs.key, inputs.value, tape, options)
    return [_strided_like(grad, x) for grad, x in zip(grads, arguments, strict=False) if grad is not None]


def _strided_like(grad: Tensor, x: Tensor) -> Tensor:
    """The compiler relies on the strides that the fake function promised."""
    promised = torch.empty_like(x)
    return grad if grad.stride() == promised.stride() else promised.copy_(grad)


def _fake_backward(dout: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x in arguments[:5] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.constants = inputs[_TENSORS:]


def _differentiate(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    grads = iter(torch.ops.mm_fsdp_ops.attention_backward(dout, out, lse, *tensors, *ctx.constants))
    arguments = *tensors, *ctx.constants
    return tuple(next(grads) if index < 5 and x is not None else None for index, x in enumerate(arguments))


def _define(name: str, schema: str, real: Any, fake: Any) -> None:
    # A CUDA graph would replay the boundaries that were read on the host at its capture.
    tags = [getattr(torch.Tag, x) for x in ("pt2_compliant_tag", "cudagraph_unsafe") if hasattr(torch.Tag, x)]
    torch.library.define(f"mm_fsdp_ops::{name}", schema, tags=tags)
    torch.library.impl(f"mm_fsdp_ops::{name}", "default", torch.compiler.disable(real))
    torch.library.register_fake(f"mm_fsdp_ops::{name}", fake)


_SAVED = "Tensor dout, Tensor out, Tensor lse"
_define("attention", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _attention_forward, _fake_forward)
_define("attention_backward", f"({_SAVED}, {_ARGUMENTS}) -> Tensor[]", _attention_backward, _fake_backward)
torch.library.register_autograd("mm_fsdp_ops::attention", _differentiate, setup_context=_save)
