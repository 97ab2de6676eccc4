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
    first_labels: int = 0
    """The number of labels, on real tokens, that no token predicts."""
    document_labels: Tensor | None = None
    """The batch's labels, if it has one for each document and not for each token."""

    @property
    def lengths(self) -> np.ndarray:
        """The number of real tokens in each document. A document that is all padding is left out."""
        lengths = np.diff(np.searchsorted(self.kept, self.offsets))
        return lengths[lengths > 0]

    @property
    def is_packed(self) -> bool:
        return len(self.offsets) - 1 > self.shape[0]

    @property
    def holes(self) -> bool:
        """Whether some document has padding between its real tokens."""
        gaps = np.flatnonzero(np.diff(self.kept) > 1) + 1
        return not np.isin(gaps, np.cumsum(self.lengths)).all()

    @property
    def real(self) -> np.ndarray:
        """`[B, T]`: False on padding."""
        real = np.zeros(self.shape, bool)
        real.flat[self.kept] = True
        return real

    @property
    def real_tokens(self) -> np.ndarray | slice:
        """As `kept`, but indexing by it copies nothing if there is no padding."""
        return slice(None) if len(self.kept) == self.offsets[-1] else self.kept

    def without_padding(self, labels: Tensor) -> Tensor:
        return _only(labels, self.real)

    @property
    def target_count(self) -> int:
        if self.document_labels is not None:
            return labelled(self.document_labels)
        return 0 if self.targets is None else int((self.targets != IGNORED).sum())


def labelled(labels: Tensor) -> int:
    """The number of documents that count in a classification loss."""
    return len(labels) if labels.is_floating_point() else int((labels != IGNORED).sum())


def tokens_of(batch: Mapping[str, Any]) -> Tensor | None:
    return batch["input_ids"] if batch.get("input_ids") is not None else batch.get("inputs_embeds")


def has_boundaries(batch: Mapping[str, Any]) -> bool:
    """Whether it has a keyword that can say where documents start."""
    return batch.get("position_ids") is not None or batch.get("cu_seq_lens_q") is not None


def read_documents(batch: Mapping[str, Any]) -> Documents:
    if not isinstance(batch, Mapping):
        raise InputError(f"The batch is a {type(batch).__name__}. Pass a collator's dictionary, with input_ids.")
    tokens = tokens_of(batch)
    if not isinstance(tokens, Tensor) or tokens.dim() != 2 + (batch.get("input_ids") is None) or not tokens.numel():
        given = tuple(tokens.shape) if isinstance(tokens, Tensor) else type(tokens).__name__
        raise InputError(f"input_ids is {given}. Pass a non-empty [rows, tokens] tensor, or inputs_embeds.")
    rows, length = shape = tokens.shape[0], tokens.shape[1]
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    labels = batch.get("labels")
    by_document = batch.get("shift_labels") is None and _is_for_documents(labels, shape)
    for name in "attention_mask", "position_ids", "shift_labels", *["labels"] * (not by_document):
        if (value := batch.get(name)) is not None and not _fits(name, value, shape):
            given = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"{name} is {given}, but input_ids is {shape}. Pass a tensor with a value for each token.")
    dense_mask = mask is not None and mask.dim() == 4
    sources = None if dense_mask else mask, positions, batch.get("cu_seq_lens_q"), batch.get("cu_seq_lens_k")
    padding, cpu_positions, q_offsets, k_offsets = values_of(cpu_copies(*sources))
    unpadded = checked_padding(padding, rows, length)
    offsets = document_offsets(rows, length, unpadded, cpu_positions, q_offsets, k_offsets)
    visible = np.ones(rows * length, bool) if unpadded is None else unpadded.ravel()
    kept = np.flatnonzero(visible)
    if positions is None:
        positions = torch.from_numpy(_counted_positions(offsets, kept)).view(shape).to(tokens.device)
    documents = Documents(shape, offsets, kept, positions.expand(*positions.shape[:-2], *shape), None)
    if by_document:
        assert labels is not None
        if len(labels) != len(documents.lengths):
            raise InputError(
                f"labels is {tuple(labels.shape)}, but input_ids is {shape} and holds {len(documents.lengths)} "
                "documents. Pass a label for each token, or for a classifier one for each document."
            )
        return documents._replace(document_labels=labels)
    if (targets := batch.get("shift_labels")) is not None:
        return documents._replace(targets=_only(targets, visible))
    if labels is None:
        return documents
    predicts = visible & np.append(visible[1:], False)
    predicts[offsets[1:] - 1] = False
    first_labels = int((_only(labels, visible & ~np.roll(predicts, 1)) != IGNORED).sum())
    return documents._replace(targets=_only(labels.roll(-1, 1), predicts), first_labels=first_labels)


def refuse_unread_boundaries(batch: Mapping[str, Any], rows: int) -> None:
    """For a batch in which we have found one document in each row. Only some stock kernels read these two keywords."""
    numbers, offsets = batch.get("seq_idx"), batch.get("cu_seqlens")
    changes_in_a_row = isinstance(numbers, Tensor) and bool(numbers.diff().any())
    if changes_in_a_row or (offsets is not None and len(offsets) > rows + 1):
        raise InputError(
            "The batch marks its documents only by seq_idx or cu_seqlens, which most layers do not read. Pass "
            "position_ids that restart at each document."
        )


def _counted_positions(offsets: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """From 0 at each document's first real token. Padding before that token is at 0 too."""
    first = np.append(kept, offsets[-1])[np.searchsorted(kept, offsets[:-1])]
    return (np.arange(offsets[-1]) - np.repeat(first, np.diff(offsets))).clip(0)


def _is_for_documents(labels: object, shape: tuple[int, int]) -> bool:
    """A classifier takes `[documents]`, `[documents, 1]`, or floats shaped `[documents, outputs]`."""
    if not isinstance(labels, Tensor) or labels.dim() not in (1, 2):
        return False
    return labels.dim() == 1 or (labels.shape != shape and (labels.is_floating_point() or labels.shape[1] == 1))


def _fits(name: str, value: object, shape: tuple[int, int]) -> bool:
    if not isinstance(value, Tensor):
        return False
    if name == "position_ids":
        return value.dim() in (2, 3) and value.shape[-2:] in (shape, (1, shape[1]))
    return value.shape == shape or (name == "attention_mask" and value.dim() == 4)


def _only(labels: Tensor, wanted: np.ndarray) -> Tensor:
    mask = torch.from_numpy(wanted).view(labels.shape).to(labels.device)
    return torch.where(mask, labels, IGNORED).contiguous()  # On Ascend, masked_fill leaves the AI Core for int64.
