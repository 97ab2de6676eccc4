"""Tests that a subclass's `compute_loss` gives the stock loss, by watching the call that training makes anyway.

It must hand its batch on unchanged, once, to the stock method or to the model, and return the loss that comes back.
Every call is tested, since a term may come with a later step or with rare data. No further forward pass is needed.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from mm_fsdp_ops.core.errors import MMError, UnsupportedError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.distributed.agreement import on_every_rank
from mm_fsdp_ops.patches.transformers.loss import loss_and_logits
from mm_fsdp_ops.sequence.record import READ_ON_HOST, RECORD_KEY

REMEDY = (
    "Leave out parallelize_trainer, or --ring and --ulysses: the patch alone serves it, with no context parallelism. "
    "For context parallelism with this loss, write the loop with shard_batch."
)
_ROUNDING = 1e-6


def owner_of_loss(trainer_class: type) -> type:
    """The class whose `compute_loss` runs."""
    return next(parent for parent in trainer_class.__mro__ if "compute_loss" in vars(parent))


def stock_owner_of_loss(trainer_class: type) -> type:
    """The class of transformers or TRL whose `compute_loss` would run if no other class had one."""
    owners = (parent for parent in trainer_class.__mro__ if "compute_loss" in vars(parent))
    return next(owner for owner in owners if owner.__module__.partition(".")[0] in ("transformers", "trl"))


def refuse(trainer_class: type, finding: str) -> NoReturn:
    raise UnsupportedError(
        f"parallelize_trainer cannot serve {owner_of_loss(trainer_class).__name__}'s own compute_loss, which is not "
        f"the stock loss: it {finding}. {REMEDY}"
    )


class _StockLoss(NamedTuple):
    """A loss that came back to the subclass, which may then change the tensor in place."""

    value: Tensor
    node: Any
    factor: float
    """What the subclass must multiply it by."""


class LossWatch:
    """Watches one call. `count` is the number of targets to divide by, and `scale` the factor on the quotient."""

    def __init__(self, trainer_class: type, inputs: Mapping[str, Any], count: float, scale: int) -> None:
        self._trainer_class, self._count, self._scale = trainer_class, count, scale
        self._inputs = {name: value.clone() if isinstance(value, Tensor) else value for name, value in inputs.items()}
        self._in_stock_method = False
        self._divisor = count
        self._stock_losses: list[_StockLoss] = []

    def run(self, model: nn.Module, compute_loss: Callable[[], Any]) -> Any:
        """Return what `compute_loss` returns, or raise on every rank."""
        editor, stock_owner = Editor(), stock_owner_of_loss(self._trainer_class)
        with ExitStack() as stack:
            stack.callback(editor.undo)
            editor.set(stock_owner, "compute_loss", self._watching(vars(stock_owner)["compute_loss"]))
            stack.enter_context(model.register_forward_pre_hook(self._before_model, with_kwargs=True, prepend=True))
            stack.enter_context(model.register_forward_hook(self._after_model))
            try:
                result = compute_loss()
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                if isinstance(error, MMError):
                    raise
                refuse(self._trainer_class, f"fails on a batch from shard_batch ({error!r})")
        on_every_rank(functools.partial(self._require_stock_loss, result))
        return result

    def _watching(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(stock).bind(*args, **kwargs).arguments
            self._require_same_batch(given["inputs"], given.get("num_items_in_batch"))
            self._in_stock_method = True
            result = stock(*args, **kwargs)
            self._in_stock_method = False
            self._note_loss(_loss_in(result), factor=1)
            return result

        return compute_loss

    def _before_model(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._in_stock_method:
            self._require_same_batch(kwargs, kwargs.get("num_items_in_batch"))

    def _after_model(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        loss, _ = loss_and_logits(output)
        if not self._in_stock_method and loss is not None:
            self._note_loss(loss, factor=self._scale)

    def _note_loss(self, loss: Tensor, factor: int) -> None:
        self._stock_losses.append(_StockLoss(loss.detach().clone(), loss.grad_fn, factor * self._divisor / self._count))

    def _require_same_batch(self, passed: Mapping[str, Any], divisor: Any) -> None:
        """It may take out keys of its own, and add switches. A tensor that it has made might depend on the shard."""
        for name in *READ_ON_HOST, RECORD_KEY:
            if self._inputs.get(name) is not None and passed.get(name) is None:
                refuse(self._trainer_class, f"does not pass {name} on to the model")
        for name, value in passed.items():
            if isinstance(value, Tensor) and name != "num_items_in_batch":
                given = self._inputs.get(name)
                if not (isinstance(given, Tensor) and torch.equal(given, value)):
                    refuse(self._trainer_class, f"passes the model its own {name}")
        if divisor is None:
            refuse(self._trainer_class, "does not pass num_items_in_batch on")
        self._divisor = float(divisor)

    def _require_stock_loss(self, result: Any) -> None:
        if len(self._stock_losses) != 1:
            refuse(self._trainer_class, f"takes a loss from the model {len(self._stock_losses)} times, and not once")
        loss, stock = _loss_in(result), self._stock_losses[0]
        derivative = _derivative(loss, stock.node) if isinstance(loss, Tensor) else None
        if derivative is None:
            refuse(self._trainer_class, "has a term that does not come from the model's loss")
        expected = stock.value * stock.factor
        if not torch.allclose(loss.detach().float(), expected.float(), rtol=_ROUNDING, atol=0, equal_nan=True):
            refuse(self._trainer_class, f"returns {loss.item():.7g} where the stock loss is {expected.item():.7g}")
        if stock.node is not None and not math.isclose(derivative.item(), stock.factor, rel_tol=_ROUNDING):
            refuse(self._trainer_class, f"has {derivative.item() / stock.factor:.7g} times the stock loss's gradient")


def _loss_in(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


@torch.no_grad()
def _derivative(loss: Tensor, source: Any) -> Tensor | None:
    """Of `loss` by the output of the node `source`, or None if any gradient goes elsewhere, even with a weight of zero.

    The nodes are called one by one, because `torch.autograd.grad` would set off FSDP's hooks on the model's output.
    """
    node: Any = loss.grad_fn
    gradient = torch.ones_like(loss)
    while node is not source:
        inputs = [] if node is None else [place for place, (function, _) in enumerate(node.next_functions) if function]
        if len(inputs) != 1 or not callable(node):
            return None
        gradients = node(gradient)
        gradient = gradients[inputs[0]] if isinstance(gradients, tuple) else gradients
        node = node.next_functions[inputs[0]][0]
    return gradient
