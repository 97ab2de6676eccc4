"""For each operator that reaches torch_npu, a function that computes its results on CPU tensors.

torch's own operators mostly run as they are, and Ascend's fused ones on our emulator. The rest are written here. Each
takes the arguments of its operator's schema, and gives None for a result that nothing reads but another such function.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from mm_fsdp_ops import emulator

aten = torch.ops.aten
_WRITTEN_HERE: dict[str, Callable[..., Any]] = {}


@functools.cache
def counterpart(operator: OpOverload) -> Callable[..., Any]:
    name = operator._schema.name.partition("::")[2]
    if name in _WRITTEN_HERE:
        return _WRITTEN_HERE[name]
    if operator.namespace != "npu":
        return operator
    if name not in emulator.__all__:
        raise NotImplementedError(f"The rig has no values for torch_npu's {name}. Add them to ut/rig/on_cpu.py.")
    return getattr(emulator, name)


def _computes(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _WRITTEN_HERE.update(dict.fromkeys(names, function))
        return function

    return register


# torch's operators, in forms that its CPU backend refuses or lacks.


@_computes("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return x.softmax(dim, torch.float32 if half_to_float else None)


@_computes("_log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return x.log_softmax(dim, torch.float32 if half_to_float else None)


@_computes("_softmax_backward_data")
def _softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return aten._softmax_backward_data(grad, output, dim, grad.dtype)


@_computes("_log_softmax_backward_data")
def _log_softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return aten._log_softmax_backward_data(grad, output, dim, grad.dtype)


@_computes("histc")
def _histc(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.float().histc(*args, **kwargs)


@_computes("matmul_backward")
def _matmul_backward(grad: Tensor, left: Tensor, right: Tensor, needed: list[bool]) -> tuple[Tensor | None, ...]:
    if right.dim() == 1:
        grad, right = grad[..., None], right[:, None]
    if left.dim() == 1:
        grad, left = grad[..., None, :], left[None]
    dleft = (grad @ right.mT).sum_to_size(left.shape) if needed[0] else None
    dright = (left.mT @ grad).sum_to_size(right.shape) if needed[1] else None
    return dleft, dright


@_computes("linear_backward")
def _linear_backward(x: Tensor, grad: Tensor, weight: Tensor, needed: list[bool]) -> tuple[Tensor, ...]:
    rows = grad.reshape(-1, grad.shape[-1])
    return grad @ weight, rows.T @ x.reshape(-1, x.shape[-1]), rows.sum(0)


@_computes("native_dropout", "_npu_dropout")
def _dropout(x: Tensor, p: float, train: bool | None = True) -> tuple[Tensor, Tensor]:
    """Ascend's mask has a bit for each element, in blocks of 128."""
    result, mask = aten.native_dropout(x, p, train)
    bits = np.pad(mask.flatten().numpy(), (0, -x.numel() % 128))
    return result, torch.from_numpy(np.packbits(bits))


@_computes("native_dropout_backward")
def _dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    bits = torch.from_numpy(np.unpackbits(mask.numpy(), count=grad.numel()))
    return grad * bits.view(grad.shape) * scale


@_computes("npu_dropout_backward")
def _npu_dropout_backward(grad: Tensor, mask: Tensor, p: float) -> Tensor:
    return _dropout_backward(grad, mask, 1 / (1 - p) if p < 1 else 0)


# torch_npu's own operators, which its autograd formulas and wrappers call.


@_computes("npu_dtype_cast", "_npu_dtype_cast", "npu_dtype_cast_backward", "_npu_dtype_cast_backward")
@_computes("npu_format_cast", "_npu_format_cast")
def _unchanged(x: Tensor, *_: Any, **__: Any) -> Tensor:
    """The result gets its dtype when it is copied into torch_npu's."""
    return x


@_computes("repeat_interleave_backward_int")
def _repeat_interleave_backward(grad: Tensor, x: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    dim = (dim or 0) % grad.dim()
    return grad.unflatten(dim, (-1, repeats)).sum(dim + 1)


@_computes("npu_moe_token_permute_grad_v2")
def _permute_backward(grad: Tensor, places: Tensor, tokens: int, dtype: Any, picks: int, *_: Any) -> Tensor:
    return grad.float()[places.long()].view(tokens, picks, -1).sum(1)


@_computes("_npu_moe_token_unpermute")
def _unpermute(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return emulator.npu_moe_token_unpermute(*args, **kwargs), None


@_computes("npu_moe_token_unpermute_grad_v2")
def _unpermute_backward(
    grad: Tensor,
    places: Tensor,
    rows: int,
    dtype: torch.dtype,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Any = None,
    permuted_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    if probs is None:  # The rows are then not kept, since only the gradient of the scores needs them.
        permuted_tokens = grad.new_zeros(rows, grad.shape[1])
    return emulator.npu_moe_token_unpermute_grad(permuted_tokens, grad, places, probs)
