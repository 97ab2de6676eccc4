"""Registers the attention and mask functions, and lets models load under those names without flash-attn."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mm_fsdp_ops.core.errors import PatchError
from mm_fsdp_ops.core.patching import Editor, locate
from mm_fsdp_ops.ops.attention.entry import flash_attention_forward
from mm_fsdp_ops.patches.transformers import availability, pretrained, support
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
            if support.is_tower_without_flash(type(self)):
                return check(self, None, *args, **kwargs)
            if obstacle := support.obstacle_to_our_attention(type(self), self.config):
                raise support.StockAttentionOnlyError(obstacle + support.StockAttentionOnlyError.REMEDY)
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
