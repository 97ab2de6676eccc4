"""Which of transformers' models can run on our attention."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from torch import nn

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.patching import names_used_by
from mm_fsdp_ops.patches.transformers import mixers, sparse
from mm_fsdp_ops.patches.transformers.structure import submodels
from mm_fsdp_ops.patches.transformers.towers import placeholders_of


class StockAttentionOnlyError(UnsupportedError):
    """A model was asked for our attention, and can run only on transformers' own."""

    REMEDY = " Load it by load_model, or by from_pretrained with attn_implementation='sdpa' or 'eager'."

    @property
    def obstacle(self) -> str:
        return str(self).removesuffix(self.REMEDY)


def _supports_flash(model: type) -> bool:
    return getattr(model, "_supports_flash_attn", False) or getattr(model, "_supports_flash_attn_2", False)


def is_tower_without_flash(model: Any) -> bool:
    """A tower gets whole images or sounds, so any attention is right for it."""
    if _supports_flash(model):
        return False
    if model.forward is nn.Module.forward:  # An image tokeniser may have only an `encode`.
        return bool(model.main_input_name != "input_ids")
    return not any(name.endswith("input_ids") for name in inspect.signature(model.forward).parameters)


def obstacle_to_our_attention(model: type, config: Any) -> str | None:
    """As a sentence."""
    if mixers.has_no_attention(model) or sparse.is_served(model):
        return None
    modules = [sys.modules[parent.__module__] for parent in model.__mro__ if parent.__module__ in sys.modules]
    if any(map(sparse.indexers_in, modules)):  # Its layers may pass no picks to attention, which would then be dense.
        return f"{model.__name__} has sparse attention, with an indexer of a form that this package does not know."
    # A model with towers may lack the flag because of those, or of its image blocks. Its language model is asked next.
    has_towers = config.get_text_config() is not config and placeholders_of(config) and not config.is_encoder_decoder
    if not (_supports_flash(model) or has_towers):
        return f"{model.__name__} does not support flash attention in this transformers."
    if any(_calls_flash_attn_itself(module.__name__) for module in modules):
        return (
            f"{model.__name__} calls flash-attn itself and bypasses transformers' attention registry, so the patch "
            "cannot reach it. A newer transformers may have moved it to the registry."
        )
    return None


def remedy_for_stock_attention(model: nn.Module) -> str:
    """What to do with a model on stock attention that cannot take a packed or sharded batch."""
    for part in submodels(model):
        obstacle = None if is_tower_without_flash(type(part)) else obstacle_to_our_attention(type(part), part.config)
        if obstacle:
            return f"{obstacle} So train it without context parallelism, on one document in each row."
    return "Apply the patch, then load it with attn_implementation='flash_attention_2'."


@functools.cache
def _calls_flash_attn_itself(module_name: str) -> bool:
    """Such models import their kernel only where flash-attn is installed, so look at the names that they use."""
    members = vars(sys.modules[module_name]).values() if module_name in sys.modules else ()
    own = (x for x in members if (isinstance(x, type) or inspect.isfunction(x)) and x.__module__ == module_name)
    forwards = (vars(x).get("forward", x) for x in own)
    kernels = {"_flash_attention_forward", *(f"flash_attn{x}_func" for x in ("", "_varlen", "_varlen_qkvpacked"))}
    return any(kernels.intersection(names_used_by(x)) for x in forwards)
