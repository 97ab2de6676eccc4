"""Tests what a loss is that a model has computed for itself."""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.distributed.randomness import keeping_random_state
from mm_fsdp_ops.ops.attention.routing import unrecorded
from mm_fsdp_ops.patches.transformers.hooks import tokens_of
from mm_fsdp_ops.patches.transformers.structure import without_balancing_loss
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.scope import Scope

PROBE_TOKENS = 4
HUGE = 2.0**40
_probing = contextvars.ContextVar("mm_fsdp_ops.probing", default=False)
_verdicts: weakref.WeakKeyDictionary[Any, dict[Hashable, bool]] = weakref.WeakKeyDictionary()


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


def is_probing() -> bool:
    return _probing.get()


def is_sum_over_targets(model: Any, forward: Callable[..., Any], scope: Scope, arguments: dict[str, Any]) -> bool:
    """Whether the whole loss comes from `shift_labels` and is divided by `num_items_in_batch`, as a fused one is.

    It then vanishes under a huge divisor, and with no targets. Two tiny forward passes show that, once for a model.
    """
    options = {name: x for name, x in arguments.items() if isinstance(x, (bool, str))}
    # All ranks must probe together, so the key holds nothing that a batch decides.
    key = forward, id(vars(model).get("_loss_function")), model.training, frozenset(options.items())
    verdicts = _verdicts.setdefault(model, {})
    if key not in verdicts:
        options.pop("output_router_logits", None)
        tiny = _tiny_batch(scope, arguments) | options | without_balancing_loss(model)
        verdicts[key] = contextvars.Context().run(_vanishes, model, forward, tiny)  # Outside this call's scope.
    return verdicts[key]


def _tiny_batch(scope: Scope, arguments: dict[str, Any]) -> dict[str, Any]:
    per_token = {name: x for name, x in arguments.items() if isinstance(x, Tensor) and x.shape[:2] == scope.shape}
    tiny = {name: torch.cat([x[:1, :1].detach()] * PROBE_TOKENS, 1) for name, x in per_token.items()}
    counted = torch.arange(PROBE_TOKENS, device=arguments["labels"].device)[None]
    fresh = {"input_ids": counted + 3, "position_ids": counted, "attention_mask": torch.ones_like(counted)}
    numbers = {name: x for name, x in arguments.items() if isinstance(x, float)}
    return numbers | tiny | {name: x for name, x in fresh.items() if name in tiny} | {"labels": counted + 3}


def _vanishes(model: Any, forward: Callable[..., Any], tiny: dict[str, Any]) -> bool:
    _probing.set(True)
    tokens, labels = tokens_of(tiny), tiny["labels"]
    if tokens is None:
        return False
    losses = []
    with torch.no_grad(), unrecorded(), keeping_random_state(tokens.device):
        for targets, divisor in (labels + 1, HUGE), (torch.full_like(labels, IGNORED), 1.0):
            output = forward(model, **tiny | {"shift_labels": targets, "num_items_in_batch": divisor})
            losses.append(loss_and_logits(output)[0])
    divided, empty = losses
    return divided is not None and empty is not None and bool(divided.abs() < 1e-9) and not empty.nan_to_num()
