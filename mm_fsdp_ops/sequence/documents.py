"""Reads a collator's dictionary: its documents, its padding, its positions and its targets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.ops.attention.geometry import Geometry
from mm_fsdp_ops.sequence.cpu_copies import to_host, values_of

IGNORED = -100


class Documents(NamedTuple):
    shape: tuple[int, int]
    offsets: np.ndarray
    """Over the flattened batch, padding included."""
    kept: np.ndarray
    """The flat indices of the tokens that are not padding."""
    positions: Tensor
    """`[B, T]` or `[rows, B, T]`: the batch's own, or else counted from each document's start."""
    targets: Tensor | None
    """`[B, T]`: the label that each token predicts. None predicts across a boundary, from padding, or padding."""

    @property
    def lengths(self) -> np.ndarray:
        """Of the documents that have any token left without padding."""
        lengths = np.diff(np.searchsorted(self.kept, self.offsets))
        return lengths[lengths > 0]

    @property
    def holes(self) -> bool:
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
    padding, host_positions, q_offsets, k_offsets = values_of(to_host(*sources))
    geometry = Geometry.of(
        rows, length, length, padding=padding, positions=host_positions, q_offsets=q_offsets, k_offsets=k_offsets
    )
    if geometry.documents.queries != geometry.documents.keys:
        raise InputError("cu_seq_lens_q and cu_seq_lens_k differ. In a training batch they must be the same.")
    offsets = np.array(geometry.documents.queries)
    visible = np.ones(rows * length, bool) if geometry.visible is None else geometry.visible.ravel()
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
