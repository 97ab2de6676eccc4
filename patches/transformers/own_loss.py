"""Tests whether a loss that a model has computed for itself is a sum over its targets."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.patches.transformers import trial
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.scope import Scope

HUGE, VANISHED = 2.0**40, 1e-9
"""A divisor, and the most that it leaves of a loss."""
TRUSTED_CALLS = 100
"""A verdict is renewed after so many uses, since a schedule may change a loss in a way that its graph does not show."""
_USUAL = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels"}


class _Verdict:
    def __init__(self, is_sum: bool) -> None:
        self.is_sum, self.uses = is_sum, 0


_verdicts: weakref.WeakKeyDictionary[Any, dict[Hashable, _Verdict]] = weakref.WeakKeyDictionary()


def loss_and_logits(output: Any) -> tuple[Tensor | None, Tensor | None]:
    if isinstance(output, dict):
        return output.get("loss"), output.get("logits")
    items = list(output) if isinstance(output, (tuple, list)) else [output]
    loss, logits = [*items, None, None][:2]
    is_loss = isinstance(loss, Tensor) and loss.numel() == 1
    return loss if is_loss else None, logits if isinstance(logits, Tensor) else None


def with_loss(output: Any, loss: Tensor) -> Any:
    if not isinstance(output, dict):
        return loss, *output[1:]
    output["loss"] = loss
    return output


class SumTest:
    """Whether the whole loss comes from `shift_labels` and is divided by `num_items_in_batch`, as a fused one is.

    It then vanishes under a huge divisor, and with no targets. Two tiny forward passes show that.
    """

    def __init__(self, model: Any, forward: Callable[..., Any], scope: Scope, arguments: dict[str, Any]) -> None:
        self._model, self._forward, self._scope, self._arguments = model, forward, scope, arguments
        self._verdicts = _verdicts.setdefault(model, {})
        switches = frozenset(trial.switches(arguments).items())
        self._key: Hashable = forward, id(vars(model).get("_loss_function")), model.training, switches

    def narrow_to(self, loss: Tensor) -> None:
        """Trust only a verdict on a loss with the same inputs and terms. Ranks may then differ in `is_due`."""
        given = frozenset(trial.per_token(self._scope, self._arguments).keys() - _USUAL)
        off = frozenset(name for name, x in self._arguments.items() if isinstance(x, float) and not x)
        self._key = self._key, given, off, _terms(loss)

    def is_due(self) -> bool:
        return self._key not in self._verdicts or self._verdicts[self._key].uses >= TRUSTED_CALLS

    def run(self) -> None:
        """Under FSDP2, all ranks must call this together."""
        tiny = trial.tiny_batch(self._scope, self._arguments)
        self._verdicts[self._key] = _Verdict("labels" in tiny and _vanishes(self._model, self._forward, tiny))

    def has_passed(self) -> bool:
        verdict = self._verdicts[self._key]
        verdict.uses += 1
        return verdict.is_sum


def _vanishes(model: Any, forward: Callable[..., Any], tiny: dict[str, Any]) -> bool:
    def loss(targets: Tensor, divisor: float) -> Tensor | None:
        batch = tiny | {"shift_labels": targets, "num_items_in_batch": divisor}
        return loss_and_logits(trial.run(model, forward, batch))[0]

    divided, empty = loss(tiny["labels"] + 1, HUGE), loss(torch.full_like(tiny["labels"], IGNORED), 1.0)
    return divided is not None and empty is not None and bool(divided.abs() < VANISHED) and not empty.nan_to_num()


def _terms(loss: Tensor) -> Hashable:
    """The arithmetic on single numbers in which the loss ends. It changes when a term is added, or switched on."""
    nodes: set[Any] = set()
    pending: list[Any] = [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes and all(set(x.shape) <= {1} for x in node._input_metadata):
            nodes.add(node)
            pending += [x for x, _ in node.next_functions]
    return frozenset(Counter((node.name(), _multiplies_by_zero(node)) for node in nodes).items())


def _multiplies_by_zero(node: Any) -> bool:
    factors = (getattr(node, name, None) for name in ("_saved_self", "_saved_other"))
    return node.name().startswith("MulBackward") and any(x is not None and bool(x == 0) for x in factors)
