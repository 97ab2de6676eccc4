"""Clips gradients that lie on several meshes."""

from collections import defaultdict
from numbers import Real

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from mm_fsdp_ops.core import ranges
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.distributed import fsdp_state
from mm_fsdp_ops.training.unreduced import refuse_unreduced

MAX_CPU_TERMS = 4096
"""The most terms in one sum. On a CPU, torch's fp32 norm of 80 million values is nearly 1% too small."""
Sharding = tuple[DeviceMesh | None, tuple[int, ...]]
"""A gradient's mesh, and the dimensions of that mesh along which ranks hold different parts of it."""


@torch.no_grad()
def clip_grad_norm(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients down so that their norm is at most `max_norm`, as one process would. Every rank calls this.

    It serves any model: unsharded, under DDP, or from `parallelize_model` with or without expert parallelism. On an
    accelerator the host does not wait.

    Args:
        model: The model, after the step's last backward pass.
        max_norm: The limit on the 2-norm of all gradients together. `math.inf` only measures it.

    Returns:
        The norm before clipping, as a plain tensor with the same value on every rank. If it is not finite, the
        gradients are not either: skip the step, or stop.

    Raises:
        InputError: If `model` is no module, or `max_norm` is not a positive number.
        UnsupportedError: If FSDP1 holds the model, or a gradient has yet to be reduced.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"Got a {type(model).__name__}. Pass the model itself, not its parameters.")
    if not isinstance(max_norm, (Real, Tensor)) or not max_norm > 0:
        raise InputError(f"max_norm is {max_norm!r}. Pass a positive number, or math.inf to leave gradients alone.")
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise UnsupportedError("FSDP1 does not say how its gradients are sharded. Call the model's clip_grad_norm_.")
    fsdp_state.reshard(model)
    if any(x.grad is not None for x in fsdp_state.weights_with_unreduced_gradients(fsdp_state.groups_of(model))):
        refuse_unreduced()
    by_sharding: dict[Sharding, list[Tensor]] = defaultdict(list)
    for name, weight in model.named_parameters():
        grad = weight.grad
        if grad is not None:
            by_sharding[_sharding_of(name, grad)].append(grad.to_local() if isinstance(grad, DTensor) else grad)
    if not by_sharding:
        return torch.tensor(0.0)
    squares = [_sum_of_squares(grads, *sharding) for sharding, grads in by_sharding.items()]
    norm = _stacked(squares).sum().sqrt()
    if max_norm < torch.inf:
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # The formula of torch's clip_grad_norm_.
        grads = [grad for group in by_sharding.values() for grad in group]
        for device, dtype in {(grad.device, grad.dtype) for grad in grads}:
            torch._foreach_mul_(
                [grad for grad in grads if (grad.device, grad.dtype) == (device, dtype)], scale.to(device)
            )
    return norm


def _stacked(scalars: list[Tensor]) -> Tensor:
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars])


def _sharding_of(name: str, grad: Tensor) -> Sharding:
    if not isinstance(grad, DTensor):
        return None, ()
    if any(placement.is_partial() for placement in grad.placements):
        raise UnsupportedError(f"The gradient of {name} is still a partial sum. Redistribute it before clipping.")
    return grad.device_mesh, tuple(dim for dim, placement in enumerate(grad.placements) if not placement.is_replicate())


def _norm(grad: Tensor) -> Tensor:
    dtype = torch.promote_types(grad.dtype, torch.float32)
    if grad.device.type != "cpu" or grad.numel() <= MAX_CPU_TERMS:
        return torch.linalg.vector_norm(grad, dtype=dtype)
    flat = grad.reshape(-1)
    end = len(flat) - len(flat) % MAX_CPU_TERMS
    blocks = flat[:end].view(-1, MAX_CPU_TERMS), flat[None, end:]
    norms = [torch.linalg.vector_norm(block, dim=1, dtype=dtype) for block in blocks]
    return torch.cat(norms).double().norm().to(dtype)


def _sum_of_squares(grads: list[Tensor], mesh: DeviceMesh | None, dims: tuple[int, ...]) -> Tensor:
    # One call takes many tensors. op-plugin's has no documented form that adds 16-bit values up in fp32.
    together = [grad for grad in grads if grad.dtype == torch.float32 and not grad.is_cpu and grad.numel()]
    taken = set(map(id, together))
    norms = [*(torch._foreach_norm(together) if together else ()), *(_norm(x) for x in grads if id(x) not in taken)]
    total = _stacked(norms).square().sum()
    if mesh is not None:
        total = total.to(mesh.device_type)  # Offloaded gradients lie on the CPU.
        for dim in dims:
            with ranges.named(ranges.EXCHANGE):
                dist.all_reduce(total, group=mesh.get_group(dim))
    return total
