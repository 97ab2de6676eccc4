"""Finds out what a head's own loss is, from a pass whose divisor is so large that it leaves nothing of a right sum."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mm_fsdp_ops.core.patching import names_used_by
from mm_fsdp_ops.ops.loss.deferred import DeferredLogits
from mm_fsdp_ops.patches.transformers.loss import UNSHIFTED, OwnLoss, Targets
from mm_fsdp_ops.patches.transformers.structure import is_stock, is_stock_head
from mm_fsdp_ops.sequence.documents import IGNORED

HUGE_DIVISOR, VANISHED = 2.0**40, 1e-9
"""A divisor, and the most that it leaves of a loss."""
FP32_TOLERANCE = 3e-5


def has_vanished(value: Tensor) -> bool:
    return bool(value.detach().float().abs().max() < VANISHED)


def uses_loss_function(model: Any) -> bool:
    """Whether this is a stock head that calls transformers' loss function, and so needs no look at its loss."""
    return is_stock_head(model) and "loss_function" in names_used_by(type(model).forward)


@contextmanager
def logits_cut_off(model: Any) -> Iterator[list[Tensor]]:
    """Give the head its logits as new fp32 leaves, and yield those.

    In bf16 a small term would hide in the rounding. And a gradient that stops at them wakes none of FSDP2's hooks.
    """
    leaves: list[Tensor] = []

    def cut(module: Any, inputs: Any, logits: Any) -> Any:
        if not isinstance(logits, Tensor) or isinstance(logits, DeferredLogits):
            return logits
        leaves.append(logits.detach().float().requires_grad_())
        return leaves[-1].clone()

    layer = model.get_output_embeddings()
    if layer is None or uses_loss_function(model):
        yield leaves
    else:
        with layer.register_forward_hook(cut):
            yield leaves


def kind_of(loss: Tensor, logits: Tensor | None, targets: Targets, leaves: list[Tensor]) -> OwnLoss | None:
    """None if the loss is of no kind that is exact. A `SUM` must still be shown to read `shift_labels`."""
    for candidate in _plain_losses(logits, targets):
        steps = 4 * max(torch.finfo(tensor.dtype).eps for tensor in (loss, candidate))
        tolerance = max(steps, FP32_TOLERANCE)
        if not _is_close(loss, candidate, tolerance):
            continue
        wanted = _gradient(candidate, leaves)  # First, since a fused kernel may overwrite the logits.
        if _is_close(_gradient(loss, leaves), wanted, tolerance):
            return OwnLoss.CROSS_ENTROPY_CALL if targets.watch and targets.watch.gave(loss) else OwnLoss.CROSS_ENTROPY
        return None
    return OwnLoss.SUM if has_vanished(loss) and has_vanished(_gradient(loss, leaves)) else None


def _plain_losses(logits: Tensor | None, targets: Targets) -> Iterator[Tensor]:
    """The cross entropy of the logits, in each way but the right one in which a head may take it."""
    model, labels = targets.model, targets.labels
    if logits is None or logits.shape[:-1] != labels.shape:
        return
    shift_labels = targets.keywords["shift_labels"]
    readings = [labels]
    if model.loss_type not in UNSHIFTED:
        readings = [functional.pad(labels[:, 1:], (0, 1), value=IGNORED), shift_labels]
        if model.loss_type == "ForCausalLM" and is_stock(type(model).forward):
            readings.append(labels)  # BART's decoder, for one, does not shift.
    for reading in readings:
        if reading.max() >= logits.shape[-1]:
            continue
        total = functional.cross_entropy(logits.float().flatten(0, 1), reading.flatten(), reduction="sum")
        yield (total / (reading != IGNORED).sum()).to(logits.dtype)
        if reading is not shift_labels:
            yield (total / HUGE_DIVISOR).to(logits.dtype)


def _gradient(loss: Tensor, leaves: list[Tensor]) -> Tensor:
    """At the logits. It is zero if they cannot be seen, and then the value alone decides."""
    if not leaves or not loss.requires_grad:
        return torch.zeros(1)
    gradients = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def _is_close(actual: Tensor, wanted: Tensor, tolerance: float) -> bool:
    actual, wanted = actual.detach().cpu().double(), wanted.detach().cpu().double()
    return bool((actual - wanted).norm() <= tolerance * wanted.norm())
