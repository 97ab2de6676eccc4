"""Makes a model's head defer its logits, for one forward call."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mm_fsdp_ops.ops.loss.deferred import DeferredLogits, LogitsTape
from mm_fsdp_ops.ops.tokenwise.kernel import leave_to_stock
from mm_fsdp_ops.patches.fusion.probe import ORDINARY
from mm_fsdp_ops.patches.fusion.swap import BY_LIGER, UNITS, Finding, has_foreign_forward, swapped
from mm_fsdp_ops.sequence.cpu_copies import cpu_copies, one_forward_pass
from mm_fsdp_ops.sequence.record import record_of


def examine(model: Any) -> Finding | None:
    """For an outermost transformers model. None if it has no head."""
    if model.get_output_embeddings() is None:
        return None
    forward = inspect.unwrap(vars(model).get("forward", type(model).forward))
    if getattr(forward, "__code__", None) and "liger_kernel" in forward.__code__.co_filename:
        return BY_LIGER
    if not _last_layers(model):
        return Finding("its head is no plain linear layer")
    return Finding(
        "cross entropy in tiles, with no logits, unless a trainer has a head of its own", _fused, when_compiling=True
    )


def _last_layers(model: Any) -> list[nn.Linear]:
    """The head's linear layers that span the vocabulary, if all are plain. An adapter has one of its own."""
    layers = [part for part in model.get_output_embeddings().modules() if isinstance(part, nn.Linear)]
    vocabulary = max((layer.out_features for layer in layers), default=0)
    last = [layer for layer in layers if layer.out_features == vocabulary]
    are_plain = all(type(layer).forward is nn.Linear.forward and not has_foreign_forward(layer) for layer in last)
    return last if are_plain else []


def _fused(model: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    if not model.training or not _has_labels(model, args, kwargs):
        return stock(*args, **kwargs)
    with one_forward_pass(), deferring(model):
        _have_targets_on_host(kwargs)
        return _without_logits(stock(*args, **kwargs))


@torch.compiler.disable
def _have_targets_on_host(kwargs: dict[str, Any]) -> None:
    """The loss needs them there. Reading them only then would wait for all layers, and leave the device idle."""
    record, targets = record_of(kwargs), kwargs.get("shift_labels")
    if record is not None:
        record.provide_copies(kwargs)
    if isinstance(targets, Tensor) and not targets.is_cpu:
        cpu_copies(targets)


@torch.compiler.disable
def _has_labels(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    names = list(inspect.signature(type(model).forward).parameters)[1:] if args[1:] else []
    return (dict(zip(names, args, strict=False)) | kwargs).get("labels") is not None


@contextmanager
def deferring(model: Any) -> Iterator[None]:
    """PEFT and sharding may have changed the head since `fuse_model`, so it is looked at in each call."""
    with _swaps(model):
        yield


@torch.compiler.disable
def _swaps(model: Any) -> ExitStack:
    stack, tape, layers = ExitStack(), LogitsTape(), _last_layers(model)
    stack.callback(setattr, tape, "is_over", True)
    if not layers:
        leave_to_stock("loss", "the head is no plain linear layer")
    units: list[Any] = [module for module in model.modules() if isinstance(module, UNITS) and module is not model]
    for layer in layers:
        in_own_unit = any(layer in unit.modules() for unit in units)
        stack.enter_context(swapped(layer, partial(_deferred, tape, in_own_unit)))
    return stack


@torch.compiler.disable
def _deferred(tape: LogitsTape, in_own_unit: bool, layer: nn.Linear, stock: Any, input: Tensor) -> Tensor:
    """A layer in an FSDP unit inside the model may lose its weights before the loss, so those are copied."""
    if not tape.may_defer():
        leave_to_stock("loss", "the model's forward calls the head inside an autograd function")
        return stock(input)
    weight, bias = layer.weight, layer.bias
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if any(type(tensor) not in ORDINARY or hasattr(tensor, "ds_id") for tensor in tensors):  # ZeRO-3 sets ds_id.
        leave_to_stock("loss", "the head's weights are split or quantised by another library")
        return stock(input)
    if in_own_unit:
        return DeferredLogits.of_linear(input, weight.clone(), None if bias is None else bias.clone(), tape)
    return DeferredLogits.of_linear(input, weight, bias, tape)


@torch.compiler.disable
def _without_logits(output: Any) -> Any:
    """No stand-in leaves the model."""
    if isinstance(output, dict) and any(isinstance(value, DeferredLogits) for value in output.values()):
        return type(output)(**{name: None if name == "logits" else _computed(value) for name, value in output.items()})
    if type(output) is tuple:
        if output[1:] and isinstance(output[1], DeferredLogits):  # The logits follow the loss.
            output = output[0], None, *output[2:]
        return tuple(map(_computed, output))
    return _computed(output)


def _computed(value: Any) -> Any:
    return value.whole("return") if isinstance(value, DeferredLogits) else value
