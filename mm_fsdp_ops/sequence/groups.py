"""Documents that a sampler keeps in one pack, such as the answers to one prompt, and the room that they take there."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.packing import EpochPacks
from mm_fsdp_ops.sequence.selection import concatenated_ranges
from mm_fsdp_ops.sequence.tree import find_tree


class Groups(NamedTuple):
    """They are numbered in the order of their first documents."""

    documents: np.ndarray
    """Group after group."""
    offsets: np.ndarray
    """Where each group starts in `documents`, and then the end."""
    sizes: np.ndarray
    """The room that each takes in a pack."""

    def as_documents(self, steps: EpochPacks) -> EpochPacks:
        """From packs of groups."""
        counts = np.diff(self.offsets)[steps.documents]
        documents = self.documents[concatenated_ranges(self.offsets[steps.documents], counts)]
        return EpochPacks(documents, np.append(0, np.cumsum(counts))[steps.offsets], steps.packs)


def read_groups(names: Any, total: int, kept: np.ndarray, size_of: Callable[[np.ndarray], int]) -> Groups:
    """`names` has one for each of `total` documents. `size_of` gives the room for some of those that are `kept`."""
    values = np.asarray(names[:]) if hasattr(names, "__getitem__") and not hasattr(names, "keys") else np.zeros(0)
    if values.shape != (total,) or values.dtype.kind not in "iuU":
        raise InputError(f"groups is {names!r:.80}. Pass an integer or a string for each of the {total} documents.")
    _, firsts, numbers = np.unique(values[kept], return_index=True, return_inverse=True)
    order = np.argsort(firsts[numbers], kind="stable")
    documents, offsets = kept[order], np.flatnonzero(np.diff(numbers[order], prepend=-1, append=-1))
    sizes = [size_of(documents[start:stop]) for start, stop in itertools.pairwise(offsets)]
    return Groups(documents, offsets, np.array(sizes, np.int64))


def computed_tokens(samples: list[Mapping[str, Any]], longest: int) -> int:
    """How many `shard_batch` computes of these text samples, cut to `longest`, if it shares their prefixes."""
    replays = all(sample.get("routed_experts") is not None for sample in samples)
    documents = []
    for sample in samples:
        ids = np.ravel(sample["input_ids"])
        if len(ids):
            labels = ids if sample.get("labels") is None else np.ravel(sample["labels"])
            picks = np.reshape(sample["routed_experts"], (len(ids), -1)) if replays else ids
            documents.append(np.column_stack([ids, np.where(labels == IGNORED, ids, labels), picks])[:longest])
    if len(documents) < 2:
        return sum(map(len, documents))
    return len(find_tree(np.concatenate(documents), np.array([len(records) for records in documents])).originals)
