"""Weights in several dtypes, or in a short one, under FSDP2, which gathers one dtype at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.distributed.state import ParallelState


def warn_of_lost_updates(model: nn.Module) -> None:
    trained = _usual_dtype(x for x in model.parameters() if x.requires_grad)
    if trained in (torch.bfloat16, torch.float16):
        warn_once(
            f"The weights to train are stored in {trained}, which rounds a small update to nothing. Load the model "
            "with dtype=torch.float32, and compute in bf16 by param_dtype=torch.bfloat16, or a Trainer's bf16=True."
        )


def odd_leaves(model: nn.Module) -> list[nn.Module]:
    """The fp32 adapters or routers of a bf16 model, say. Each can be gathered on its own."""
    usual = {_usual_dtype(model.parameters())}
    leaves = (module for module in model.modules() if next(module.children(), None) is None)
    return [module for module in leaves if {parameter.dtype for parameter in module.parameters()} - usual]


def replicate_odd_weights(model: nn.Module, units: set[nn.Module], state: ParallelState) -> set[nn.Parameter]:
    """Keep whole on every rank each weight whose dtype is not that of its unit, such as an fp32 `A_log`.

    They become DTensors like the rest, so that optimisers, clipping and checkpoints need no special case.
    """
    replicas: dict[nn.Parameter, nn.Parameter] = {}
    for unit in model, *(module for module in model.modules() if module in units):
        modules = list(_gathered_with(unit, units))
        usual = _usual_dtype(x for module in modules for x in module.parameters(recurse=False))
        for module in modules:
            odd = {name: x for name, x in module.named_parameters(recurse=False) if x.dtype != usual}
            for name, weight in odd.items():
                if weight not in replicas:
                    replicas[weight] = _replicated(weight, state)
                module._parameters[name] = replicas[weight]
            if odd:
                module.__class__ = type(type(module).__name__, (type(module),), {name: _plain(name) for name in odd})
    return set(replicas.values())


def _usual_dtype(parameters: Iterable[Tensor]) -> torch.dtype | None:
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def _gathered_with(module: nn.Module, units: set[nn.Module]) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if child not in units:
            yield from _gathered_with(child, units)


def _replicated(weight: nn.Parameter, state: ParallelState) -> nn.Parameter:
    def average(grad: Any) -> Tensor:
        dist.all_reduce((mean := grad / state.fsdp_mesh.size()).to_local(), group=state.world_group)
        return mean

    whole = DTensor.from_local(weight.detach(), state.fsdp_mesh, [Replicate()] * state.fsdp_mesh.ndim)
    replica = nn.Parameter(whole, weight.requires_grad)
    if replica.requires_grad:
        replica.register_hook(average)
    return replica


def _plain(name: str) -> property:
    """The module's own code gets an ordinary tensor, as it does from a parametrization."""
    return property(lambda module: module._parameters[name].to_local())
