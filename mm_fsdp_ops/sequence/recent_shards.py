"""Recognises the tokens of a shard that reach a model without their record. It is only ever used to refuse them."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from mm_fsdp_ops.sequence.cpu_copies import checksum_of, cpu_copies
from mm_fsdp_ops.sequence.shard import Shard


class _Recent(NamedTuple):
    tensors: list[weakref.ref[Tensor]]
    tokens: int
    checksum: int | None
    """Of the tokens and their positions, by which a copy is known. None if the shard is the whole batch."""
    has_whole_documents: bool
    shares_prefixes: bool


_recent: deque[_Recent] = deque(maxlen=256)


def remember(shard: Shard, returned: Mapping[str, Any], on_host: Mapping[str, Any]) -> None:
    pieces = [piece for held in shard.plan.pieces for piece in held]
    uncut = all(piece.stop - piece.start == shard.plan.lengths[piece.document] for piece in pieces)
    shares = len(shard.kept) < len(shard.real)
    is_a_part = on_host.get("input_ids") is not None and 0 < shard.count < len(shard.real)
    checksum = _checksum(on_host) if is_a_part else None
    tensors = [weakref.ref(tensor) for tensor in _inputs(returned)]
    _recent.append(
        _Recent(tensors, shard.count, checksum, uncut and shard.plan.ulysses_size == 1 and not shares, shares)
    )


def includes(arguments: Mapping[str, Any], or_a_copy: bool) -> bool:
    """Whether these arguments hold a recent shard's tokens or positions."""
    recent = tuple(_recent)
    given = {id(tensor) for tensor in _inputs(arguments)}
    if any(id(reference()) in given for shard in recent for reference in shard.tensors):
        return True
    ids = arguments.get("input_ids")
    if not or_a_copy or not isinstance(ids, Tensor) or not isinstance(arguments.get("position_ids"), Tensor):
        return False
    if arguments.get("labels") is None:  # Whole documents are a sound batch of their own, unless they give a loss.
        recent = tuple(shard for shard in recent if not shard.has_whole_documents)
    checksums = [shard.checksum for shard in recent if ids.shape == (1, shard.tokens)]
    return bool(checksums) and _checksum(arguments) in checksums


def have_shared_prefixes() -> bool:
    return any(shard.shares_prefixes for shard in tuple(_recent))


def forget() -> None:
    _recent.clear()


def _inputs(batch: Mapping[str, Any]) -> list[Tensor]:
    return [batch[name] for name in ("input_ids", "inputs_embeds", "position_ids") if batch.get(name) is not None]


def _checksum(batch: Mapping[str, Any]) -> int:
    return checksum_of(cpu_copies(batch["input_ids"], batch["position_ids"]))
