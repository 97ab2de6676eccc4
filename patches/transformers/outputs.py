"""Refuses a model that boils a packed or sharded row down to one result."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.patches.transformers import trial
from mm_fsdp_ops.patches.transformers.structure import MEDIA_NAMES, is_stock
from mm_fsdp_ops.sequence import origin
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.scope import Scope

TRIAL_ROWS = 7
"""A length that a statistic is unlikely to have."""
_statistics: weakref.WeakKeyDictionary[Any, dict[Hashable, set[Hashable]]] = weakref.WeakKeyDictionary()


@torch.compiler.disable
def check_outputs(
    model: Any, scope: Scope, arguments: dict[str, Any], output: Any, forward: Callable[..., Any]
) -> None:
    """Call this for the outermost model."""
    text = scope.innermost
    if text is None or text.shape is None or trial.is_running():
        return
    if model.can_generate() and is_stock(type(model).forward):
        return
    (rows, tokens), results = text.shape, _tensors(output)
    others = {name: x for name, x in results.items() if tokens not in x.shape[1:] and not _is_known(name)}
    # Ranks must make the trial together, so it cannot wait until one of them has packed rows.
    may_be_packed = origin.is_marked(arguments) or any(
        x is not None for x in (scope.boundaries.positions, scope.boundaries.q_offsets)
    )
    has_both_kinds = others.keys() - {"pooler_output"} and len(others) < len(results)
    is_tried = may_be_packed and has_both_kinds and not is_stock(forward) and not scope.scored_documents
    statistics = _statistics_of(model, scope, arguments, forward) if is_tried else set()
    for name, x in others.items():
        if name in statistics or len(x) != rows or rows == scope.scored_documents or text.rows_are_documents():
            continue
        if name == "pooler_output":  # An encoder's other outputs are right, and it gives this one unasked.
            OrderedDict.__delitem__(output, name)
            object.__setattr__(output, name, None)
            continue
        raise UnsupportedError(
            f"{scope.model} gives one result for each row, {tuple(x.shape)}, but a packed or sharded row is not one "
            "document. Use a decoder's ForSequenceClassification model, which gets a score for each document; or "
            "return a value for each token, and pool after gather_sequence."
        )


def _tensors(output: Any) -> dict[Hashable, Tensor]:
    items = output.items() if isinstance(output, dict) else enumerate(output if isinstance(output, tuple) else [output])
    return {name: x for name, x in items if isinstance(x, Tensor) and x.dim()}


def _is_known(name: Hashable) -> bool:
    return bool(MEDIA_NAMES.search(str(name))) or "loss" in str(name)


def _statistics_of(model: Any, scope: Scope, arguments: dict[str, Any], forward: Callable[..., Any]) -> set[Hashable]:
    """The outputs whose length does not follow the number of rows. A packed batch's one row cannot show that."""
    key = forward, model.training, arguments.get("labels") is None, frozenset(trial.switches(arguments).items())
    known = _statistics.setdefault(model, {})
    if key not in known:
        known[key] = set()
        tiny = trial.tiny_batch(scope, arguments, TRIAL_ROWS)
        if "shift_labels" in tiny:
            tiny |= {"shift_labels": torch.full_like(tiny["shift_labels"], IGNORED), "num_items_in_batch": 1.0}
        with suppress(Exception):  # The forward may need more than tokens. Nothing is then shown.
            results = _tensors(trial.run(model, forward, tiny))
            known[key] = {name for name, x in results.items() if len(x) != TRIAL_ROWS}
    return known[key]
