"""The fused RMS norm and its backward, after op-plugin 517f2e7d and CANN's ops-nn e5c3fa93."""

import torch
from torch import Tensor

from mm_fsdp_ops.emulator.kernel import FLOATS, describe, launch, require, rounded


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """`torch_npu.npu_rms_norm` on CPU tensors: `input * rstd * gamma`, computed in fp32 and rounded once.

    Args:
        input: fp16, bf16 or fp32, with 2 to 8 dimensions and any strides. It may have no rows, but the backward
            operator refuses that.
        gamma: The scale, shaped like the last dimensions of `input`, over which the mean runs. It has the dtype of
            `input`, or fp32.
        epsilon: Is added to the mean of the squares. It must not be negative.

    Returns:
        `(y, rstd)`. `y` has the shape and dtype of `input`. `rstd` is `1 / sqrt(mean(input ** 2) + epsilon)` in fp32,
        with size 1 in the dimensions of `gamma`. Only `y` is differentiable.
    """
    _check(input, gamma)
    require(epsilon >= 0, f"epsilon must not be negative, got {epsilon}")

    def kernel(x: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
        rstd = (_row_mean(x.square(), gamma) + epsilon).rsqrt().contiguous()
        return rounded(x * rstd * gamma, input.dtype), rstd

    return launch(kernel, input, gamma, backward=npu_rms_norm_backward)


def npu_rms_norm_backward(dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    """`torch_npu.npu_rms_norm_backward` on CPU tensors. It trusts the `rstd` that it is given, and has no derivative.

    Args:
        dy: The gradient of `y`, with the shape and dtype of `input`.
        input, gamma: As for `npu_rms_norm`. `input` must not be empty.
        rstd: The forward operator's second result. Its trailing dimensions of size 1 may be left out.

    Returns:
        `(dx, dgamma)`. `dx` is like `input`. `dgamma` is shaped like `gamma`, and is always fp32.
    """
    _check(input, gamma)
    # The documents allow it, but only the tiling for Ascend 950 does.
    require(input.numel(), f"input must not be empty, got {describe(input)}. Skip the norm if it has no rows")
    is_like_input = (dy.dtype, dy.shape) == (input.dtype, input.shape)
    require(is_like_input, f"dy must be like input, {describe(input)}, got {describe(dy)}")
    rows = input.shape[: -gamma.dim()]
    has_rows = rstd.numel() == rows.numel() and rstd.shape[: len(rows)] == rows[: rstd.dim()]
    require(has_rows and rstd.dtype == torch.float32, f"rstd must be fp32 {list(rows)}, got {describe(rstd)}")

    def kernel(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
        rstd = rstd.reshape(*rows, *[1] * gamma.dim())
        normed, scaled = x * rstd, dy * gamma
        dx = (scaled - normed * _row_mean(scaled * normed, gamma)) * rstd
        return rounded(dx, input.dtype), (dy * normed).sum_to_size(gamma.shape).contiguous()

    return launch(kernel, dy, input, gamma, rstd)


def _check(x: Tensor, gamma: Tensor) -> None:
    given = f"got {describe(x)} and {describe(gamma)}"
    require(x.dtype in FLOATS, f"input must be fp16, bf16 or fp32, got {x.dtype}")
    require(gamma.dtype in (x.dtype, torch.float32), f"gamma must have the dtype of input, or fp32, {given}")
    require(2 <= x.dim() <= 8, f"input must have 2 to 8 dimensions, got {x.dim()}")
    require(gamma.shape == x.shape[-gamma.dim() :], f"gamma must span the last dimensions of input, {given}")
    require(gamma.numel(), f"gamma must not be empty, got {describe(gamma)}")


def _row_mean(x: Tensor, gamma: Tensor) -> Tensor:
    return x.mean(tuple(range(-gamma.dim(), 0)), keepdim=True)
