"""Llama 4. transformers allows it no flash attention because of its chunks, which our attention has.

Its layers without RoPE also scale each query by its index in the row, which must become its position in its document.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.patching import Editor, Patch, locate
from mm_fsdp_ops.ops.attention.layer_mask import LayerMask
from mm_fsdp_ops.patches.transformers.hooks import CACHE_KEYS, Family

FAMILIES = (Family("llama4", "Llama4"),)


def patches() -> list[Patch]:
    return FAMILIES[0].patch("attention", _install)


def _install(editor: Editor, family: Family) -> None:
    for name in "TextModel", "ForCausalLM", "ForConditionalGeneration":
        editor.set(locate(family.path(name)), "_supports_flash_attn", True)
    editor.wrap(family.path("TextAttention.forward"), _scaling_by_position)


def _scaling_by_position(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def attention_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        mask = kwargs.get("attention_mask")
        positions = mask.boundaries.positions if isinstance(mask, LayerMask) and mask.boundaries else None
        has_cache = any(
            kwargs.get(name) is not None and kwargs[name].get_seq_length(layer.layer_idx) for name in CACHE_KEYS
        )
        if positions is None or has_cache or layer.use_rope or not layer.attn_temperature_tuning:
            return forward(layer, *args, **kwargs)

        def scale_at(places: Tensor) -> Tensor:
            return torch.log1p(((places + 1) / layer.floor_scale).floor()) * layer.attn_scale + 1

        def corrected(projection: Any, inputs: Any, queries: Tensor) -> Tensor:
            """Such a layer does nothing else to its queries before it scales them."""
            indices = torch.arange(queries.shape[1], device=queries.device)
            return (queries * (scale_at(positions) / scale_at(indices))[..., None]).to(queries.dtype)

        with layer.q_proj.register_forward_hook(corrected):
            return forward(layer, *args, **kwargs)

    return attention_forward
