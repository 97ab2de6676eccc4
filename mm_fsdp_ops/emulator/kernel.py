"""What the operators share: their errors, their dtypes, their rounding and their place in autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FLOATS = torch.float16, torch.bfloat16, torch.float32


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(f"Ascend's operator (emulated): {message}")


def describe(x: Tensor) -> str:
    return f"{x.dtype} {list(x.shape)}"


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A kernel's only rounding. Its result is contiguous, whatever the strides of its inputs."""
    return x.to(dtype).contiguous()


def launch(kernel: Callable[..., Any], *inputs: Tensor | None, backward: Callable[..., Any] | None = None) -> Any:
    """Return `kernel` of the inputs, with floats in fp32. Without `backward`, the results have no derivative.

    With it, only the first result is differentiable. `backward` takes that result's gradient, the inputs and the other
    results, and returns the gradients of the inputs.
    """
    return _Operator.apply(kernel, backward, *inputs)


def _widened(tensor: Tensor | None) -> Tensor | None:
    return tensor.float() if tensor is not None and tensor.is_floating_point() else tensor


class _Operator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Any], backward: Any, *inputs: Tensor | None) -> Any:
        with torch.autocast("cpu", enabled=False):
            results = kernel(*map(_widened, inputs))
        ctx.backward_operator = backward
        if backward is not None:
            others = results[1:] if isinstance(results, tuple) else ()
            ctx.save_for_backward(*inputs, *others)
            ctx.mark_non_differentiable(*others)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        require(ctx.backward_operator, "the backward operators and the grouped matmul have no derivative")
        results = ctx.backward_operator(grads[0], *ctx.saved_tensors)
        return None, None, *(results if isinstance(results, tuple) else [results])
