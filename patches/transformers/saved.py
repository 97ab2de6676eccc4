"""What `save_pretrained` would write for a model, in transformers and in PEFT."""

import copy
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.patches.transformers.precision import is_listed_as_fp32, without_peft_wrappers
from mm_fsdp_ops.patches.transformers.structure import submodels


class Part(NamedTuple):
    """What goes into one folder: a model, or one adapter."""

    folder: str
    weights: dict[str, Tensor]
    describe: Callable[[Path], None]
    """Writes its config."""
    is_model: bool
    is_active: bool = True
    optional: frozenset[str] = frozenset()
    """Names of the model's own weights that a checkpoint may have or lack, such as a tied head's."""


def owner_of(model: nn.Module) -> Any:
    """The PEFT or transformers model in `model`, which may be wrapped, as by DDP or `torch.compile`."""
    owner: Any = next((module for module in model.modules() if is_peft(module)), None) or next(submodels(model), None)
    if owner is None:
        raise UnsupportedError(f"{type(model).__name__} holds no transformers model. Use save_checkpoint for it.")
    inside = set(owner.parameters())
    if stray := next((name for name, weight in model.named_parameters() if weight not in inside), None):
        raise UnsupportedError(f"from_pretrained would not load {stray}. Export the {type(owner).__name__} inside.")
    return owner


def host_of(owner: nn.Module) -> Any:
    """The transformers model: the owner itself, or the one that PEFT has wrapped."""
    return next(submodels(owner))


def is_peft(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model")


def has_adapters(owner: nn.Module) -> bool:
    return is_peft(owner) or any(hasattr(module, "adapter_layer_names") for module in owner.modules())


def class_name(model: nn.Module) -> str:
    return type(model).__name__.removeprefix("FSDP")


def without_wrappers(name: str) -> str:
    """A weight's name without the parts that `torch.compile` and torch's checkpoint wrapper add."""
    return re.sub(r"(_orig_mod|_checkpoint_wrapped_module)\.", "", name)


def parts_of(owner: Any, weights: dict[str, Tensor], dtype: torch.dtype | None, merged: bool = False) -> list[Part]:
    """`weights` is the owner's state dict, or if `merged` its host's, with one object for weights that are tied.

    They are only renamed, cast, split and joined.
    """
    host = host_of(owner)
    if merged or not has_adapters(owner):
        return [_model_part(host, weights, dtype)]
    if not is_peft(owner):
        raise UnsupportedError(
            "The model has adapters but is no PeftModel. Export what get_peft_model returns, or pass "
            "merge_adapters=True."
        )
    weights = _cast(host, weights, dtype)
    parts = [_adapter_part(owner, name, weights) for name in owner.peft_config]
    _require_trained_weights_saved(parts, owner, weights)
    return parts


def _model_part(model: Any, weights: dict[str, Tensor], dtype: torch.dtype | None) -> Part:
    ties = [name for name in _declared_ties(model) if name in weights]
    originals = {id(weight) for name, weight in weights.items() if name not in ties}
    is_untied = any(id(weights[name]) not in originals for name in ties)
    if is_untied and model.config.is_encoder_decoder:  # For T5, tie_word_embeddings also scales the output.
        raise UnsupportedError(
            f"The tied weights of {class_name(model)} have come apart, and from_pretrained would tie them again. "
            "Leave its embeddings and head out of the adapter, or pass merge_adapters=False."
        )
    ignored = [name for name in model._keys_to_ignore_on_save or () if name in weights]
    dropped = ignored if is_untied else [*ignored, *ties]
    optional = _under_stored_names(model, {name: weights[name] for name in (*ignored, *ties)})
    kept = _cast(model, {name: weight for name, weight in weights.items() if name not in dropped}, dtype)
    describe = functools.partial(_describe_model, model, dtype or _lossless_dtype(model, kept), is_untied)
    return Part("", _under_stored_names(model, kept), describe, is_model=True, optional=frozenset({*optional, *ties}))


def _under_stored_names(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if revert := getattr(transformers.modeling_utils, "revert_weight_conversion", None):  # It came with transformers 5.
        return revert(model, weights)
    # transformers 4 renames the weights of the vision-language families that it lists, each by one prefix.
    lineage = " ".join(cls.__name__.lower() for cls in type(model).__mro__)
    if not any(family in lineage for family in transformers.modeling_utils.VLMS):
        return weights
    stored_prefixes = {
        in_memory: re.sub(r"^\^|\(.*\)", "", pattern)
        for pattern, in_memory in model._checkpoint_conversion_mapping.items()
    }

    def stored_name(name: str) -> str:
        for in_memory, stored in stored_prefixes.items():
            if name.startswith(in_memory):
                return stored + name.removeprefix(in_memory)
        return name

    return {stored_name(name): weight for name, weight in weights.items()}


def _require_trained_weights_saved(parts: list[Part], owner: Any, weights: dict[str, Tensor]) -> None:
    """PEFT saves only what it has made trainable itself."""
    written = {id(weight) for part in parts for weight in part.weights.values()}
    named = list(owner.named_parameters(remove_duplicate=False))
    kept = set()
    for name, weight in named:
        is_in_an_adapter = not owner.peft_config.keys().isdisjoint(name.split("."))
        if is_in_an_adapter or id(weights.get(name)) in written:
            kept.add(weight)
    if lost := next((name for name, weight in named if weight.requires_grad and weight not in kept), None):
        raise UnsupportedError(
            f"{lost} trains, but an adapter would not hold it. Keep this run with save_checkpoint, and name that "
            "module in PEFT's modules_to_save."
        )


def require_new_weights_saved(model: nn.Module, names: list[str]) -> None:
    """An adapter that was trained with a random head is worthless without it."""
    if not is_peft(model):
        return
    saved = [without_peft_wrappers(name) for name, _ in model.named_parameters() if "modules_to_save" in name]
    if lost := next((name for name in names if not any(f".{other}".endswith(f".{name}") for other in saved)), None):
        raise UnsupportedError(
            f"{lost} is new, and an adapter would not hold it. Pass PEFT a task_type or modules_to_save."
        )


def _cast(model: Any, weights: dict[str, Tensor], dtype: torch.dtype | None) -> dict[str, Tensor]:
    if dtype is None:
        return weights
    cast = dict(weights)
    for name in _names_to_cast(model, weights, dtype):
        weight = weights[name]
        # A lazy scalar would be read by its cast, so it gets a dimension meanwhile.
        cast[name] = weight.reshape(weight.shape or (1,)).to(dtype).reshape(weight.shape)
    return cast


def _lossless_dtype(model: Any, weights: dict[str, Tensor]) -> torch.dtype:
    """The dtype for the config: one in which `from_pretrained` rounds no weight."""
    usual = max((weight for weight in weights.values() if weight.is_floating_point()), key=Tensor.numel).dtype
    others = {name: weight for name, weight in weights.items() if weight.dtype != usual}
    rounded = (others[name].dtype for name in _names_to_cast(model, others, usual))
    return functools.reduce(torch.promote_types, rounded, usual)


def _names_to_cast(model: Any, weights: dict[str, Tensor], dtype: torch.dtype) -> list[str]:
    """The weights that `from_pretrained` would cast to this dtype. A model may list or declare others as fp32."""
    names = [name for name, weight in weights.items() if weight.is_floating_point() and weight.dtype != dtype]
    if not names or dtype.itemsize >= 4:
        return names
    declared = _declared_in_fp32(model, dtype)
    return [
        name
        for name in names
        if without_peft_wrappers(name) not in declared and not is_listed_as_fp32(model, name, dtype)
    ]


def _declared_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """The weights that the model's own code makes in fp32, whatever dtype it is built in."""
    lineage: Any = type(model).__mro__
    for cls in lineage:
        # The classes that sharding adds, and a user's own, may not be built from a config alone.
        if cls.__module__.startswith(("transformers.models.", "transformers_modules.")):
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                empty = cls._from_config(copy.deepcopy(model.config), attn_implementation="eager", dtype=dtype)
            return {name for name, weight in empty.state_dict().items() if weight.dtype == torch.float32}
    return set()


def _declared_ties(model: Any) -> list[str]:
    """The names that `from_pretrained` will tie to another weight."""
    ties = getattr(model, "all_tied_weights_keys", None)
    if ties is not None:
        return list(ties)
    is_tied = getattr(model.config.get_text_config(), "tie_word_embeddings", False)  # transformers 4.
    return transformers.modeling_utils._get_tied_weight_keys(model) if is_tied else []


def _with_sub_configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if sub_config := getattr(config, name, None):
            yield from _with_sub_configs(sub_config)


def _describe_model(model: Any, dtype: torch.dtype, is_untied: bool, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [class_name(model)]
    for sub_config in _with_sub_configs(config):
        sub_config.dtype = dtype
        if is_untied and getattr(sub_config, "tie_word_embeddings", False):
            sub_config.tie_word_embeddings = False
    if model._auto_class is not None:
        stock = next(cls for cls in type(model).__mro__ if cls.__name__ == class_name(model) and "forward" in vars(cls))
        transformers.dynamic_module_utils.custom_object_save(object.__new__(stock), folder, config=config)
    config.save_pretrained(folder)


def save_generation_config(owner: Any, folder: Path) -> None:
    """A PEFT model gives its host's, unless it has been given one of its own."""
    if host_of(owner).can_generate() and owner.generation_config is not None:
        # `save_pretrained` refuses settings that loading allows, such as a temperature with no sampling.
        owner.generation_config.to_json_file(folder / transformers.utils.GENERATION_CONFIG_NAME)


def _adapter_part(model: Any, name: str, weights: dict[str, Tensor]) -> Part:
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
    folder = "" if name == "default" else name
    return Part(folder, own, describe, is_model=False, is_active=name in model.active_adapters)
