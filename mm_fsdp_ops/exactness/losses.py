"""Finds out what kind of loss a model has.

A sum over targets, divided by `num_items_in_batch`, vanishes if that divisor is huge, and also if there are no targets.
A mean does not vanish, however small its weight.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.exactness.outputs import class_name
from mm_fsdp_ops.exactness.runner import LOSS, Runner
from mm_fsdp_ops.exactness.verdict import Verdict
from mm_fsdp_ops.ops.loss.deferred import DeferredLogits
from mm_fsdp_ops.patches.transformers.loss import MAKE_IT_A_SUM, OwnLoss, current_targets, loss_and_logits, with_loss
from mm_fsdp_ops.patches.transformers.structure import uses_loss_function
from mm_fsdp_ops.patches.transformers.targets import UNSHIFTED, Targets, is_close
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.scope import Scope

HUGE_DIVISOR, VANISHED = 2.0**40, 1e-9
"""A divisor, and the most that it leaves of a loss."""


def examine_loss(runner: Runner, batch: dict[str, Tensor], has_outer_code: bool) -> float:
    """Fill in the verdict on the loss, in one or two passes. Return what is left of it under the huge divisor.

    `has_outer_code` says that a wrapper, a hook or an instance's forward may change the loss.
    """
    verdict = runner.verdict
    results, _ = runner.run(batch, HUGE_DIVISOR, lambda model, scope: _classifying(verdict, model, scope))
    left_over = abs(float(results.get(LOSS, 0)))
    is_a_sum = _is_divided_once(left_over)

    # Outer code may shift `labels` for itself if rows are not cut, since `labels` cross no boundary.
    outer_must_read_targets = has_outer_code and runner.state is not None
    must_read_targets = outer_must_read_targets or OwnLoss.SUM in verdict.own_losses.values()
    if runner.on_any_rank(LOSS in results and must_read_targets and runner.document_label is None):
        no_targets = torch.full_like(batch["labels"], IGNORED)
        batch = batch | {"shift_labels": no_targets}
        if runner.host.loss_type in UNSHIFTED:
            batch["labels"] = no_targets
        results, _ = runner.run(batch, 1.0, lambda model, scope: _requiring_zero(verdict, model, scope))
        if outer_must_read_targets and results[LOSS].nan_to_num():
            is_a_sum = False

    # Only some ranks may have had an input that changes the loss.
    for of_another_rank in runner.of_every_rank(dict(verdict.own_losses)):
        for name, kind in of_another_rank.items():
            if verdict.own_losses.setdefault(name, kind) is not kind:
                verdict.own_losses[name] = None
    if None in verdict.own_losses.values():  # The loss hook judges such a head with each batch.
        runner.with_labels = False
    elif runner.on_any_rank(not is_a_sum):
        verdict.outer_loss_fault = (
            f"{runner.name} is not exact on this batch: its loss differs from a sum over targets. A wrapper, a hook or "
            "an instance's forward makes it, or a term in it, a mean over each rank's own targets or tokens, which "
            f"would count once for each micro-batch. {MAKE_IT_A_SUM}"
        )
    if runner.document_label is not None:
        runner.with_labels = False
    return left_over


@contextmanager
def _classifying(verdict: Verdict, model: Any, scope: Scope) -> Iterator[None]:
    def classify(output: Any) -> Any:
        targets, (loss, logits) = current_targets(), loss_and_logits(output)
        if targets is None or loss is None or (targets.came_from_function(loss) and not targets.were_changed()):
            return output
        kind = verdict.own_losses[class_name(model)] = _kind_of(loss, logits, targets, leaves)
        if logits is not None and kind in (OwnLoss.CROSS_ENTROPY, OwnLoss.CROSS_ENTROPY_CALL):
            return with_loss(output, targets.exact_loss(logits))  # As outer code will get it in training.
        return output

    scope.own_loss = OwnLoss.UNKNOWN
    scope.after_forward.append(classify)
    with _logits_cut_off(model) as leaves:
        yield


@contextmanager
def _requiring_zero(verdict: Verdict, model: Any, scope: Scope) -> Iterator[None]:
    def require_zero(output: Any) -> Any:
        loss, _ = loss_and_logits(output)
        if loss is not None and loss.nan_to_num() != 0:
            verdict.own_losses[class_name(model)] = None
        return output

    if scope.own_loss is OwnLoss.SUM:
        scope.after_forward.append(require_zero)
    elif scope.own_loss is None:
        scope.own_loss = OwnLoss.UNKNOWN  # So that the loss hook does not refuse it here.
    yield


@contextmanager
def _logits_cut_off(model: Any) -> Iterator[list[Tensor]]:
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


def _kind_of(loss: Tensor, logits: Tensor | None, targets: Targets, leaves: list[Tensor]) -> OwnLoss | None:
    """None if the loss is of no kind that is exact. A `SUM` must still be shown to read `shift_labels`."""
    if targets.were_changed():
        return None
    plain = targets.equal_cross_entropy(loss, logits)
    if plain is None:
        has_no_gradient = _gradient(loss, leaves).abs().max() < VANISHED
        return OwnLoss.SUM if _is_divided_once(abs(float(loss.detach()))) and has_no_gradient else None
    if _trained_by(loss) - _trained_by(plain):  # Such as a temperature that starts at 1.
        return None
    wanted = _gradient(plain, leaves)  # First, since a fused kernel may overwrite the logits.
    if not is_close(_gradient(loss, leaves), wanted, loss.dtype, plain.dtype):
        return None
    return OwnLoss.CROSS_ENTROPY_CALL if targets.spy and targets.spy.gave(loss) else OwnLoss.CROSS_ENTROPY


def _is_divided_once(left_over: float) -> bool:
    """A mean would leave more, and the square of a sum far less. In fp16 nothing is left."""
    return left_over == 0 or 1e-6 / HUGE_DIVISOR < left_over < VANISHED


def _trained_by(loss: Tensor) -> set[Any]:
    """The ends of its graph, which stand for the weights that it trains."""
    seen: set[Any] = set()
    pending: list[Any] = [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return {node for node in seen if not node.next_functions}


def _gradient(loss: Tensor, leaves: list[Tensor]) -> Tensor:
    """At the logits. It is zero if they cannot be seen, and then the value alone decides."""
    if not leaves or not loss.requires_grad:
        return torch.zeros(1)
    gradients = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])
