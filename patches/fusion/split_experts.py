"""The forward of experts that are split among ranks, and of the LoRA adapters on their weights."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.patches.fusion import experts
from mm_fsdp_ops.patches.fusion.swap import Swap, has_foreign_forward


def obstacle(module: Any) -> str | None:
    """Why these experts cannot be split, if they cannot."""
    if reason := experts.obstacle(module):
        return reason
    if has_foreign_forward(module):
        return "another library has given it a forward of its own"
    computed = [name for name in experts.weight_names(module) if name not in module._parameters]
    return f"its {computed[0]} is computed, as by a parametrization" if computed else None


def adapters_on(model: nn.Module, module: nn.Module) -> list[Any]:
    """PEFT's wrappers, one for each weight of these experts that has LoRA."""
    parts: list[Any] = [part for part in model.modules() if hasattr(part, "parameter_name")]
    found = [part for part in parts if hasattr(part, "base_layer") and part.get_base_layer() is module]
    names = experts.weight_names(module)[:2]
    if not all(hasattr(adapter, "get_delta_factors") and adapter.parameter_name in names for adapter in found):
        raise UnsupportedError(
            "expert_parallel takes LoRA on the experts' two weights alone, and from a PEFT whose ParamWrapper has "
            "get_delta_factors. Upgrade peft, or change target_parameters."
        )
    return found


def install(module: nn.Module, adapters: list[Any], group: dist.ProcessGroup) -> None:
    """The module's weights must be DTensors that are split over `group` along their first dimension."""
    setattr(module, experts.SPLIT, True)
    Swap(module, partial(_forward, group), when_compiling=True)
    for adapter in adapters:
        Swap(adapter, _hand_down, when_compiling=True)


def _hand_down(adapter: Any, stock: Any, *args: Any, adapters: tuple[Any, ...] = (), **kwargs: Any) -> Any:
    """PEFT would add the update of all experts to a weight that FSDP2 has yet to gather."""
    if adapter.disable_adapters or adapter.merged or kwargs.get("adapter_names"):
        return stock(*args, adapters=adapters, **kwargs)
    return adapter.base_layer(*args, adapters=(*adapters, adapter), **kwargs)


@torch.compiler.disable
def _forward(
    group: dist.ProcessGroup, module: Any, stock: Any, *args: Any, adapters: tuple[Any, ...] = (), **kwargs: Any
) -> Any:
    if not experts.has_stock_forward(module):
        raise UnsupportedError(
            "The experts' class has a new forward, which cannot run split. Leave expert_parallel out."
        )
    names = experts.weight_names(module)
    weights = {name: _local_weight(getattr(module, name), group.size()) for name in names}
    for adapter in adapters:
        for name in adapter.active_adapters:
            if name not in adapter.lora_A:
                continue
            *factors, scale = adapter.get_delta_factors(name)
            left, right = (factor.chunk(group.size())[group.rank()] for factor in factors)
            with torch.autocast(left.device.type, enabled=False):
                weights[adapter.parameter_name] = weights[adapter.parameter_name].baddbmm(left, right, alpha=scale)
    return experts.run(module, list(weights.values()), group, *experts.inputs_of(module, args, kwargs))


def _local_weight(weight: DTensor, ranks: int) -> Tensor:
    """An expert's gradient is a sum over its group's tokens, and FSDP2 averages only over the groups.

    FSDP2's own divide factor needs a reduction that gloo lacks, and that torch 2.7 cannot replace.
    """
    local = weight.to_local()
    if local.grad_fn is not None:
        local.register_hook(lambda grad: grad / ranks)
    return local
