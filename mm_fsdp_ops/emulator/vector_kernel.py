"""What the norm, rotary and SwiGLU operators share: their errors, their dtypes and their rounding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FLOATS = torch.float16, torch.bfloat16, torch.float32


def require(operator: str, condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(f"{operator} (emulated): {message}")


def describe(x: Tensor) -> str:
    return f"{x.dtype} {list(x.shape)}"


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A kernel's only rounding. Its result is contiguous, whatever the strides of its inputs."""
    return x.to(dtype).contiguous()


def without_derivative(operator: str, kernel: Callable[..., Any], *tensors: Tensor) -> Any:
    """Returns `kernel` of the tensors widened to fp32. A backward pass through the results raises."""
    return _WithoutDerivative.apply(operator, kernel, *tensors)


class _WithoutDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: str, kernel: Callable[..., Any], *tensors: Tensor) -> Any:
        ctx.operator = operator
        return kernel(*(x.float() for x in tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(f"{ctx.operator} (emulated): the vendor gives this operator no derivative")
