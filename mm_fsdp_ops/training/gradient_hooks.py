"""Keeps the hooks of `weight.register_hook` running under FSDP2, which replaces each weight and drops them.

A hook gets what it would in one process: the whole gradient, averaged over the ranks, in the stored weight's dtype.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops.first_order import first_order_only
from mm_fsdp_ops.training.dtypes import gathered_with

Hooks = Mapping[int, Callable[[Tensor], Tensor | None]]
"""A tensor's own dictionary of hooks. It is never copied, so that their handles still remove them."""
Place = tuple[nn.Module, str]
_IS_HOOKED = "_mm_fsdp_ops_carries_hooks"


def find(model: nn.Module) -> dict[Place, Hooks]:
    """The hooks on each weight. Call this before the model is sharded."""
    for name, weight in model.named_parameters():
        if weight._post_accumulate_grad_hooks:
            raise UnsupportedError(
                f"{name} has a hook from register_post_accumulate_grad_hook, but FSDP2 replaces the weight that it was "
                "written for. Register it after parallelize_model; it then gets the sharded weight, a DTensor."
            )
    return {
        (module, name): weight._backward_hooks
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight._backward_hooks
    }


def carry_over(model: nn.Module, found: dict[Place, Hooks], replicated: set[Any], group: dist.ProcessGroup) -> None:
    """Call this on the sharded model. Hooks that are put on its weights later run too."""
    units: set[nn.Module] = {module for module in model.modules() if isinstance(module, FSDPModule)}
    for unit in units:
        places: dict[Tensor, Place] = {}
        for module in gathered_with(unit, units):
            places |= {weight: (module, name) for name, weight in module.named_parameters(recurse=False)}
        sharded = []
        for stored, (module, name) in places.items():
            earlier = found.get((module, name), {})
            if stored not in replicated:
                sharded.append(_ShardedWeight(module, name, earlier, group))
            elif earlier:
                stored.register_hook(functools.partial(_on_replica, earlier))
        unit.register_forward_pre_hook(functools.partial(_attach_all, sharded))


class _ShardedWeight:
    def __init__(self, module: Any, name: str, earlier: Hooks, group: dist.ProcessGroup) -> None:
        self.module, self.name, self.earlier, self.group = module, name, earlier, group
        self.stored = module._parameters[name]

    def attach(self) -> None:
        """FSDP2 makes a weight's gathered form in its first forward pass, and then keeps that object."""
        if self.earlier or self.stored._backward_hooks:
            gathered = self.module._parameters[self.name]
            if gathered.requires_grad and not hasattr(gathered, _IS_HOOKED):
                gathered.register_hook(self._on_gradient)
                setattr(gathered, _IS_HOOKED, True)

    @first_order_only
    def _on_gradient(self, grad: Tensor) -> Tensor:
        """Every rank returns the same gradient, so FSDP2's own mean changes nothing."""
        if isinstance(grad, DTensor):  # The experts are split.
            whole = self._on_gradient(grad.full_tensor())
            return distribute_tensor(whole, grad.device_mesh, grad.placements, src_data_rank=None)
        mean = (grad.to(self.stored.dtype) / self.group.size()).contiguous()
        dist.all_reduce(mean, group=self.group)
        mean = _run_hooks(self.earlier, mean)
        return _run_hooks(self.stored._backward_hooks or {}, mean).to(grad.dtype)


@torch.compiler.disable
def _attach_all(weights: list[_ShardedWeight], *_: Any) -> None:
    for weight in weights:
        weight.attach()


def _on_replica(hooks: Hooks, grad: DTensor) -> DTensor:
    return DTensor.from_local(_run_hooks(hooks, grad.to_local()), grad.device_mesh, grad.placements)


def _run_hooks(hooks: Hooks, grad: Tensor) -> Tensor:
    for hook in tuple(hooks.values()):
        changed = hook(grad)
        if changed is not None:
            grad = changed
    return grad
