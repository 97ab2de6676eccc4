"""Reads a collator's dictionary: its documents, its padding, its positions and its targets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.sequence.boundaries import checked_padding, document_offsets
from mm_fsdp_ops.sequence.cpu_copies import cpu_copies, values_of

IGNORED = -100


class Documents(NamedTuple):
    """A whole batch, before any sharding."""

    shape: tuple[int, int]
    """The batch's rows and columns."""
    offsets: np.ndarray
    """Where the documents start in the flattened batch, with padding counted, and then its end."""
    kept: np.ndarray
    """The flat indices of the tokens that are not padding."""
    positions: Tensor
    """`[B, T]` or `[axes, B, T]`: the batch's own, or else counted from each document's start."""
    targets: Tensor | None
    """`[B, T]`: the label that each token predicts. It is IGNORED on padding and at each document's last token."""

    @property
    def lengths(self) -> np.ndarray:
        """The number of real tokens in each document. A document that is all padding is left out."""
        lengths = np.diff(np.searchsorted(self.kept, self.offsets))
        return lengths[lengths > 0]

    @property
    def holes(self) -> bool:
        """Whether some document has padding between its real tokens."""
        gaps = np.flatnonzero(np.diff(self.kept) > 1) + 1
        return not np.isin(gaps, np.cumsum(self.lengths)).all()

    @property
    def target_count(self) -> int:
        return 0 if self.targets is None else int((self.targets != IGNORED).sum())


def read_documents(batch: Mapping[str, Any]) -> Documents:
    if not isinstance(batch, Mapping):
        raise InputError(f"The batch is a {type(batch).__name__}. Pass a collator's dictionary, with input_ids.")
    tokens = batch.get("input_ids") if batch.get("input_ids") is not None else batch.get("inputs_embeds")
    if not isinstance(tokens, Tensor) or tokens.dim() != 2 + (batch.get("input_ids") is None) or not tokens.numel():
        given = tuple(tokens.shape) if isinstance(tokens, Tensor) else type(tokens).__name__
        raise InputError(f"input_ids is {given}. Pass a non-empty [rows, tokens] tensor, or inputs_embeds.")
    rows, length = shape = tokens.shape[0], tokens.shape[1]
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    for name in "attention_mask", "position_ids", "labels", "shift_labels":
        if (value := batch.get(name)) is not None and not _fits(name, value, shape):
            given = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"{name} is {given}, but input_ids is {shape}. Pass a tensor with a value for each token.")
    dense_mask = mask is not None and mask.dim() == 4
    sources = None if dense_mask else mask, positions, batch.get("cu_seq_lens_q"), batch.get("cu_seq_lens_k")
    padding, cpu_positions, q_offsets, k_offsets = values_of(cpu_copies(*sources))
    unpadded = checked_padding(padding, rows, length)
    offsets = document_offsets(rows, length, unpadded, cpu_positions, q_offsets, k_offsets)
    visible = np.ones(rows * length, bool) if unpadded is None else unpadded.ravel()
    if positions is None:
        counted = np.arange(rows * length) - np.repeat(offsets[:-1], np.diff(offsets))
        positions = torch.from_numpy(counted).view(shape).to(tokens.device)
    positions = positions.expand(*positions.shape[:-2], *shape)
    return Documents(shape, offsets, np.flatnonzero(visible), positions, _targets(batch, offsets, visible))


def _fits(name: str, value: object, shape: tuple[int, int]) -> bool:
    if not isinstance(value, Tensor):
        return False
    if name == "position_ids":
        return value.dim() in (2, 3) and value.shape[-2:] in (shape, (1, shape[1]))
    return value.shape == shape or (name == "attention_mask" and value.dim() == 4)


def _targets(batch: Mapping[str, Any], offsets: np.ndarray, visible: np.ndarray) -> Tensor | None:
    predicts = visible.copy()
    if (targets := batch.get("shift_labels")) is None:
        if batch.get("labels") is None:
            return None
        targets = batch["labels"].roll(-1, 1)
        predicts[:-1] &= visible[1:]
        predicts[offsets[1:] - 1] = False
    return targets.masked_fill(~torch.from_numpy(predicts).view(targets.shape).to(targets.device), IGNORED).contiguous()
