"""Weights in several dtypes, or in a short one, under FSDP2, which gathers one dtype at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.utils import _apply_to_tensors

from mm_fsdp_ops.core.errors import UnsupportedError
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
    """The fp32 adapters or routers of a bf16 model, say, that can each be gathered when they are called."""
    usual = {_usual_dtype(model.parameters())}
    odd = {module for module in model.modules() if {x.dtype for x in module.parameters(recurse=False)} - usual}
    for name, module in model.named_modules():
        if isinstance(experts := getattr(module, "experts", None), nn.ModuleList) and odd & set(experts.modules()):
            raise UnsupportedError(
                f"{name}.experts holds weights of several dtypes, and ranks would gather them for different experts. "
                "Load the model in fp32, or pass autocast_adapter_dtype=False to PEFT."
            )
    # Nothing calls a container of weights, nor the adapters that PEFT puts on a bare parameter.
    uncalled = {x for module in model.modules() if hasattr(module, "parameter_name") for x in module.modules()}
    leaves = (x for x in odd - uncalled if next(x.children(), None) is None)
    return [x for x in leaves if not isinstance(x, (nn.ParameterDict, nn.ParameterList))]


def cast_inputs(layer: nn.Module, dtype: torch.dtype) -> None:
    """In place of FSDP2's own cast. That would round a rotary table which the model has kept in fp32 on purpose.

    torch 2.7 also leaves it out when a layer is recomputed, which transformers 4 does from the uncast inputs.
    """

    def cast(x: Tensor) -> Tensor:
        return x.to(dtype) if x.is_floating_point() else x

    def before_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden = args[0] if args else kwargs.get("hidden_states")
        cast_args, cast_kwargs = _apply_to_tensors(cast, (args, kwargs))
        # A model rounds its table to the dtype of the hidden states, unless it wants it wider.
        if getattr(hidden, "dtype", None) == dtype and "position_embeddings" in kwargs:
            cast_kwargs["position_embeddings"] = kwargs["position_embeddings"]
        return cast_args, cast_kwargs

    layer.register_forward_pre_hook(before_forward, with_kwargs=True)


def replicate_odd_weights(
    model: nn.Module, units: set[nn.Module], state: ParallelState, also: set[nn.Parameter]
) -> set[nn.Parameter]:
    """Keep whole on every rank each weight whose dtype is not that of its unit, such as an fp32 `A_log`, and `also`.

    They become DTensors like the rest, so that optimisers, clipping and checkpoints need no special case.
    """
    replicas: dict[nn.Parameter, nn.Parameter] = {}
    for unit in model, *(module for module in model.modules() if module in units):
        modules = list(_gathered_with(unit, units))
        usual = _usual_dtype(x for module in modules for x in module.parameters(recurse=False))
        for module in modules:
            odd = {name: x for name, x in module.named_parameters(recurse=False) if x.dtype != usual or x in also}
            for name, weight in odd.items():
                if weight not in replicas:
                    replicas[weight] = _replicated(weight, state)
                module._parameters[name] = replicas[weight]
            if odd:
                plain = {name: _plain(name, state.world_group) for name in odd}
                module.__class__ = type(type(module).__name__, (type(module),), plain)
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
    whole = DTensor.from_local(weight.detach(), state.fsdp_mesh, [Replicate()] * state.fsdp_mesh.ndim)
    return nn.Parameter(whole, weight.requires_grad)


class _MeanGradient(torch.autograd.Function):
    """This is part of the graph, since `Module.to` would drop a hook on the weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        dist.all_reduce(mean := (grad / ctx.group.size()).contiguous(), group=ctx.group)
        return mean, None


def _plain(name: str, group: dist.ProcessGroup) -> property:
    """The module's own code gets an ordinary tensor, as it does from a parametrization."""
    return property(lambda module: _MeanGradient.apply(module._parameters[name].to_local(), group))
