"""What decides a model's results beside its weights, and so must stay the same when a job resumes."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from mm_fsdp_ops.patches.transformers.structure import submodels

_NO_EFFECT = {
    *("transformers_version", "architectures", "auto_map", "dtype", "torch_dtype", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "bos_token_id", "eos_token_id", "id2label", "label2id"),
    *("base_model_name_or_path", "revision", "peft_version", "inference_mode", "init_lora_weights", "auto_mapping"),
    "runtime_config",
}


def settings_of(model: nn.Module) -> dict[str, Any]:
    """The settings in the model's config and in its adapters' configs."""
    outermost = next(submodels(model), None)
    found = {} if outermost is None else dict(_settings_in(outermost.config, "config"))
    for name, adapter in getattr(outermost, "peft_config", {}).items():
        values = dataclasses.asdict(adapter)
        found |= {f"peft_config[{name!r}].{key}": value for key, value in values.items() if key not in _NO_EFFECT}
    return found


def _settings_in(config: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in config.to_dict().items():
        if name in config.sub_configs and value is not None:
            yield from _settings_in(getattr(config, name), f"{prefix}.{name}")
        elif name == "problem_type" and value is None:  # transformers fills it in at the first loss.
            continue
        elif name not in _NO_EFFECT and not name.startswith("_"):
            yield f"{prefix}.{name}", value


def computed_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that no checkpoint holds, such as a rotary table, by their names in the transformers model."""
    outermost = next(submodels(model), None)
    return {
        f"{path}.{name}": module._buffers[name]
        for path, module in (outermost.named_modules() if outermost is not None else ())
        for name in sorted(module._non_persistent_buffers_set)
        if module._buffers.get(name) is not None
    }


def first_wrong_buffer(model: nn.Module) -> str | None:
    """A computed buffer that is not what the model's config gives, as after `to_empty`."""
    actual = computed_buffers(model)
    if not actual:
        return None
    outermost = next(submodels(model))
    added_by_sharding = "torch.", "mm_fsdp_ops.", "abc"
    stock: Any = next(cls for cls in type(outermost).__mro__ if not cls.__module__.startswith(added_by_sharding))

    def without_values(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    try:
        with torch.random.fork_rng([]), register_module_parameter_registration_hook(without_values):
            fresh = computed_buffers(stock(copy.deepcopy(outermost.config)))
    except TypeError:  # A class of the user's may need more than its config.
        return None
    for name in sorted(actual.keys() & fresh.keys()):
        found, expected = actual[name].cpu(), fresh[name]
        # The tolerance allows for a model that was cast to 16 bits.
        if found.shape == expected.shape and not torch.allclose(
            found.double(), expected.double(), rtol=0.01, atol=1e-7
        ):
            return name
    return None
