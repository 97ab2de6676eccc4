"""Each kernel takes `x`, `[..., H]`; `gamma`, `[H]`, in the dtype of `x` or in fp32; and `epsilon`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops import emulator
from mm_fsdp_ops.core.devices import import_torch_npu
from mm_fsdp_ops.core.registry import EMULATED, TORCH
from mm_fsdp_ops.ops.first_order import first_order_only
from mm_fsdp_ops.ops.tokenwise.kernel import (
    INT32_ELEMENTS,
    Kernel,
    import_liger,
    lacking,
    liger_kernel,
    too_large_for_liger,
)

ASCEND_DIMS = range(2, 9)
BLOCK_ELEMENTS = 2**26
"""The most that `_InFewPasses` copies to fp32 at once."""


def load_npu() -> list[Kernel]:
    return [ascend("npu", import_torch_npu())]


def load_emulated() -> list[Kernel]:
    return [ascend(EMULATED, emulator)]


def ascend(backend: str, library: Any) -> Kernel:
    def run(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
        if x.dim() not in ASCEND_DIMS:
            return run(x.reshape(-1, x.shape[-1]), gamma, epsilon).view(x.shape)
        return library.npu_rms_norm(x, gamma, epsilon)[0]

    missing = lacking(library, "npu_rms_norm")
    return Kernel(backend, "npu_rms_norm", run, lambda *_: missing)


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
        def normalize(x: Tensor) -> tuple[Tensor, Tensor]:
            wide = x.float()
            squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
            rstd = squares.div_(x.shape[-1]).add_(epsilon).rsqrt_()
            return (wide * rstd).mul_(gamma), rstd

        y, rstds = _in_blocks(normalize, x)
        rstd = rstds[0] if len(rstds) == 1 else torch.cat(rstds).view(*x.shape[:-1], 1)
        ctx.save_for_backward(x, gamma, rstd)
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, gamma, rstd = ctx.saved_tensors

        def differentiate(x: Tensor, dy: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor | None]:
            normal = x * rstd
            terms = normal * dy
            dgamma = terms.sum_to_size(gamma.shape).clone() if ctx.needs_input_grad[1] else None
            mean = terms.mul_(gamma).mean(-1, keepdim=True)
            return normal.mul_(-mean).addcmul_(dy, gamma).mul_(rstd), dgamma

        dx, dgammas = _in_blocks(differentiate, x, dy, rstd)
        return dx, functools.reduce(torch.add, dgammas).to(gamma.dtype) if ctx.needs_input_grad[1] else None, None


def _in_blocks(work: Callable[..., tuple[Tensor, Any]], x: Tensor, *others: Tensor) -> tuple[Tensor, list[Any]]:
    """`work` takes some rows of each tensor. Its first results are joined, like `x`, and its second ones listed."""
    if x.numel() <= BLOCK_ELEMENTS:
        y, beside = work(x, *others)
        return y.to(x.dtype), [beside]
    y, besides, rows = x.new_empty(x.shape), [], max(BLOCK_ELEMENTS // x.shape[-1], 1)
    for target, *inputs in zip(*(z.reshape(-1, z.shape[-1]).split(rows) for z in (y, x, *others)), strict=True):
        result, beside = work(*inputs)
        target.copy_(result)
        besides.append(beside)
    return y, besides
