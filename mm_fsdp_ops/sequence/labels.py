"""Notices that the `labels` of `shard_batch`'s result were edited, although the loss reads `shift_labels`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed.agreement import on_every_rank

_VERSION, _ORIGINAL = "_mm_fsdp_ops_version", "_mm_fsdp_ops_labels"


def stamp(local: Mapping[str, Any]) -> None:
    if (targets := local.get("shift_labels")) is not None:
        setattr(targets, _ORIGINAL, local["labels"].detach().clone())
        for x in local["labels"], targets:
            setattr(x, _VERSION, _version(x))


def require_unedited(arguments: Mapping[str, Any]) -> None:
    """Values are compared only if `labels` was written or replaced and `shift_labels` was not, so as a rule never."""
    labels, targets = arguments.get("labels"), arguments.get("shift_labels")
    if not isinstance(labels, Tensor) or _is_untouched(labels) or not _is_untouched(targets):
        return
    original = getattr(targets, _ORIGINAL, None)
    if original is None or original.shape != labels.shape:  # Prompt tuning puts labels in front.
        return

    def compare() -> tuple[None, list[int]]:
        if not torch.equal(labels, original.to(labels)):
            raise InputError(
                "labels was changed after shard_batch had shifted and counted it, so the loss would not follow the "
                "change. Edit the batch's labels before shard_batch."
            )
        return None, []

    on_every_rank(compare, 0)


def _is_untouched(x: Any) -> bool:
    return hasattr(x, _VERSION) and getattr(x, _VERSION) == _version(x)


def _version(x: Tensor) -> int | None:
    return None if x.is_inference() else x._version
