"""Weights in several dtypes, or in 16 bits, under FSDP2, which gathers one dtype at a time."""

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
from mm_fsdp_ops.ops.first_order import first_order_only


def warn_of_lost_updates(model: nn.Module) -> None:
    trained = _usual_dtype(weight for weight in model.parameters() if weight.requires_grad)
    if trained in (torch.bfloat16, torch.float16):
        warn_once(
            f"The weights to train are stored in {trained}, which rounds a small update to nothing. Load the model "
            "with dtype=torch.float32, and compute in bf16 by param_dtype=torch.bfloat16, or a Trainer's bf16=True."
        )


def odd_leaves(model: nn.Module) -> list[nn.Module]:
    """The leaf modules with weights in another dtype than the rest, such as fp32 adapters in a bf16 model.

    Each can be an FSDP2 unit of its own, which is gathered when it is called.
    """
    usual = _usual_dtype(model.parameters())
    odd = set()
    for module in model.modules():
        if any(weight.dtype != usual for weight in module.parameters(recurse=False)):
            odd.add(module)
    for name, module in model.named_modules():
        experts = getattr(module, "experts", None)
        if isinstance(experts, nn.ModuleList) and not odd.isdisjoint(experts.modules()):
            raise UnsupportedError(
                f"{name}.experts holds weights of several dtypes, and ranks would gather them for different experts. "
                "Load the model in fp32, or pass autocast_adapter_dtype=False to PEFT."
            )
    # Nothing calls a container of weights, nor the adapters that PEFT puts on a bare parameter.
    for module in model.modules():
        if isinstance(module, nn.ParameterDict | nn.ParameterList) or hasattr(module, "parameter_name"):
            odd -= set(module.modules())
    return [module for module in odd if not list(module.children())]


def cast_inputs(layer: nn.Module, dtype: torch.dtype) -> None:
    """Replaces FSDP2's own cast, which would round a rotary table that the model keeps in fp32 on purpose.

    torch 2.7 also skips its cast when a layer is recomputed, which transformers 4 does from the uncast inputs.
    """

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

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
    """Replicate on every rank each weight whose dtype is not that of its unit, such as an fp32 `A_log`, and `also`.

    They become DTensors like the rest, so that optimisers, clipping and checkpoints need no special case.
    """
    replicas: dict[nn.Parameter, nn.Parameter] = {}
    for unit in model, *(module for module in model.modules() if module in units):
        modules = list(gathered_with(unit, units))
        usual = _usual_dtype(weight for module in modules for weight in module.parameters(recurse=False))
        for module in modules:
            own = module.named_parameters(recurse=False)
            odd = {name: weight for name, weight in own if weight.dtype != usual or weight in also}
            for name, weight in odd.items():
                if weight not in replicas:
                    whole = DTensor.from_local(weight.detach(), state.fsdp_mesh, [Replicate()] * state.fsdp_mesh.ndim)
                    replicas[weight] = nn.Parameter(whole, weight.requires_grad)
                module._parameters[name] = replicas[weight]
            if odd:
                properties = {name: _as_local_tensor(name, state.world_group) for name in odd}
                module.__class__ = type(type(module).__name__, (type(module),), properties)
    return set(replicas.values())


def _usual_dtype(parameters: Iterable[Tensor]) -> torch.dtype | None:
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def gathered_with(module: nn.Module, units: set[nn.Module]) -> Iterator[nn.Module]:
    """The module and those below it, down to the next FSDP2 units."""
    yield module
    for child in module.children():
        if child not in units:
            yield from gathered_with(child, units)


class _MeanGradient(torch.autograd.Function):
    """Averages a replica's gradient inside the graph, since `Module.to` would drop a hook on the weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return weight.view_as(weight)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Any:
        mean = (grad / ctx.group.size()).contiguous()
        dist.all_reduce(mean, group=ctx.group)
        return mean, None


def _as_local_tensor(name: str, group: dist.ProcessGroup) -> property:
    """The module's own code gets an ordinary tensor, as it does from a parametrization."""
    return property(lambda module: _MeanGradient.apply(module._parameters[name].to_local(), group))
