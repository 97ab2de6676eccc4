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
from torch._C import DispatchKey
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
        raise unsupported(name, "it is torch_npu's own operator, and the emulator lacks it")
    return getattr(emulator, name)


def unsupported(name: str, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"The rig cannot compute {name}: {reason}. This says nothing about a real NPU. "
        "Avoid the operator, or write a function for it in ut/rig/on_cpu.py."
    )


def _computes(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _WRITTEN_HERE.update(dict.fromkeys(names, function))
        return function

    return register


def _gradient(forward: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> Tensor:
    """torch_npu has backward operators of its own for some of torch's. torch's autograd gives what they compute."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),  # It is off inside a mode.
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(forward(x), x, grad)[0]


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


@_computes("log_sigmoid_backward")
def _log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    """The CPU's kernel reads the buffer, which torch_npu leaves empty."""
    return _gradient(aten.log_sigmoid, x, grad)


@_computes("matmul_backward")
def _matmul_backward(grad: Tensor, left: Tensor, right: Tensor, needed: list[bool]) -> tuple[Tensor | None, ...]:
    """The gradients are not yet summed over broadcast dimensions."""
    left_is_vector, right_is_vector = left.dim() == 1, right.dim() == 1
    if right_is_vector:
        grad, right = grad[..., None], right[:, None]
    if left_is_vector:
        grad, left = grad[..., None, :], left[None]
    dleft = dright = None
    if needed[0]:
        dleft = (grad @ right.mT).squeeze(-2) if left_is_vector else grad @ right.mT
    if needed[1]:
        dright = (left.mT @ grad).squeeze(-1) if right_is_vector else left.mT @ grad
    return dleft, dright


@_computes("max_pool3d_with_indices_backward")
def _max_pool3d_backward(*args: Any) -> Tensor:
    """torch_npu's indices are int32."""
    return aten.max_pool3d_with_indices_backward(*args[:-1], args[-1].long())


@_computes("adaptive_max_pool3d_backward")
def _adaptive_max_pool3d_backward(grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return aten.adaptive_max_pool3d_backward(grad, x, indices.long())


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


def _backward_of(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For an operator that takes the result's gradient and then the arguments of `forward`."""

    def backward(grad: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _gradient(lambda x: forward(x, *args, **kwargs), x, grad)

    return backward


_WRITTEN_HERE |= {
    "repeat_interleave_backward_int": _backward_of(torch.repeat_interleave),
    "repeat_interleave_backward_tensor": _backward_of(torch.repeat_interleave),
    "npu_binary_cross_entropy_with_logits_backward": _backward_of(aten.binary_cross_entropy_with_logits),
    "kl_div_backward": _backward_of(aten.kl_div),
    "l1_loss_backward": _backward_of(aten.l1_loss),
    "npu_renorm_backward": _backward_of(aten.renorm),
}


@_computes("kl_div_target_backward")
def _kl_div_target_backward(grad: Tensor, x: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _gradient(lambda target: aten.kl_div(x, target, *args, **kwargs), target, grad)


@_computes("npu_gather_backward")
def _gather_backward(grad: Tensor, shape: list[int], dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    return grad.new_zeros(shape).scatter_add_(dim, index, grad)


@_computes("npu_fusion_attention_v3")
def _attention(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Stock SDPA calls this. It has tensors where `npu_fusion_attention` has lists and numbers.

    It does not return the number of scores, which the emulator's backward needs, so that travels as the offset.
    """
    lengths = [x.tolist() if isinstance(x, Tensor) else x for x in args[14:16]]
    *results, seed, _, numels = emulator.npu_fusion_attention(*args[:14], *lengths, *args[16:], **kwargs)
    return *results, torch.tensor(seed), torch.tensor(numels)


@_computes("npu_fusion_attention_grad_v3")
def _attention_backward(*args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
    for name in "actual_seq_qlen", "actual_seq_kvlen":
        if kwargs.get(name) is not None:
            kwargs[name] = kwargs[name].tolist()
    seed, numels = int(kwargs.pop("seed", 0)), int(kwargs.pop("offset", 0))
    return emulator.npu_fusion_attention_grad(*args, **kwargs, seed=seed, numels=numels)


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
