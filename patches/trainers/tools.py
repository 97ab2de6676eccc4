"""The tools that have an adapter, and what `mm-fsdp-ops run` asks of any `Trainer`."""

from __future__ import annotations

from typing import Any

from torch import nn

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.patches.trainers import llama_factory, ms_swift
from mm_fsdp_ops.patches.trainers.tool import Tool
from mm_fsdp_ops.patches.transformers.names import is_ours
from mm_fsdp_ops.patches.transformers.structure import submodels

TOOLS = llama_factory.TOOL, ms_swift.TOOL
_ATTENTION_REMEDY = "Load the model with attn_implementation='flash_attention_2'."


def tool_of(trainer: Any) -> Tool | None:
    return next((tool for tool in TOOLS if tool.has_made(trainer)), None)


def require_exact_under_patch(trainer: Any) -> None:
    """Raise if the trainer would run on another attention, or would not compute on ours what it does on SDPA."""
    tool, model = tool_of(trainer), getattr(trainer, "model", None)
    # These come first, because one may be the reason why the attention is not ours.
    for obstacle in tool.obstacles_to_the_patch(trainer) if tool else ():
        raise UnsupportedError(f"mm-fsdp-ops run cannot serve {obstacle}")
    models = submodels(model) if isinstance(model, nn.Module) else ()
    names = [part.config._attn_implementation for part in models]
    if names and not any(map(is_ours, names)):
        remedy = tool.attention_remedy if tool else _ATTENTION_REMEDY
        raise UnsupportedError(f"{type(trainer).__name__} would run on {names[0]} attention, not on ours. {remedy}")
