"""Each kernel takes `x`, `[..., H]`; `gamma`, `[H]`, in the dtype of `x` or in fp32; and `epsilon`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.registry import TORCH
from mm_fsdp_ops.ops.first_order import first_order_only
from mm_fsdp_ops.ops.tokenwise.kernel import (
    INT32_ELEMENTS,
    Kernel,
    ascend_loaders,
    import_liger,
    liger_kernel,
    too_large_for_liger,
)

ASCEND_DIMS = range(2, 9)
BLOCK_ELEMENTS = 2**26
"""The most that `_InFewPasses` copies to fp32 at once."""


def ascend(backend: str, library: Any) -> Kernel:
    def run(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
        if x.dim() not in ASCEND_DIMS:
            return run(x.reshape(-1, x.shape[-1]), gamma, epsilon).view(x.shape)
        return library.npu_rms_norm(x, gamma, epsilon)[0]

    return Kernel(backend, "npu_rms_norm", run)


load_npu, load_emulated = ascend_loaders(ascend)


def load_liger() -> list[Kernel]:
    function = import_liger("rms_norm").LigerRMSNormFunction

    def run(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
        # "gemma" rounds once. By default, the backward pass would overwrite a gradient that a residual shares.
        return function.apply(x, gamma, epsilon, 0.0, "gemma", False)

    return [liger_kernel(run, lambda x, *_: too_large_for_liger(x))]


def load_cuda() -> list[Kernel]:
    def run(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # torch's fused kernel takes one dtype.
            return torch.nn.functional.rms_norm(x.to(gamma.dtype), gamma.shape, gamma, epsilon).to(x.dtype)

    def gap(x: Tensor, *_: Any) -> str | None:
        return None if x.numel() < INT32_ELEMENTS else "F.rms_norm takes fewer than 2^31 elements"

    return [Kernel(TORCH, "F.rms_norm", run, gap), *load_cpu()] if torch.__version__ >= "2.9" else load_cpu()


def load_cpu() -> list[Kernel]:
    return [Kernel(TORCH, "torch, in few passes", _InFewPasses.apply)]


class _InFewPasses(torch.autograd.Function):
    """On a CPU, and before torch 2.9, `F.rms_norm` is the stock steps, and keeps all their results."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
        if x.numel() <= BLOCK_ELEMENTS:
            y, rstd = _normalize(x, gamma, epsilon)
        else:
            y, rstd = x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
            for x_rows, y_rows, rstd_rows in _blocks(x, y, rstd):
                y_rows[:], rstd_rows[:] = _normalize(x_rows, gamma, epsilon)
        ctx.save_for_backward(x, gamma, rstd)
        return y.to(x.dtype)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, gamma, rstd = ctx.saved_tensors
        dgamma = torch.zeros_like(gamma, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        if x.numel() <= BLOCK_ELEMENTS:
            dx = _differentiate(x, dy, rstd, gamma, dgamma)
        else:
            dx = x.new_empty(x.shape)
            for dx_rows, x_rows, dy_rows, rstd_rows in _blocks(dx, x, dy, rstd):
                dx_rows[:] = _differentiate(x_rows, dy_rows, rstd_rows, gamma, dgamma)
        return dx.to(x.dtype), None if dgamma is None else dgamma.to(gamma.dtype), None


def _normalize(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result, and one over each row's root mean square, in fp32."""
    wide = x.float()
    squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
    rstd = squares.div_(x.shape[-1]).add_(epsilon).rsqrt_()
    return (wide * rstd).mul_(gamma), rstd


def _differentiate(x: Tensor, dy: Tensor, rstd: Tensor, gamma: Tensor, dgamma: Tensor | None) -> Tensor:
    """Return the gradient of `x`, and add that of `gamma` to `dgamma`."""
    normal = x * rstd
    terms = normal * dy
    if dgamma is not None:
        dgamma += terms.sum_to_size(gamma.shape)
    mean = terms.mul_(gamma).mean(-1, keepdim=True)
    return normal.mul_(-mean).addcmul_(dy, gamma).mul_(rstd)


def _blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same few rows of each tensor at a time."""
    rows = max(BLOCK_ELEMENTS // tensors[0].shape[-1], 1)
    return zip(*(tensor.reshape(-1, tensor.shape[-1]).split(rows) for tensor in tensors), strict=True)
