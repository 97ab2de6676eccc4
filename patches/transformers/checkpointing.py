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
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.ops.attention.selective_checkpoint import keep_attention
from mm_fsdp_ops.patches.transformers.hooks import add_hook
from mm_fsdp_ops.patches.transformers.structure import submodels
from mm_fsdp_ops.sequence.scope import Scope

KEY = "skip_flash_attn_recompute"
_FUNCTION = "_gradient_checkpointing_func"


def install(editor: Editor) -> None:
    add_hook(editor, "checkpointing", _keeping_attention)


def wrap_layer(editor: Editor, layer_class: Any, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    """Wrap a decoder layer's forward inside its checkpoint, so that a recomputation runs the wrapper too.

    Newer transformers put the checkpoint round each subclass's forward, where it acts only if it is the outermost.
    """
    rewrapped: Any = type(layer_class.__name__, (GradientCheckpointingLayer,), {"forward": wrap(layer_class.forward)})
    editor.set(layer_class, "forward", rewrapped.forward, watched=False)


def enable(model: nn.Module, through: Callable[..., Any] | None = None) -> bool:
    """Return False if this is no transformers model. `through` gets each call of `checkpoint`, with that in front."""
    outermost = next(submodels(model), None)
    if outermost is None:
        return False
    switch = getattr(outermost, "activation_checkpointing_enable", None) or outermost.gradient_checkpointing_enable
    switch({"use_reentrant": False})
    for module in model.modules():
        attributes = vars(module)
        if through and _FUNCTION in attributes:
            attributes[_FUNCTION] = functools.partial(through, attributes[_FUNCTION], use_reentrant=False)
        if isinstance(module, GradientCheckpointingLayer):
            module.forward = functools.partial(_in_eval_mode_too, module, attributes.get("forward"))
    model.register_forward_pre_hook(_without_unasked_cache, with_kwargs=True)
    return True


def _in_eval_mode_too(layer: Any, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """transformers recomputes only in training mode, and `from_pretrained` leaves a model in eval mode."""
    forward = own or functools.partial(type(layer).forward, layer)  # FSDP2 changes the class, and its forward with it.
    if layer.training or not (layer.gradient_checkpointing and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
        warn_once("A layer that fills a KV cache cannot be recomputed. Call model.train(), or pass use_cache=False.")
        return forward(*args, **kwargs)
    return vars(layer)[_FUNCTION](functools.partial(forward, **kwargs), *args)


def _without_unasked_cache(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """In eval mode a model fills a KV cache unasked, which would keep its layers from being recomputed."""
    trains_in_eval_mode = torch.is_grad_enabled() and kwargs.get("labels") is not None and not model.training
    if not trains_in_eval_mode or any(isinstance(value, Cache) for value in kwargs.values()):
        return None
    if inspect.signature(model.forward).parameters.keys().isdisjoint(["use_cache", "kwargs"]):
        return None
    return args, {"use_cache": False} | kwargs


def is_reentrant(model: nn.Module) -> bool:
    """Whether some layer is recomputed by the older form of checkpointing, which is torch's default."""
    for module in model.modules():
        function = vars(module).get(_FUNCTION)
        is_recomputed = function is not None and getattr(module, "gradient_checkpointing", False)
        if is_recomputed and getattr(function, "keywords", {}).get("use_reentrant", True):
            return True
    return False


def keep_attention_in(model: nn.Module) -> None:
    for submodel in submodels(model):
        setattr(submodel, KEY, True)


@contextmanager
def _keeping_attention(model: Any, scope: Scope, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """If asked, give this forward's checkpoints the policy, whoever turned checkpointing on and whenever."""
    originals = {}
    if torch.is_grad_enabled() and (arguments.get(KEY) or vars(model).get(KEY)):
        originals = {module: vars(module)[_FUNCTION] for module in model.modules() if _FUNCTION in vars(module)}
    for module, function in originals.items():
        vars(module)[_FUNCTION] = functools.partial(function, use_reentrant=False, context_fn=keep_attention)
    try:
        yield {}
    finally:
        for module, function in originals.items():
            vars(module)[_FUNCTION] = function
