"""Says which tokens of a batch are the same to a model, and merges the targets of those that are computed once."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.sequence.boundaries import OFFSET_KEYS
from mm_fsdp_ops.sequence.documents import IGNORED, Documents
from mm_fsdp_ops.sequence.media import GRIDS, SECONDS, PackedMedia, is_media
from mm_fsdp_ops.sequence.tree import Tree, find_tree

_NO_INPUTS = "attention_mask", "position_ids", "labels", "shift_labels", "loss_weights", "shift_weights", *OFFSET_KEYS
_GRID_INPUTS = {*GRIDS, *GRIDS.values(), SECONDS}
MERGED_PATCHES = 1, 4, 9, 16
"""How many of an image's patches a model may merge into one token."""


def tree_of(batch: Mapping[str, Any], documents: Documents) -> tuple[Tree, np.ndarray]:
    """Also returns, for each real token, whether its media were compared."""
    per_token = [documents.positions.flatten(-2).movedim(-1, 0)]
    for name, value in batch.items():
        if name not in _NO_INPUTS and _is_per_token(name, value, documents.shape):
            if value.requires_grad:
                raise UnsupportedError(
                    f"{name} needs a gradient for each document's own copy of a token, so prefixes cannot be shared. "
                    "Pass input_ids, or leave out share_prefixes."
                )
            per_token.append(value.flatten(0, 1))
    columns = [_as_words(tensor)[documents.real_tokens] for tensor in per_token]
    if documents.targets is not None:
        columns.append(_unusual_targets(batch, documents))
    media = _media_numbers(batch, documents)
    if media.any():
        columns.append(media[:, None])
    return find_tree(np.concatenate(columns, 1), documents.lengths), media > 0


def merged_targets(tree: Tree, targets: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """From those of the batch's real tokens to those of the computed ones. The weights of a token's copies add up."""
    has_target = targets != IGNORED
    sources, merged = tree.sources[has_target], np.full(len(tree.originals), IGNORED, targets.dtype)
    merged[sources] = targets[has_target]
    return merged, np.bincount(sources, None if weights is None else weights[has_target], len(merged))


def _as_words(tensor: Tensor) -> np.ndarray:
    """From `[tokens, ...]` to `[tokens, words]` in int32. Equal words mean equal values, whatever the dtype."""
    rows = tensor.cpu().reshape(len(tensor), -1)
    if rows.itemsize < 4:
        rows = rows.float() if rows.is_floating_point() else rows.int()
    return np.ascontiguousarray(rows.numpy()).view(np.int32)


def _unusual_targets(batch: Mapping[str, Any], documents: Documents) -> np.ndarray:
    """A target that is not the next token counts as a part of that token. So two such targets never meet on one."""
    assert documents.targets is not None
    targets = np.roll(documents.targets.cpu().numpy().ravel()[documents.real_tokens], 1)
    if batch.get("input_ids") is not None:
        targets[targets == batch["input_ids"].cpu().numpy().ravel()[documents.real_tokens]] = IGNORED
    targets[np.cumsum(documents.lengths) - documents.lengths] = IGNORED
    return targets.astype(np.int32)[:, None]


def _media_numbers(batch: Mapping[str, Any], documents: Documents) -> np.ndarray:
    """For each real token, a number from 1 that is the same only if its media are. Text may have 0."""
    media = {name: value for name, value in batch.items() if is_media(name, value, documents.shape)}
    numbers = np.zeros(len(documents.kept), np.int32)
    known: dict[bytes, int] = {}
    packed = next((value for value in media.values() if isinstance(value, PackedMedia)), None)
    if packed is not None and len(media) == 1:
        for _, start, inputs in packed.samples:
            shape = inputs["input_ids"].shape
            own = {name: value for name, value in inputs.items() if not _is_per_token(name, value, shape)}
            first, stop = np.searchsorted(documents.kept, [start, start + shape[1]])
            numbers[first:stop] = known.setdefault(_digest(sorted(own.items())), len(known) + 1)
    elif media:
        guesses = _guessed_placeholders(batch, documents, media)
        if guesses is None:  # Nothing says which media belong to which document, so none shares a token.
            return np.arange(1, len(documents.lengths) + 1, dtype=np.int32).repeat(documents.lengths)
        for tokens, digest in guesses:
            earlier = numbers[tokens[0]].tobytes()  # Two guesses may claim one token, which must then agree in both.
            numbers[tokens] = known.setdefault(earlier + digest, len(known) + 1)
    return numbers


def _is_per_token(name: str, value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == shape and not is_media(name, value, shape)


def _guessed_placeholders(
    batch: Mapping[str, Any], documents: Documents, media: Mapping[str, Any]
) -> list[tuple[np.ndarray, bytes]] | None:
    """The tokens and the digest of each image or video, if all come with grids.

    Only the model knows its placeholder's id. So every id counts as one that occurs as often as the grids need. A
    wrong guess only shares less, and the model checks that its placeholders were among the guesses.
    """
    if not media.keys() <= _GRID_INPUTS or batch.get("input_ids") is None:
        return None
    ids = batch["input_ids"].cpu().numpy().ravel()[documents.kept]
    values, counts = np.unique(ids, return_counts=True)
    guesses: list[tuple[np.ndarray, bytes]] = []
    for pixels in sorted(media.keys() & GRIDS.keys()):
        grids = media.get(GRIDS[pixels])
        if not isinstance(grids, Tensor) or grids.dim() != 2 or grids.prod(1).sum() != len(media[pixels]):
            return None
        patches, seconds = grids.prod(1).tolist(), media.get(SECONDS, ()) if "video" in pixels else ()
        items = zip(media[pixels].split(patches), grids, strict=True)
        digests = [_digest([*item, seconds[number : number + 1]]) for number, item in enumerate(items)]
        merges = [merged for merged in MERGED_PATCHES if math.gcd(*patches) % merged == 0]
        candidates = [(value, merged) for merged in merges for value in values[counts * merged == sum(patches)]]
        if not candidates:
            return None
        for value, merged in candidates:
            by_item = np.split(np.flatnonzero(ids == value), np.cumsum(patches)[:-1] // merged)
            guesses += zip(by_item, digests, strict=True)
    return guesses


def _digest(values: Any) -> bytes:
    digest = hashlib.sha256()
    for leaf in tree_leaves(values):
        digest.update(repr((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf).encode())
        if isinstance(leaf, Tensor) and leaf.numel():
            digest.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
