"""Makes a model's head defer its logits, for one forward call."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mm_fsdp_ops.ops.loss.deferred import DeferredLogits, Tape
from mm_fsdp_ops.ops.tokenwise.kernel import leave_to_stock
from mm_fsdp_ops.patches.fusion.probe import ORDINARY
from mm_fsdp_ops.patches.fusion.swap import BY_LIGER, UNITS, Finding, has_foreign_forward, swapped
from mm_fsdp_ops.sequence.cpu_copies import cpu_copies, one_forward_pass


def examine(model: Any) -> Finding | None:
    """For an outermost transformers model. None if it has no head."""
    if model.get_output_embeddings() is None:
        return None
    forward = inspect.unwrap(vars(model).get("forward", type(model).forward))
    if getattr(forward, "__code__", None) and "liger_kernel" in forward.__code__.co_filename:
        return BY_LIGER
    if not _last_layers(model):
        return Finding("its head is no plain linear layer")
    return Finding("cross entropy in tiles, with no logits", _fused, when_compiling=True)


def _last_layers(model: Any) -> list[nn.Linear]:
    """The linear layers of the head that give a value for each word. An adapter has one of its own."""
    layers = [x for x in model.get_output_embeddings().modules() if isinstance(x, nn.Linear)]
    widest = [x for x in layers if x.out_features == max(each.out_features for each in layers)]
    return widest if all(type(x).forward is nn.Linear.forward and not has_foreign_forward(x) for x in widest) else []


def _fused(model: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    if not model.training or not _has_labels(model, args, kwargs):
        return stock(*args, **kwargs)
    with deferring(model, kwargs.get("shift_labels")):
        return _without_logits(stock(*args, **kwargs))


@torch.compiler.disable
def _has_labels(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    names = list(inspect.signature(type(model).forward).parameters)[1:] if args[1:] else []
    return (dict(zip(names, args, strict=False)) | kwargs).get("labels") is not None


@contextmanager
def deferring(model: Any, targets: Tensor | None = None) -> Iterator[None]:
    """PEFT and sharding may have changed the head since `fuse_model`, so it is looked at in each call."""
    with _swaps(model, targets):
        yield


@torch.compiler.disable
def _swaps(model: Any, targets: Tensor | None) -> ExitStack:
    stack, tape, layers = ExitStack(), Tape(), _last_layers(model)
    if isinstance(targets, Tensor) and not targets.is_cpu:
        # The loss needs them on the host. Reading them there would wait for all layers, and leave the device idle.
        stack.enter_context(one_forward_pass())
        cpu_copies(targets)
    stack.callback(setattr, tape, "is_over", True)
    if not layers:
        leave_to_stock("loss", "the head is no plain linear layer")
    units: list[Any] = [x for x in model.modules() if x is not model and isinstance(x, UNITS)]
    for layer in layers:
        is_apart = any(layer in unit.modules() for unit in units)
        stack.enter_context(swapped(layer, partial(_deferred, tape, is_apart)))
    return stack


@torch.compiler.disable
def _deferred(tape: Tape, is_apart: bool, layer: nn.Linear, stock: Any, input: Tensor) -> Tensor:
    """A layer that `is_apart` is in one of the `UNITS` inside the model, so its weights may be gone before the loss."""
    if not tape.may_defer():
        leave_to_stock("loss", "the model's forward calls the head inside an autograd function")
        return stock(input)
    weights = layer.weight, layer.bias
    if any(type(x) not in (*ORDINARY, type(None)) or hasattr(x, "ds_id") for x in (input, *weights)):
        leave_to_stock("loss", "the head's weights are split or quantised by another library")
        return stock(input)
    weight, bias = (x.clone() if is_apart and x is not None else x for x in weights)
    return DeferredLogits.of_linear(input, weight, bias, tape)


@torch.compiler.disable
def _without_logits(output: Any) -> Any:
    """No stand-in leaves the model."""
    if isinstance(output, dict):
        items = {name: None if name == "logits" else _real(x) for name, x in output.items()}
        return type(output)(**items) if any(isinstance(x, DeferredLogits) for x in output.values()) else output
    if type(output) is tuple:
        return tuple(
            None if place == 1 and isinstance(x, DeferredLogits) else _real(x) for place, x in enumerate(output)
        )
    return _real(output)


def _real(x: Any) -> Any:
    return x.whole("return") if isinstance(x, DeferredLogits) else x
