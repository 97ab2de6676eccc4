"""Activation checkpointing through transformers' own switch, which also keeps the KV cache out of a recomputation."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.ops.attention.selective_checkpoint import keep_attention
from mm_fsdp_ops.patches.transformers.structure import submodels

KEY = "skip_flash_attn_recompute"
_FUNCTION = "_gradient_checkpointing_func"


def enable(model: nn.Module, through: Callable[..., Any] | None = None) -> bool:
    """Return False if this is no transformers model. `through` gets each call of `checkpoint`, with that in front."""
    outermost = next(submodels(model), None)
    if outermost is not None:
        switch = getattr(outermost, "activation_checkpointing_enable", None) or outermost.gradient_checkpointing_enable
        switch({"use_reentrant": False})
        for own in map(vars, model.modules()):
            if through and _FUNCTION in own:
                own[_FUNCTION] = functools.partial(through, own[_FUNCTION], use_reentrant=False)
        for layer in (x for x in model.modules() if isinstance(x, GradientCheckpointingLayer)):
            layer.forward = functools.partial(_in_eval_mode_too, layer, vars(layer).get("forward"))
        model.register_forward_pre_hook(_without_unasked_cache, with_kwargs=True)
    return outermost is not None


def _in_eval_mode_too(layer: Any, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """transformers recomputes only in training mode, and `from_pretrained` leaves a model in eval mode."""
    forward = own or functools.partial(type(layer).forward, layer)  # FSDP2 changes the class, and its forward with it.
    if layer.training or not (layer.gradient_checkpointing and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    if any(isinstance(x, Cache) for x in (*args, *kwargs.values())):
        warn_once("A layer that fills a KV cache cannot be recomputed. Call model.train(), or pass use_cache=False.")
        return forward(*args, **kwargs)
    return vars(layer)[_FUNCTION](functools.partial(forward, **kwargs), *args)


def _without_unasked_cache(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    training = torch.is_grad_enabled() and kwargs.get("labels") is not None and not model.training
    cached = any(isinstance(x, Cache) for x in kwargs.values())
    takes_it = training and any(x in inspect.signature(model.forward).parameters for x in ("use_cache", "kwargs"))
    return args, {"use_cache": False} | kwargs if takes_it and not cached else kwargs


def is_reentrant(model: nn.Module) -> bool:
    """Whether some layer is recomputed by the older form of checkpointing, which is torch's default."""
    functions = (vars(x).get(_FUNCTION) for x in model.modules() if getattr(x, "gradient_checkpointing", False))
    return any(getattr(x, "keywords", {}).get("use_reentrant", True) for x in functions if x)


def keep_attention_in(model: nn.Module) -> None:
    for submodel in submodels(model):
        setattr(submodel, KEY, True)


@contextmanager
def keeping_attention(model: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """If asked, give this forward's checkpoints the policy, whoever turned checkpointing on and whenever."""
    asked = torch.is_grad_enabled() and (arguments.get(KEY) or vars(model).get(KEY))
    originals = {x: vars(x)[_FUNCTION] for x in (model.modules() if asked else ()) if _FUNCTION in vars(x)}
    for module, function in originals.items():
        vars(module)[_FUNCTION] = functools.partial(function, use_reentrant=False, context_fn=keep_attention)
    try:
        yield
    finally:
        for module, function in originals.items():
            vars(module)[_FUNCTION] = function
