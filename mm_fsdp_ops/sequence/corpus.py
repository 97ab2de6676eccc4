"""The documents that a sampler packs: their checked lengths, and what becomes of those that are too long."""

import hashlib
import operator
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.groups import Groups, computed_tokens, read_groups
from mm_fsdp_ops.sequence.media import MEDIA_SUFFIXES

OVERLONG = ("raise", "drop", "truncate")
LOSS_MASKS = ("assistant_masks", "completion_mask")
"""Each is 1 on the tokens that are to be predicted. They come from `apply_chat_template` and from TRL."""


class Corpus(NamedTuple):
    lengths: np.ndarray
    """Every document's length, as given."""
    max_tokens: int
    overlong: str
    digest: str
    """The SHA-256 of the lengths, as little-endian 64-bit integers. Any media costs and groups follow them."""
    media_costs: np.ndarray | None = None
    groups: Groups | None = None
    """If given, `kept` and `sizes` speak of these, and not of documents."""

    def kept(self) -> np.ndarray:
        """The documents of an epoch."""
        if self.groups is not None:
            return np.arange(len(self.groups.sizes))
        return np.flatnonzero((self.lengths <= self.max_tokens) | (self.overlong == "truncate"))

    def sizes(self, documents: np.ndarray) -> np.ndarray:
        """The room that these documents take in a pack. An empty one takes a token's, so that packs stay bounded."""
        if self.groups is not None:
            return self.groups.sizes[documents]
        media = 0 if self.media_costs is None else self.media_costs[documents]
        return (self.lengths[documents] + media).clip(1, self.max_tokens)

    def needs_truncation(self) -> bool:
        return self.overlong == "truncate" and bool((self.lengths > self.max_tokens).any())

    def require_length_of(self, dataset: Any) -> None:
        count = len(dataset) if hasattr(dataset, "__len__") else None
        if count != len(self.lengths):
            raise InputError(
                f"The sampler has {len(self.lengths)} lengths, but the dataset's own length is {count}. Pass a dataset "
                "that can be indexed, and one length for each of its samples."
            )


def checked_integer(value: Any, name: str, least: int) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= least:
            return int(operator.index(value))
    except TypeError:
        pass
    raise InputError(f"{name} is {value!r}. Pass an integer of at least {least}.")


def read_corpus(lengths: Any, max_tokens: int, overlong: str, media_costs: Any = None) -> Corpus:
    values = _checked_lengths(lengths)
    max_tokens = checked_integer(max_tokens, "max_tokens", 1)
    if max_tokens >= 2**31:
        raise InputError(f"max_tokens is {max_tokens}, more than a batch's offsets can count. Pass less than 2^31.")
    if overlong not in OVERLONG:
        raise InputError(f"overlong is {overlong!r}. Pass one of {', '.join(map(repr, OVERLONG))}.")
    if len(values) > 1 and max_tokens > 1 and (values == 1).all():
        raise InputError(
            "Every length is 1, which is what len() gives for input_ids shaped [1, tokens], so packs would be far "
            "longer than max_tokens. Pass the samples themselves in place of their lengths."
        )
    long = np.flatnonzero(values > max_tokens)
    if overlong == "raise" and len(long):
        raise InputError(
            f"Document {long[0]} has {values[long[0]]} tokens, but max_tokens is {max_tokens}. Of all documents, "
            f"{len(long)} would not fit. Pass max_tokens={values.max()} or more, or overlong='truncate' or 'drop'."
        )
    digest, costs = hashlib.sha256(values.astype("<i8").tobytes()), None
    if media_costs is not None:
        costs = _checked_counts(media_costs, "media_costs", len(values))
        digest.update(costs.astype("<i8").tobytes())
    return Corpus(values, max_tokens, overlong, digest.hexdigest(), costs)


def with_groups(corpus: Corpus, names: Any, prefix_lengths: Any, samples: Any) -> Corpus:
    """`samples` is what the lengths were read from."""
    lengths, limit = corpus.lengths.clip(0, corpus.max_tokens), corpus.max_tokens
    reads_samples = isinstance(prefix_lengths, str) and prefix_lengths == "auto"
    prefixes = np.zeros_like(lengths)
    if reads_samples and not _are_samples(samples):
        raise InputError("prefix_lengths='auto' compares input_ids. Pass the samples in place of their lengths.")
    if prefix_lengths is not None and not reads_samples:
        prefixes = np.minimum(_checked_counts(prefix_lengths, "prefix_lengths", len(lengths)), lengths)

    def size_of(documents: np.ndarray) -> int:
        if reads_samples:
            tokens = computed_tokens([samples[index] for index in documents.tolist()], limit)
        else:  # The last token of a prefix is computed for each document.
            tokens = lengths[documents].sum() - (len(documents) - 1) * max(prefixes[documents].min() - 1, 0)
        if tokens > limit:
            raise InputError(
                f"The group of document {documents[0]} has {tokens} tokens to compute, but max_tokens is {limit}. Pass "
                "a larger max_tokens, smaller groups, or prefix_lengths if its documents start alike."
            )
        media = 0 if corpus.media_costs is None else corpus.media_costs[documents].sum()
        return int(np.clip(tokens + media, 1, limit))

    groups = read_groups(names, len(lengths), corpus.kept(), size_of)
    digest = hashlib.sha256(corpus.digest.encode() + np.concatenate(groups).astype("<i8").tobytes())
    return corpus._replace(groups=groups, digest=digest.hexdigest())


def _checked_counts(given: Any, name: str, documents: int) -> np.ndarray:
    with suppress(InputError):
        costs = _checked_lengths(given)
        if len(costs) == documents and not _are_samples(given):
            return costs.clip(0, 2**31)
    raise InputError(f"{name} is {given!r:.80}. Pass an integer of 0 or more for each of the {documents} documents.")


def _checked_lengths(lengths: Any) -> np.ndarray:
    if hasattr(lengths, "source") and hasattr(lengths, "column_name"):
        lengths = lengths[:]  # numpy would read a column of `datasets` row by row.
    elif _are_samples(lengths):
        lengths = [_length_of(lengths[index], index) for index in range(len(lengths))]
    try:
        values = np.asarray(lengths.detach().cpu() if isinstance(lengths, Tensor) else lengths)
    except (TypeError, ValueError):  # Ragged lists, such as the documents themselves.
        values = np.zeros((), object)
    if values.ndim != 1 or (len(values) and values.dtype.kind not in "iu"):
        given = f"{values.dtype} values shaped {values.shape}" if values.ndim else f"a {type(lengths).__name__}"
        raise InputError(f"lengths is {given}. Pass a flat list, array, tensor or column of integers, or samples.")
    values = values.astype(np.int64)  # A copy, which the caller cannot change.
    negative = np.flatnonzero(values < 0)
    if len(negative):
        raise InputError(f"Document {negative[0]} has the length {values[negative[0]]}. Pass lengths of 0 or more.")
    return values


def _are_samples(given: Any) -> bool:
    if isinstance(given, (Mapping, Tensor, np.ndarray)) or hasattr(given, "iloc"):  # pandas indexes by label.
        return False
    is_indexed = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    return is_indexed and len(given) > 0 and isinstance(given[0], Mapping)


def _length_of(sample: Any, index: int) -> int:
    ids = sample.get("input_ids") if isinstance(sample, Mapping) else None
    if ids is None:
        raise InputError(f"Sample {index} has no input_ids. Tokenise the dataset first.")
    return ids.numel() if isinstance(ids, Tensor) else np.size(ids)


class Truncated(Dataset):
    """A dataset whose over-long samples keep their first `max_tokens` tokens."""

    def __init__(self, dataset: Any, corpus: Corpus) -> None:
        corpus.require_length_of(dataset)
        self._dataset, self._corpus = dataset, corpus

    def __len__(self) -> int:
        return len(self._corpus.lengths)

    def __getitem__(self, index: int) -> Any:
        return self._truncated(self._dataset[index], index)

    def report_lost_targets(self) -> None:
        """Warn of the samples that have their targets only in the part that is cut off."""
        lengths, limit = self._corpus.lengths, self._corpus.max_tokens
        lost = []
        for index in np.flatnonzero(lengths > limit).tolist():
            sample = self._dataset[index]
            kept = self._truncated(sample, index)
            if _has_targets(sample, int(lengths[index])) and not _has_targets(kept, limit):
                lost.append(index)
        if not lost:
            return
        message = (
            f"Truncation to {limit} tokens cuts off every target in {len(lost)} of {len(lengths)} samples, first in "
            f"sample {lost[0]}, so they teach nothing. Pass max_tokens={lengths[lost].max()}, or shorten their prompts."
        )
        if len(lost) == len(lengths):
            raise InputError(message)
        warn_once(message)

    def _truncated(self, sample: Any, index: int) -> Any:
        length = int(self._corpus.lengths[index])
        if length <= self._corpus.max_tokens:
            return sample
        if not isinstance(sample, Mapping) or _token_axis(sample.get("input_ids"), length) is None:
            raise InputError(
                f"Sample {index} cannot be truncated, because it has no input_ids of {length} tokens, its length in "
                "the sampler. Tokenise the dataset first, with no padding, and take the lengths from the result."
            )
        return {
            name: value if name.endswith(MEDIA_SUFFIXES) else self._cut(value, length) for name, value in sample.items()
        }

    def _cut(self, value: Any, length: int) -> Any:
        axis, end = _token_axis(value, length), self._corpus.max_tokens
        if axis == 1:
            return value[:, :end] if hasattr(value, "shape") else [value[0][:end]]
        return value if axis is None else value[:end]


def _has_targets(sample: Mapping[str, Any], length: int) -> bool:
    is_target = torch.ones(length, dtype=torch.bool)
    for name in "labels", "attention_mask", *LOSS_MASKS:
        if _token_axis(sample.get(name), length) is not None:
            values = torch.as_tensor(sample[name], device="cpu").reshape(length, -1)
            is_target &= (values != (IGNORED if name == "labels" else 0)).any(1)
    return bool(is_target[1:].any())  # Nothing predicts the first token.


def _token_axis(value: Any, length: int) -> int | None:
    """0 for a value shaped `[tokens, ...]`, 1 for one shaped `[1, tokens, ...]`, and otherwise None."""
    for axis in 0, 1:
        is_sequence = isinstance(value, (list, tuple)) or len(getattr(value, "shape", ())) > 0
        if not is_sequence or len(value) not in (1, length):
            break
        if len(value) == length:
            return axis
        value = value[0]
    return None
