"""Activation checkpointing through transformers' own switch, which also keeps the KV cache out of a recomputation."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from mm_fsdp_ops.ops.attention.selective_checkpoint import keep_attention
from mm_fsdp_ops.patches.transformers.structure import submodels

KEY = "skip_flash_attn_recompute"
_FUNCTION = "_gradient_checkpointing_func"


def enable(model: nn.Module) -> bool:
    """Return False if this is no transformers model."""
    outermost = next(submodels(model), None)
    if outermost is not None:
        switch = getattr(outermost, "activation_checkpointing_enable", None) or outermost.gradient_checkpointing_enable
        switch({"use_reentrant": False})
    return outermost is not None


def keep_attention_in(model: nn.Module) -> None:
    for submodel in submodels(model):
        setattr(submodel, KEY, True)


@contextmanager
def keeping_attention(model: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """If asked, give this forward's checkpoints the policy, whoever turned checkpointing on and whenever."""
    asked = model.training and (arguments.get(KEY) or vars(model).get(KEY))
    originals = {x: vars(x)[_FUNCTION] for x in (model.modules() if asked else ()) if _FUNCTION in vars(x)}
    for module, function in originals.items():
        vars(module)[_FUNCTION] = functools.partial(function, use_reentrant=False, context_fn=keep_attention)
    try:
        yield
    finally:
        for module, function in originals.items():
            vars(module)[_FUNCTION] = function
