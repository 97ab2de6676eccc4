"""What `save_pretrained` would write for a model, in transformers and in PEFT."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.patches.transformers.structure import submodels


class Part(NamedTuple):
    """A model, or one adapter."""

    folder: str
    stem: str
    """What its files of weights are called."""
    weights: dict[str, Tensor]
    may_split: bool
    describe: Callable[[Path], None]
    """Writes its configs."""


def owner_of(model: nn.Module) -> Any:
    """The PEFT or transformers model in `model`, which may be wrapped, as by DDP or `torch.compile`."""
    owner: Any = next((x for x in model.modules() if _is_peft(x)), None) or next(submodels(model), None)
    if owner is None:
        raise UnsupportedError(f"{type(model).__name__} holds no transformers model. Use save_checkpoint for it.")
    inside = set(owner.parameters())
    if stray := next((name for name, x in model.named_parameters() if x not in inside), None):
        raise UnsupportedError(f"from_pretrained would not load {stray}. Export the {type(owner).__name__} inside.")
    if not _is_peft(owner) and any(hasattr(x, "adapter_layer_names") for x in owner.modules()):
        raise UnsupportedError("The model has adapters but is no PeftModel. Export what get_peft_model returns.")
    return owner


def _is_peft(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model")


def parts_of(owner: Any, weights: dict[str, Tensor], dtype: torch.dtype | None) -> list[Part]:
    """`weights` is the owner's state dict. It is only renamed, cast, split and joined."""
    if dtype is not None:
        host, weights = next(submodels(owner)), dict(weights)
        in_fp32 = list(host._keep_in_fp32_modules_strict or ())
        in_fp32 += (host._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
        weights |= {name: weights[name].to(dtype) for name in _castable(owner, weights, in_fp32)}
    if _is_peft(owner):
        parts = [_adapter(owner, name, weights) for name in owner.peft_config]
        _require_trained_in(parts, owner, weights)
        return parts
    dropped = {*_tied_copies(owner), *(owner._keys_to_ignore_on_save or ())}
    weights = {name: x for name, x in weights.items() if name not in dropped}
    if revert := getattr(transformers.modeling_utils, "revert_weight_conversion", None):  # It came with transformers 5.
        weights = revert(owner, weights)
    return [Part("", "model", weights, True, functools.partial(_describe_model, owner, dtype or owner.dtype))]


def _require_trained_in(parts: list[Part], owner: Any, weights: dict[str, Tensor]) -> None:
    """PEFT saves only what it has made trainable itself."""
    written = {id(x) for part in parts for x in part.weights.values()}
    named = list(owner.named_parameters(remove_duplicate=False))
    kept = {x for name, x in named if id(weights.get(name)) in written or owner.peft_config.keys() & name.split(".")}
    if lost := next((name for name, x in named if x.requires_grad and x not in kept), None):
        raise UnsupportedError(
            f"{lost} trains, but an adapter would not hold it. Keep this run with save_checkpoint, and name that "
            "module in PEFT's modules_to_save."
        )


def require_new_weights_saved(model: nn.Module, names: list[str]) -> None:
    """An adapter that was trained with a random head is worthless without it."""
    if not _is_peft(model):
        return
    copies = [re.sub(r"modules_to_save\.[^.]+\.", "", x) for x, _ in model.named_parameters() if "modules_to_save" in x]
    if lost := next((name for name in names if not any(x.endswith(f".{name}") for x in copies)), None):
        raise UnsupportedError(
            f"{lost} is new, and an adapter would not hold it. Pass PEFT a task_type or modules_to_save."
        )


def _castable(owner: nn.Module, weights: dict[str, Tensor], in_fp32: list[str]) -> list[str]:
    """A buffer, or a weight that is wider than the rest, is so on purpose."""
    buffers, usual = dict(owner.named_buffers(remove_duplicate=False)), max(weights.values(), key=Tensor.numel).dtype
    kept = (name for name, x in weights.items() if x.dtype == usual and name not in buffers)
    return [name for name in kept if not any(re.search(pattern, name) for pattern in in_fp32)]


def _tied_copies(model: Any) -> list[str]:
    """The names that `from_pretrained` will tie to another weight, and that are tied to it now."""
    if (ties := getattr(model, "all_tied_weights_keys", None)) is None:  # transformers 4.
        is_tied = getattr(model.config.get_text_config(), "tie_word_embeddings", False)
        ties = transformers.modeling_utils._get_tied_weight_keys(model) if is_tied else ()
    weights = dict(model.named_parameters(remove_duplicate=False))
    originals = {x for name, x in weights.items() if name not in ties}
    return [name for name in ties if weights.get(name) in originals]


def _describe_model(model: Any, dtype: torch.dtype, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    for each in config, *filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        each.dtype = dtype
    if model._auto_class is not None:
        stock = next(x for x in type(model).__mro__ if x.__name__ == config.architectures[0] and "forward" in vars(x))
        transformers.dynamic_module_utils.custom_object_save(object.__new__(stock), folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        # `save_pretrained` refuses settings that loading allows, such as a temperature with no sampling.
        model.generation_config.to_json_file(folder / transformers.utils.GENERATION_CONFIG_NAME)


def _adapter(model: Any, name: str, weights: dict[str, Tensor]) -> Part:
    from peft import get_peft_model_state_dict

    config = copy.deepcopy(model.peft_config[name])
    if config.is_prompt_learning:
        raise UnsupportedError("PEFT computes a learnt prompt from whole weights to save it. Use save_checkpoint.")
    config.inference_mode = True
    stock = type(model.get_base_model())
    mapping = None if config.task_type else {"base_model_class": stock.__name__, "parent_library": stock.__module__}

    def describe(folder: Path) -> None:
        config.save_pretrained(str(folder), auto_mapping_dict=mapping)

    own = get_peft_model_state_dict(model, state_dict=dict(weights), adapter_name=name)
    return Part("" if name == "default" else name, "adapter_model", own, False, describe)
