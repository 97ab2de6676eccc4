"""Registers the attention and mask functions, and lets models load under those names without flash-attn."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn

from mm_fsdp_ops.core.errors import PatchError, UnsupportedError
from mm_fsdp_ops.core.patching import Editor, locate, names_used_by
from mm_fsdp_ops.ops.attention.entry import flash_attention_forward
from mm_fsdp_ops.patches.transformers import availability, mixers, pretrained
from mm_fsdp_ops.patches.transformers.hooks import LOAD_CHECK
from mm_fsdp_ops.patches.transformers.masks import layer_mask
from mm_fsdp_ops.patches.transformers.names import (
    ATTENTION_FUNCTIONS,
    FLASH_NAMES,
    VEOMNI_NAMES,
    WITH_SP_NAMES,
    attention_with_sp,
    is_ours,
)
from mm_fsdp_ops.patches.transformers.towers import placeholders_of

MASK_FUNCTIONS = "transformers.masking_utils:ALL_MASK_ATTENTION_FUNCTIONS"
_ASKING_ABOUT_FLASH = (
    "masking_utils",
    *(f"models.{family}.modeling_{family}" for family in ("gemma4", "gemma4_unified", "unlimited_ocr")),
)
_REFUSING_OVERLAYS = (
    "_raise_if_flash_attention_drops_overlays",
    "create_chunked_causal_mask",
    "create_reference_sliding_window_causal_mask",
    LOAD_CHECK.rpartition(".")[2],
)
"""The functions there that ask in order to refuse or to drop a pattern. Others ask to choose a form of mask."""


def _register(editor: Editor, name: str, attention: Callable[..., Any], watched: bool = True) -> None:
    # The registries have register() but no way back, so edit the dictionaries behind them. A name with no mask
    # function would lose its padding, and a local entry would shadow the global one.
    for registry, function in (ATTENTION_FUNCTIONS, attention), (MASK_FUNCTIONS, layer_mask):
        label = f"{registry.partition(':')[2]}[{name!r}]"
        editor.set(locate(f"{registry}._global_mapping"), name, function, label, watched)
        if name in (local := locate(f"{registry}._local_mapping")):
            editor.set(local, name, function, label, watched)


def install_functions(editor: Editor) -> None:
    for name in FLASH_NAMES:
        _register(editor, name, flash_attention_forward)
        _register(editor, WITH_SP_NAMES[name], attention_with_sp)
    for name in VEOMNI_NAMES:  # Importing VeOmni overwrites them. They are taken back when a model asks for one.
        _register(editor, name, attention_with_sp, watched=False)


def install_loading(editor: Editor) -> None:
    """The stock check imports flash-attn, or swaps the name for a hub kernel's, after which we would never run."""

    def wrap(check: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(check)
        def check_implementation(self: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
            if editor.active and attn_implementation in VEOMNI_NAMES and not is_ours(attn_implementation):
                _register(editor, attn_implementation, attention_with_sp, watched=False)
            if not (editor.active and is_ours(attn_implementation)):
                return check(self, attn_implementation, *args, **kwargs)
            if _is_tower_without_flash(type(self)):
                return check(self, None, *args, **kwargs)
            require_registry_use(type(self), self.config)
            return attn_implementation

        return check_implementation

    editor.wrap(LOAD_CHECK, wrap)
    _allow_overlays(editor)
    pretrained.record_folders(editor)
    availability.install(editor)


def _allow_overlays(editor: Editor) -> None:
    """transformers refuses image blocks and chunks under flash attention's names, since its own kernels drop them."""

    def unless_ours(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def is_requested(config: Any = None, requested_attention_implementation: str | None = None) -> Any:
            name = requested_attention_implementation or getattr(config, "_attn_implementation", None)
            if is_ours(name) and sys._getframe(1).f_code.co_name in _REFUSING_OVERLAYS:
                return False
            return function(config, requested_attention_implementation)

        return is_requested

    for module in _ASKING_ABOUT_FLASH:
        with suppress(PatchError):  # Older releases lack the function or the family.
            editor.wrap(f"transformers.{module}:is_flash_attention_requested", unless_ours)


def _supports_flash(model: type) -> bool:
    return getattr(model, "_supports_flash_attn", False) or getattr(model, "_supports_flash_attn_2", False)


def _is_tower_without_flash(model: Any) -> bool:
    """A tower gets whole images or sounds, so any attention is right for it."""
    if _supports_flash(model):
        return False
    if model.forward is nn.Module.forward:  # An image tokeniser may have only an `encode`.
        return bool(model.main_input_name != "input_ids")
    return not any(name.endswith("input_ids") for name in inspect.signature(model.forward).parameters)


def require_registry_use(model: type, config: Any) -> None:
    if mixers.has_no_attention(model):
        return
    remedy = "Load it by from_pretrained, with attn_implementation='sdpa' or 'eager'."
    # A model with towers may lack the flag because of those, or of its image blocks. Its language model is asked next.
    has_towers = config.get_text_config() is not config and placeholders_of(config) and not config.is_encoder_decoder
    if not (_supports_flash(model) or has_towers):
        raise UnsupportedError(f"{model.__name__} does not support flash attention in this transformers. {remedy}")
    for base in model.__mro__:
        if _calls_flash_attn_itself(base.__module__):
            raise UnsupportedError(
                f"{model.__name__} calls flash-attn itself and bypasses transformers' attention registry, so the patch "
                f"cannot reach it. {remedy} A newer transformers may have moved it to the registry."
            )


@functools.cache
def _calls_flash_attn_itself(module_name: str) -> bool:
    """Such models import their kernel only where flash-attn is installed, so look at the names that they use."""
    members = vars(sys.modules[module_name]).values() if module_name in sys.modules else ()
    own = (x for x in members if (isinstance(x, type) or inspect.isfunction(x)) and x.__module__ == module_name)
    forwards = (vars(x).get("forward", x) for x in own)
    kernels = {"_flash_attention_forward", *(f"flash_attn{x}_func" for x in ("", "_varlen", "_varlen_qkvpacked"))}
    return any(kernels.intersection(names_used_by(x)) for x in forwards)
