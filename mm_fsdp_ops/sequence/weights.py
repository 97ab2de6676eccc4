"""A batch's `loss_weights`, and the keys that look like weights but that no loss would read."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.sequence.documents import IGNORED, Documents, tokens_of

MEANT_FOR_THE_LOSS = re.compile(r"loss|_weights?$|^(assistant|completion|response|label|target)s?_masks?$")
_READ = "loss_weights", "shift_weights"


def shifted_weights(batch: Mapping[str, Any], documents: Documents) -> Tensor | None:
    """`[rows, tokens]` in fp32: the weight of the target that each token predicts."""
    weights, shifted = (batch.get(name) for name in _READ)
    if weights is None and shifted is None:
        return None
    if weights is not None and shifted is not None:
        raise InputError("The batch has both loss_weights and shift_weights. Pass only loss_weights.")
    name, given = ("shift_weights", shifted) if weights is None else ("loss_weights", weights)
    if documents.targets is None:
        raise InputError(f"The batch has {name}, but no label for each token. Give it labels, or leave {name} out.")
    if not isinstance(given, Tensor) or given.shape != documents.shape or given.requires_grad:
        found = tuple(given.shape) if isinstance(given, Tensor) else type(given).__name__
        raise InputError(f"{name} is {found}. Pass a tensor shaped like labels, {documents.shape}, with no gradient.")
    if settings.active is None:
        raise UnsupportedError(f"The stock loss would ignore {name}. Call apply_transformers_attention_patch() first.")
    aligned = given if weights is None else given.roll(-1, 1)
    of_targets = torch.where(documents.targets.to(given.device) != IGNORED, aligned.float(), 0)
    if not of_targets.isfinite().all():
        raise InputError(f"{name} is not finite at some label. Pass finite numbers.")
    return of_targets


def refuse_unseen_keys(
    arguments: Mapping[str, Any], known: Collection[str], names: re.Pattern[str] = MEANT_FOR_THE_LOSS
) -> None:
    """Raise for a tensor with a value for each token, if its name says that it is to weigh or mask the loss."""
    tokens = tokens_of(arguments)
    if tokens is None or (arguments.get("labels") is None and arguments.get("shift_labels") is None):
        return
    rows, columns = tokens.shape[:2]
    for name, value in arguments.items():
        is_per_token = isinstance(value, Tensor) and value.shape[:2] in ((rows, columns), (rows, columns - 1))
        if is_per_token and names.search(name) and name not in (*_READ, *known):
            raise InputError(
                f"{name} has a value for each token, and the model's loss would not see it. Pass it as loss_weights, "
                f"or set labels to {IGNORED} where it is 0. If your own code reads it, name it in shard_batch's "
                "extra_keys, and do not pass it to a stock model."
            )
