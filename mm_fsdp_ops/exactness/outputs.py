"""Tells a result for each token from one for each row, and refuses the latter where a row is not one document."""

from __future__ import annotations

from collections import OrderedDict
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.patches.transformers.structure import is_stock
from mm_fsdp_ops.sequence.media import MEDIA_NAMES
from mm_fsdp_ops.sequence.scope import Scope

POOLER = "pooler_output"
"""An encoder gives it unasked, beside results that are right. So it is dropped, and the batch is not refused."""
REMEDY = "return a value for each token, and pool after gather_sequence."
_FOR_EACH_TOKEN = "start_logits", "end_logits"


class Layout(Enum):
    TOKENS = auto()
    TOKENS_LAST = auto()
    ROWS = auto()
    OTHER = auto()
    """Such as a statistic, whose shape does not follow the batch's."""


class Shapes:
    """The shapes that outputs had. Batches of several shapes tell a width from an equal number of tokens."""

    def __init__(self) -> None:
        self._seen: dict[str, list[tuple[Any, torch.Size]]] = {}

    def add(self, batch: tuple[int, ...] | None, results: dict[str, Tensor]) -> None:
        for name, result in results.items():
            self._seen.setdefault(name, []).append((batch, result.shape))

    def layout_of(self, name: str) -> Layout | None:
        seen = self._seen.get(name)
        if seen is None:
            return None
        if all(shape[:2] == batch for batch, shape in seen):
            return Layout.TOKENS
        if all(len(shape) > 2 and (shape[0], shape[-1]) == batch for batch, shape in seen):
            return Layout.TOKENS_LAST
        return Layout.ROWS if all(shape[0] == batch[0] for batch, shape in seen) else Layout.OTHER


def results_in(output: Any) -> dict[str, Tensor]:
    """The tensors of a model's output that may follow its batch. Losses and what belongs to images do not."""
    if not isinstance(output, dict):
        items = output if isinstance(output, tuple | list) else [output]
        output = {f"output {index}": item for index, item in enumerate(items)}
    tensors = {str(name): value for name, value in output.items() if isinstance(value, Tensor) and value.dim()}
    return {name: value for name, value in tensors.items() if "loss" not in name and not MEDIA_NAMES.search(name)}


@torch.compiler.disable
def without_pooled_rows(model: Any, scope: Scope, shapes: Shapes, output: Any) -> Any:
    """Call this on the outermost model's output."""
    text = scope.innermost
    if text is None or text.shape is None or (model.can_generate() and is_stock(type(model).forward)):
        return output
    rows, tokens = text.shape
    for name, result in results_in(output).items():
        if len(result) != rows or rows == scope.scored_documents:
            continue
        layout = shapes.layout_of(name)
        is_pooled = _looks_pooled(name, result, tokens) if layout is None else layout is Layout.ROWS
        if not is_pooled or text.rows_are_documents():
            continue
        if name != POOLER:
            raise UnsupportedError(
                f"{scope.model} gives one result for each row, {tuple(result.shape)}, but a packed or sharded row is "
                "not one document. Use a decoder's ForSequenceClassification model, which gets a score for each "
                f"document; or {REMEDY}"
            )
        OrderedDict.__delitem__(output, name)  # A ModelOutput forbids `del`.
        object.__setattr__(output, name, None)
    return output


def class_name(model: Any) -> str:
    return type(model).__name__.removeprefix("FSDP")


def _looks_pooled(name: str, result: Tensor, tokens: int) -> bool:
    """For an output that the checker has not seen. With two dimensions, the second may be a width of any size."""
    return tokens not in result.shape[1:] or (result.dim() == 2 and name not in _FOR_EACH_TOKEN)
