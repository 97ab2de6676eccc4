"""The arguments of a model's forward that are known to be exact on a packed or sharded batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.patches.transformers.heads import is_classifier
from mm_fsdp_ops.patches.transformers.hooks import CACHE_KEYS
from mm_fsdp_ops.sequence.boundaries import OFFSET_KEYS
from mm_fsdp_ops.sequence.media import MEDIA_NAMES
from mm_fsdp_ops.sequence.record import RECORD_KEY, shard_in
from mm_fsdp_ops.sequence.scope import Scope

_KNOWN = {
    "attention_mask",
    "position_ids",
    "num_items_in_batch",
    "router_replay",
    RECORD_KEY,
    *OFFSET_KEYS,
    *CACHE_KEYS,
}
_PLACES_IN_THE_ROW = "logits_to_keep", "num_logits_to_keep", "cache_position"
_CUT_TO_KEPT_LOGITS = "logits_to_keep", "labels", "shift_labels"


def without_plain_cache_position(arguments: dict[str, Any]) -> dict[str, Any]:
    """Counting from 0 is what a model does anyway, and a shard's own count has the right length."""
    places = arguments.get("cache_position")
    if shard_in(arguments) is None or not isinstance(places, Tensor):
        return arguments
    is_plain = places.tolist() == list(range(places.numel()))
    return arguments | {"cache_position": None} if is_plain else arguments


def unproven(model: Any, scope: Scope, arguments: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The problem and the remedy for each argument that may count rows, or places in a row.

    Switches, plain factors and whatever has a value for each token do neither. A keyword that the forward does not
    name is one that it ignores or hands to attention, which has its own check.
    """
    for name, value in arguments.items():
        if value is None or isinstance(value, (bool, float, str)) or name in _KNOWN or MEDIA_NAMES.search(name):
            continue
        if isinstance(value, Tensor) and (value.shape[:2] == scope.shape or not value.dim()):
            continue
        if name in _CUT_TO_KEPT_LOGITS and _has_labels_of_kept_logits(scope, arguments):
            continue
        if name in _PLACES_IN_THE_ROW:
            if scope.boundaries.shard is not None and not (isinstance(value, int) and value == 0):
                yield f"was given {name}, which would count places in each shard", "Slice after gather_sequence."
        elif name == "labels" and is_classifier(model):
            continue
        elif name in scope.parameters and not (isinstance(value, int) and value == scope.parameters[name].default):
            yield (
                f"was given {name}, which has no value for each token and so may count rows or places in a row",
                "Leave it out, or pass a tensor shaped [rows, tokens, ...].",
            )


def _has_labels_of_kept_logits(scope: Scope, arguments: dict[str, Any]) -> bool:
    """Whether the caller has chosen the tokens that get logits, and has cut the labels to match, as ms-swift does.

    A shard needs a mask over its own tokens, and `shift_labels`, because its labels cannot be shifted any more.
    """
    kept, labels = arguments.get("logits_to_keep"), arguments.get("labels")
    if not isinstance(labels, Tensor) or labels.dim() != 2 or scope.shape is None:
        return False
    is_mask = isinstance(kept, Tensor) and kept.dtype == torch.bool and kept.shape == scope.shape[1:]
    if scope.boundaries.shard is None:
        return is_mask or (isinstance(kept, int) and kept == labels.shape[1])
    return is_mask and arguments.get("shift_labels") is not None
