"""The fused SwiGLU and its backward, after op-plugin 517f2e7d and CANN's ops-nn e5c3fa93."""

import torch
from torch import Tensor

from mm_fsdp_ops.emulator.kernel import FLOATS, describe, launch, require, rounded


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """`torch_npu.npu_swiglu` on CPU tensors: `silu(gate) * up`, computed in fp32 and rounded once.

    Args:
        input: `gate` and then `up`, joined along `dim`. It is fp16, bf16 or fp32, with 1 to 8 dimensions and any
            strides. It may be empty, but the backward operator refuses that.
        dim: The dimension to halve. Its size must be even.

    Returns:
        A differentiable tensor like `input`, with half its size along `dim`.
    """
    _check(input, dim)

    def kernel(x: Tensor) -> Tensor:
        gate, up = x.tensor_split(2, dim)
        return rounded(gate * gate.sigmoid() * up, input.dtype)

    return launch(kernel, input, backward=lambda dy, x: npu_swiglu_backward(dy, x, dim))


def npu_swiglu_backward(grad_output: Tensor, input: Tensor, dim: int = -1) -> Tensor:
    """`torch_npu.npu_swiglu_backward` on CPU tensors. It has no derivative.

    Args:
        grad_output: The gradient of the forward operator's result, with its shape and dtype.
        input, dim: As for `npu_swiglu`. `input` must not be empty.

    Returns:
        The gradient of `input`, with its shape and dtype.
    """
    _check(input, dim)
    require(input.numel(), f"input must not be empty, got {describe(input)}. Skip the call if it has no rows")
    half = input.tensor_split(2, dim)[0]
    is_like_half = (grad_output.dtype, grad_output.shape) == (half.dtype, half.shape)
    require(is_like_half, f"grad_output must be {describe(half)}, got {describe(grad_output)}")

    def kernel(dy: Tensor, x: Tensor) -> Tensor:
        gate, up = x.tensor_split(2, dim)
        sigmoid = gate.sigmoid()
        dgate, dup = dy * up * sigmoid * (1 + gate * (1 - sigmoid)), dy * gate * sigmoid
        return rounded(torch.cat([dgate, dup], dim), input.dtype)

    return launch(kernel, grad_output, input)


def _check(x: Tensor, dim: int) -> None:
    require(x.dtype in FLOATS, f"input must be fp16, bf16 or fp32, got {x.dtype}")
    require(1 <= x.dim() <= 8, f"input must have 1 to 8 dimensions, got {x.dim()}")
    require(-x.dim() <= dim < x.dim(), f"dim {dim} is out of range for {describe(x)}")
    require(x.shape[dim] % 2 == 0, f"the size along dim {dim} must be even, got {describe(x)}")
