"""Recognises what `shard_batch` returned, even if the caller passes on only some of its keys."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from mm_fsdp_ops.sequence.counts import Divisor
from mm_fsdp_ops.sequence.cpu_copies import checksum_of, cpu_copies
from mm_fsdp_ops.sequence.shard import SHARD_KEY, Shard

_MARK = "_mm_fsdp_ops_sharded"
_MARKED = "input_ids", "inputs_embeds", "position_ids"


class _Seen(NamedTuple):
    tokens: int
    checksum: int
    whole_documents: bool


_recent: deque[_Seen] = deque(maxlen=256)
"""Copies of a tensor lose its mark, so the last shards are also known by their contents. This only ever refuses."""


def mark(local: Mapping[str, Any]) -> None:
    """`local` must share no integer tensor with the caller's batch."""
    shard: Shard | None = local.get(SHARD_KEY)
    for name in _MARKED:
        if (x := local.get(name)) is not None and (shard or not x.is_floating_point()):
            setattr(x, _MARK, shard is not None)


def remember(local: Mapping[str, Any]) -> None:
    shard: Shard = local[SHARD_KEY]
    if local.get("input_ids") is not None and 0 < shard.count < len(shard.kept):
        whole = all(x.stop - x.start == shard.plan.lengths[x.document] for held in shard.plan.pieces for x in held)
        _recent.append(_Seen(shard.count, _checksum(local), whole and shard.plan.ulysses_size == 1))


def is_marked(arguments: Mapping[str, Any]) -> bool:
    """Whether these arguments surely come from `shard_batch`, which all ranks call together."""
    marked = any(hasattr(arguments.get(name), _MARK) for name in _MARKED)
    return marked or SHARD_KEY in arguments or isinstance(arguments.get("num_items_in_batch"), Divisor)


def from_shard_batch(arguments: Mapping[str, Any]) -> bool:
    return is_marked(arguments) or "shift_labels" in arguments


def is_marked_as_shard(arguments: Mapping[str, Any]) -> bool:
    return any(getattr(arguments.get(name), _MARK, False) for name in _MARKED)


def equals_a_recent_shard(arguments: Mapping[str, Any]) -> bool:
    """A shard of whole documents is a sound batch of its own, unless it is to give a loss."""
    ids = arguments.get("input_ids")
    if not isinstance(ids, Tensor) or not isinstance(arguments.get("position_ids"), Tensor):
        return False
    with_loss = arguments.get("labels") is not None
    alike = [x.checksum for x in tuple(_recent) if ids.shape == (1, x.tokens) and (with_loss or not x.whole_documents)]
    return bool(alike) and _checksum(arguments) in alike


def forget() -> None:
    _recent.clear()


def _checksum(batch: Mapping[str, Any]) -> int:
    return checksum_of(cpu_copies(batch["input_ids"], batch["position_ids"]))
