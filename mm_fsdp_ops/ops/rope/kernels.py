"""Each kernel takes `x`, `[1, S, N, D]`; constant `cos` and `sin`, `[1, S, 1, D]`, in its dtype; and `interleaved`.

A pair is two neighbouring channels if `interleaved`, and otherwise one from each half. In this layout Ascend takes
both kinds, with any positions for each row, and has none of the refusals that it has for transformers' layout.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.registry import TORCH
from mm_fsdp_ops.ops.first_order import first_order_only
from mm_fsdp_ops.ops.tokenwise.kernel import Kernel, ascend_loaders

ASCEND_HEADS, ASCEND_WIDTH = 1000, 896
"""Each must stay below these."""


def ascend(backend: str, library: Any) -> Kernel:
    return Kernel(backend, "npu_rotary_mul", partial(_Ascend.apply, library), _ascend_gap)


def _ascend_gap(x: Tensor, *_: Any) -> str | None:
    if x.shape[2] < ASCEND_HEADS and x.shape[3] < ASCEND_WIDTH:
        return None
    return f"npu_rotary_mul takes fewer than {ASCEND_HEADS} heads, of fewer than {ASCEND_WIDTH} channels"


load_npu, load_emulated = ascend_loaders(ascend)


class _Ascend(torch.autograd.Function):
    """The vendor's autograd keeps x, which only the tables' gradients need. Here dy stands in for it."""

    @staticmethod
    def forward(ctx: Any, library: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.library, ctx.mode = library, "interleave" if interleaved else "half"
        ctx.save_for_backward(cos, sin)
        return library.npu_rotary_mul(x, cos, sin, ctx.mode)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> Any:
        dy = dy.contiguous()  # Or the operator would copy it twice.
        return None, ctx.library.npu_rotary_mul_backward(dy, dy, *ctx.saved_tensors, ctx.mode)[0], None, None, None


def load_cpu() -> list[Kernel]:
    return [Kernel(TORCH, "torch, in place", _InPlace.apply)]


load_cuda = load_cpu


def _halves(width: int, interleaved: bool) -> tuple[slice, slice]:
    """The first channels of all pairs, and the second ones."""
    if interleaved:
        return slice(0, None, 2), slice(1, None, 2)
    return slice(width // 2), slice(width // 2, None)


class _InPlace(torch.autograd.Function):
    """Three operations each way, with no turned copy of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        first, second = ctx.halves = _halves(x.shape[-1], interleaved)
        ctx.save_for_backward(cos, sin)
        y = x * cos
        y[..., first].addcmul_(x[..., second], sin[..., first], value=-1)
        y[..., second].addcmul_(x[..., first], sin[..., second])
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> Any:
        first, second = ctx.halves
        cos, sin = ctx.saved_tensors
        dx = dy * cos
        dx[..., first].addcmul_(dy[..., second], sin[..., second])
        dx[..., second].addcmul_(dy[..., first], sin[..., first], value=-1)
        return dx, None, None, None
