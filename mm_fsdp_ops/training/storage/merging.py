"""The weights that a model would have with its PEFT adapters merged. The model itself is not changed.

PEFT's own code merges a copy of one layer at a time, in fp32, since bf16 would round most of a small update away. The
copy is run before and after, and a method whose merge changes the output is refused.
"""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.patches.transformers import saved
from mm_fsdp_ops.training.storage.gathering import Gatherer
from mm_fsdp_ops.training.storage.lazy import Lazy

TOLERANCE = 1e-3
"""Relative to the norm of a layer's output. It leaves room for TF32."""
_REMEDY = "Pass merge_adapters=False, and keep the adapter beside its base model."


def require_mergeable(owner: Any) -> None:
    """Refuse the methods that are more than a change to each layer."""
    for name, config in getattr(owner, "peft_config", {}).items():
        if config.is_prompt_learning:
            raise UnsupportedError(
                f"The adapter {name!r} is a learnt prompt, which cannot be merged. Use save_checkpoint."
            )
        if config.is_adaption_prompt or getattr(config, "layer_replication", None):
            raise UnsupportedError(f"The adapter {name!r} adds prompts or layers, which cannot be merged. {_REMEDY}")
    if saved.is_peft(owner):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # It warns of tied weights, which are untied here.
                type(owner.base_model)._check_merge_allowed(owner.base_model)
        except Exception as error:  # Each method raises a type of its own.
            raise UnsupportedError(f"PEFT cannot merge a {type(owner.base_model).__name__}. {_REMEDY}") from error


def merged_weights(module: Any, gatherer: Gatherer) -> dict[str, Tensor]:
    """The state dict that the module would have after the merge, as lazy tensors."""
    children = module._modules
    if "token_adapter" in children:
        return merged_weights(module.token_adapter, gatherer)
    if "modules_to_save" in children:
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        is_used = active and not module.disable_adapters
        return merged_weights(module.modules_to_save[active[0]] if is_used else module.original_module, gatherer)
    if "base_layer" in children:
        return _merged_layer(module, gatherer)

    weights = {}
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            weights[name] = gatherer.lazy(tensor)
    for child_name, child in children.items():
        if child is not None:
            prefix = saved.without_wrappers(f"{child_name}.")
            weights |= {prefix + name: weight for name, weight in merged_weights(child, gatherer).items()}
    return weights


def _merged_layer(layer: Any, gatherer: Gatherer) -> dict[str, Tensor]:
    if "parameter_name" in vars(layer):  # LoRA on a bare parameter, such as a layer's stacked experts.
        weights = merged_weights(layer.base_layer, gatherer)
        if not layer.disable_adapters:
            weights[layer.parameter_name] = _merged_parameter(layer, weights[layer.parameter_name], gatherer)
        return weights

    weights = merged_weights(layer.get_base_layer(), gatherer)
    if layer.disable_adapters and not layer.merged:
        return weights
    copy_of_layer = _layer_copier(layer, gatherer)

    def merge() -> dict[str, Tensor] | None:
        whole = copy_of_layer()
        return None if whole is None else _merge(whole, weights)

    def rows(name: str, start: int, stop: int) -> Tensor:
        merged = gatherer.cached_for_batch(layer, merge)
        if merged is None:
            return torch.empty(
                stop - start, *weights[name].shape[1:], dtype=_at_least_fp32(weights[name]), device="meta"
            )
        return merged[name][start:stop]

    return {
        name: Lazy.of(weight.shape, _at_least_fp32(weight), functools.partial(rows, name)) if weight.dim() else weight
        for name, weight in weights.items()
    }


def _merged_parameter(wrapper: Any, weight: Any, gatherer: Gatherer) -> Tensor:
    """Merge a few experts at a time, since all of a layer's may not fit on one device."""
    names = [name for name in wrapper.active_adapters if name in wrapper.lora_A and name not in wrapper.merged_adapters]
    copy_of_wrapper = _layer_copier(wrapper, gatherer, without="base_layer")

    def rows(start: int, stop: int) -> Tensor:
        values = weight.read(start, stop).to(_at_least_fp32(weight))
        whole = gatherer.cached_for_batch(wrapper, copy_of_wrapper)
        if whole is None:
            return values
        whole.get_param = lambda: values  # PEFT takes only its dtype and its device.
        with torch.no_grad(), torch.autocast(values.device.type, enabled=False):
            updated = values
            for name in names:
                if weight.dim() == 3 and hasattr(whole, "get_delta_factors"):
                    left, right, scale = whole.get_delta_factors(name)
                    updated = updated.baddbmm(left[start:stop], right[start:stop], alpha=scale)
                else:
                    updated = updated + whole.get_delta_weight(name)[start:stop]
        del whole.get_param
        return updated

    return Lazy.of(weight.shape, _at_least_fp32(weight), rows)


def _at_least_fp32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype


def _layer_copier(layer: nn.Module, gatherer: Gatherer, without: str | None = None) -> Callable[[], Any]:
    """A function that gives the layer with whole weights in fp32, or None while the gatherer only traces."""
    skeleton = _stock_copy(layer, {}, without)  # A forward pass in between would put other objects in the layer itself.
    sources: dict[Tensor, Any] = {
        tensor: gatherer.lazy(tensor) for tensor in (*skeleton.parameters(), *skeleton.buffers())
    }

    def make() -> nn.Module | None:
        values = {tensor: source.read().to(_at_least_fp32(source), copy=True) for tensor, source in sources.items()}
        if any(value.is_meta for value in values.values()):
            return None
        for tensor in skeleton.parameters():
            values[tensor] = nn.Parameter(values[tensor], requires_grad=False)
        return _stock_copy(skeleton, values)

    return make


def _stock_copy(module: nn.Module, values: Mapping[Tensor, Tensor], without: str | None = None) -> nn.Module:
    """The module in eval mode with these tensors for its own, and with nothing that sharding or fusing gave it."""

    def is_stock(cls: type) -> bool:
        has_replicas = any(isinstance(getattr(cls, name, None), property) for name in module._parameters)
        return not has_replicas and not issubclass(cls, FSDPModule)

    new: Any = object.__new__(next(filter(is_stock, type(module).__mro__)))
    nn.Module.__init__(new)
    new.training = False
    for name, value in vars(module).items():
        if name not in vars(new) and name not in ("forward", "_apply", "_compiled_call_impl"):
            vars(new)[name] = copy.copy(value) if isinstance(value, (list, dict, set)) else value
    new._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    for theirs, ours in (module._parameters, new._parameters), (module._buffers, new._buffers):
        for name, tensor in theirs.items():
            ours[name] = None if tensor is None else values.get(tensor, tensor)
    for name, child in module._modules.items():
        if name != without:
            new._modules[name] = None if child is None else _stock_copy(child, values)
    return new


def _merge(layer: Any, expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Merge a copy of a layer, and return its weights."""
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    sample = _sample_input(layer.get_base_layer())
    device = next(layer.parameters()).device
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            before = None if sample is None else layer(sample)
            plain = _merge_and_unwrap(layer)
            after = None if sample is None else plain(sample)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Each method raises a type of its own.
        raise UnsupportedError(f"PEFT cannot merge a {kind}: {error!r}. {_REMEDY}") from error

    weights = plain.state_dict()
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise InputError(f"A {kind} is not finite once it is merged. Resume from a checkpoint before it diverged.")
    if weights.keys() != expected.keys() or any(weights[name].shape != expected[name].shape for name in weights):
        raise UnsupportedError(f"A merged {kind} has weights that the model's config has no place for. {_REMEDY}")
    if before is not None and after is not None and not (after - before).norm() <= TOLERANCE * before.norm():
        raise UnsupportedError(f"PEFT's merge of a {kind} changes what the layer computes. {_REMEDY}")
    return weights


def _merge_and_unwrap(layer: Any) -> nn.Module:
    if hasattr(layer, "unload_and_optionally_merge_module"):
        merge = not layer.disable_adapters
        return layer.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    inner = layer
    while "base_layer" in inner._modules:  # Adapters of different methods wrap each other.
        if inner.disable_adapters:
            inner.unmerge()
        else:
            inner.merge()
        inner = inner.base_layer
    return inner


def _sample_input(base: Any) -> Tensor | None:
    """For a linear layer or an embedding. It is the same on every rank, and leaves torch's random state alone."""
    generator = torch.Generator().manual_seed(0)
    if isinstance(base, nn.Embedding):
        return torch.randint(len(base.weight), (1, 8), generator=generator).to(base.weight.device)
    width = base.in_features if isinstance(base, nn.Linear) else getattr(base, "nx", None)  # GPT-2's Conv1D has nx.
    return None if width is None else torch.randn(1, 8, width, generator=generator).to(base.weight)
