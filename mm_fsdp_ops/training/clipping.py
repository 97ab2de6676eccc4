"""Clips gradients that lie on several meshes."""

from __future__ import annotations

from collections import defaultdict
from numbers import Real

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.training import gathered

CPU_SUM = 4096
"""The most terms in one sum. On a CPU, torch's fp32 norm of 80 million values is nearly 1% too small."""
Spread = tuple[DeviceMesh | None, tuple[int, ...]]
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
    if any(isinstance(x, FullyShardedDataParallel) for x in model.modules()):
        raise UnsupportedError("FSDP1 does not say how its gradients are sharded. Call the model's clip_grad_norm_.")
    gathered.reshard(model)
    parts: dict[Spread, list[Tensor]] = defaultdict(list)
    for name, weight in model.named_parameters():
        if (grad := weight.grad) is not None:
            parts[_spread(name, grad)].append(grad.to_local() if isinstance(grad, DTensor) else grad)
    if not parts:
        return torch.tensor(0.0)
    squares = [_sum_of_squares(grads, *spread) for spread, grads in parts.items()]
    norm = torch.stack([x.to(squares[0].device) for x in squares]).sum().sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # As torch's clip_grad_norm_ has it.
    grads = [grad for each in parts.values() for grad in each] if max_norm < torch.inf else []
    scales = {device: scale.to(device) for device in {grad.device for grad in grads}}
    for grad in grads:
        grad.mul_(scales[grad.device])
    return norm


def _spread(name: str, grad: Tensor) -> Spread:
    if not isinstance(grad, DTensor):
        return None, ()
    if any(x.is_partial() for x in grad.placements):
        raise UnsupportedError(f"The gradient of {name} is still a partial sum. Redistribute it before clipping.")
    return grad.device_mesh, tuple(dim for dim, x in enumerate(grad.placements) if not x.is_replicate())


def _norm(grad: Tensor) -> Tensor:
    dtype = torch.promote_types(grad.dtype, torch.float32)
    if grad.device.type != "cpu" or grad.numel() <= CPU_SUM:
        return torch.linalg.vector_norm(grad, dtype=dtype)
    flat, whole = grad.reshape(-1), grad.numel() // CPU_SUM * CPU_SUM
    parts = flat[:whole].view(-1, CPU_SUM), flat[None, whole:]
    return torch.cat([torch.linalg.vector_norm(x, dim=1, dtype=dtype) for x in parts]).double().norm().to(dtype)


def _sum_of_squares(grads: list[Tensor], mesh: DeviceMesh | None, dims: tuple[int, ...]) -> Tensor:
    norms = list(map(_norm, grads))
    total = torch.stack([x.to(norms[0].device) for x in norms]).square().sum()
    if mesh is not None:
        total = total.to(mesh.device_type)  # Offloaded gradients lie on the CPU.
        for dim in dims:
            dist.all_reduce(total, group=mesh.get_group(dim))
    return total
