"""Packs a trainer's padded rows into one row, and keeps the way back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.sequence.documents import read_documents
from mm_fsdp_ops.sequence.selection import among_zeros


class Padding(NamedTuple):
    """What packing has taken out of a batch."""

    shape: tuple[int, int]
    """The rows and columns of the padded batch."""
    kept: np.ndarray
    """For each packed token, its index in the flattened padded batch."""

    def restore(self, packed: Tensor) -> Tensor:
        """From `[1, packed tokens, ...]` to `[rows, columns, ...]`, with zeros on padding. Differentiable."""
        index = sent_to(packed.device, self.kept)
        return among_zeros(packed[0], index, self.shape[0] * self.shape[1]).unflatten(0, self.shape)


def pack_rows(batch: Mapping[str, Any]) -> tuple[dict[str, Any], Padding]:
    """The batch as one row with no padding, for `shard_batch`. Its `labels` become `shift_labels`.

    Positions count from each row's first real token, unless the batch has its own.
    """
    on_host = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in batch.items()}
    documents = read_documents(on_host)
    if documents.holes:
        raise UnsupportedError(
            "The attention_mask hides tokens in the middle of a row, so the row cannot be packed. Take those tokens "
            "out, or pad at the ends only."
        )
    kept = torch.from_numpy(documents.kept)

    packed: dict[str, Any] = {}
    for name, value in (on_host | {"shift_labels": documents.targets}).items():
        if value is None or name in ("attention_mask", "labels"):
            continue
        is_per_token = isinstance(value, Tensor) and value.shape[:2] == documents.shape
        packed[name] = value.flatten(0, 1)[None, kept] if is_per_token else value
    packed["position_ids"] = documents.positions.flatten(-2)[..., None, kept]
    offsets = torch.tensor([0, *np.cumsum(documents.lengths)], dtype=torch.int32)
    packed["cu_seq_lens_q"] = packed["cu_seq_lens_k"] = offsets
    return packed, Padding(documents.shape, documents.kept)
