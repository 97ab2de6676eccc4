"""A tokenised text sample as a row: its labels under any loss masks, and its positions."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.patches.transformers.refusals import first_position
from mm_fsdp_ops.sequence.corpus import LOSS_MASKS
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.media import MEDIA_NAMES

_INTEGERS = ("input_ids", "labels", "attention_mask", "position_ids", "token_type_ids", *LOSS_MASKS)
FILLINGS = {"loss_weights": 1.0, "routed_experts": -1}
"""Further values for each token, and what a sample gets if only others have them."""
_READ = (*_INTEGERS, *FILLINGS)
TYPES = "token_type_ids"
"""The end of the name of each input that says which tokens are text, and which are of an image or a sound."""
_NO_EFFECT = ("special_tokens_mask", "offset_mapping", "length")
_first_positions: dict[tuple[type, int | None], int] = {}


def first_position_of(config: Any) -> int:
    """The position of a document's first token. Only BERT-like models have to be built to learn it."""
    from transformers import MODEL_MAPPING, AutoModel

    if not hasattr(config, "type_vocab_size") or type(config) not in MODEL_MAPPING:
        return 0
    key = type(config), config.pad_token_id
    if key not in _first_positions:
        with torch.device("meta"):
            model = AutoModel.from_config(copy.deepcopy(config), attn_implementation="eager")
        _first_positions[key] = first_position(model)
    return _first_positions[key]


def text_row(sample: Mapping[str, Any], first: int, config: Any) -> dict[str, Tensor]:
    """One sample as a batch of its own, with no padding and with positions from `first`."""
    given = _per_token_values(sample)
    _refuse_media(sample, config)
    _refuse_unread_keys(sample, len(given["input_ids"]))
    real = given.pop("attention_mask").bool() if "attention_mask" in given else slice(None)
    row = {name: values[real] for name, values in given.items()}
    positions = torch.arange(first, first + len(row["input_ids"]), device=row["input_ids"].device)
    if not torch.equal(row.setdefault("position_ids", positions), positions):
        raise InputError(f"Its position_ids do not count up from {first}. Pass one document in each sample.")
    if first and (row["input_ids"] == first - 1).any():
        raise InputError("It has padding tokens, which this model gives no position. Mark them in an attention_mask.")
    labels = row.get("labels", row["input_ids"]).clone()
    for name in LOSS_MASKS:
        if name not in row:
            continue
        mask = row.pop(name)
        if len(mask) and not mask.any():
            warn_once(f"A sample's {name} is all 0, so it has no targets. Check the chat template, and any truncation.")
        labels[mask == 0] = IGNORED
    labels[:1] = IGNORED  # The sample before must not predict it.
    return {name: values[None] for name, values in (row | {"labels": labels}).items()}


def _unread_keys(sample: Mapping[str, Any], tokens: int, read: tuple[str, ...]) -> list[str]:
    """The keys that have a number for each token, and are neither in `read` nor known to have no effect."""
    if not tokens:
        return []
    shapes = {name: _numeric_shape(value) for name, value in sample.items() if name not in (*read, *_NO_EFFECT)}
    return [name for name, shape in shapes.items() if shape[:1] == (tokens,) or shape[:2] == (1, tokens)]


def _per_token_values(sample: Mapping[str, Any]) -> dict[str, Tensor]:
    if sample.get("input_ids") is None:
        raise InputError("It has no input_ids. Tokenise it first, with return_dict=True for apply_chat_template.")
    given = {name: integers(sample[name], name) for name in _INTEGERS if sample.get(name) is not None}
    for name, axes in ("loss_weights", 1), ("routed_experts", 3):
        if sample.get(name) is not None:
            given[name] = _numbers(sample[name], name, axes)
    if len({len(values) for values in given.values()}) > 1:
        counts = ", ".join(f"{name} has {len(values)}" for name, values in given.items())
        raise InputError(f"Its values differ in length: {counts}. Pass a value for each token.")
    for name in "attention_mask", *LOSS_MASKS:
        if name in given and ((given[name] != 0) & (given[name] != 1)).any():
            raise InputError(f"Its {name} has values other than 0 and 1. Pass a plain mask.")
    return given


def _numbers(value: Any, name: str, axes: int) -> Tensor:
    shape = _numeric_shape(value)
    if len(shape) < axes or shape[:-axes] not in ((), (1,)):
        raise InputError(f"Its {name} is no array of numbers with {axes} axes, the first for its tokens. Pass one.")
    values = (value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))).reshape(shape[-axes:])
    return values.float() if name == "loss_weights" else values.short()


def with_fillings(rows: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
    """Give every row the keys among `FILLINGS` that any has."""
    for name, filling in FILLINGS.items():
        example = next((row[name] for row in rows if name in row), None)
        if example is None:
            continue
        for row in rows:
            shape = *row["input_ids"].shape, *example.shape[2:]
            if row.setdefault(name, example.new_full(shape, filling)).shape != shape:
                raise InputError(f"The samples' {name} differ in shape. Give all the same layers and experts.")
    return rows


def integers(value: Any, name: str) -> Tensor:
    shape = _numeric_shape(value)
    if shape and shape[:-1] in ((), (1,)):
        values = (value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))).flatten()
        if not values.is_floating_point() or torch.equal(values, values.round()):
            return values.long()
    raise InputError(f"Its {name} is no sequence of integers. Pass [tokens] or [1, tokens], as a list or a tensor.")


def _numeric_shape(value: Any) -> tuple[int, ...]:
    """The shape of a tensor, an array or nested lists of numbers, and `()` for anything else."""
    if isinstance(value, Tensor):
        return tuple(value.shape)
    try:
        array = np.asarray(value if isinstance(value, (list, tuple, np.ndarray)) else None)
    except ValueError:  # Ragged lists.
        return ()
    return array.shape if array.dtype.kind in "biuf" else ()


def _count_axes(value: Any) -> int:
    """How many axes of numbers it has. The arrays in a list may differ in size, as a sample's images do."""
    inner = _count_axes(value[0]) if isinstance(value, list | tuple) and value else 0
    return 1 + inner if inner else len(_numeric_shape(value))


def _is_waveform(value: Any) -> bool:
    return _count_axes(value) == 1 and torch.as_tensor(value).is_floating_point()


def media_keys(sample: Mapping[str, Any], config: Any) -> list[str]:
    """Pixels and sounds have several axes or are a waveform. A file name, an id or an image's size is neither."""
    is_multimodal, names = config.get_text_config() is not config, []
    for name, value in sample.items():
        if name in (*_READ, *_NO_EFFECT) or name.endswith(TYPES):
            continue
        if MEDIA_NAMES.search(name):
            is_media = _count_axes(value) > 1 or _is_waveform(value)
        else:  # A processor may call its output anything.
            is_media = is_multimodal and _count_axes(value) > 1 and _numeric_shape(value)[:-1] != (1,)
        if is_media:
            names.append(name)
    return names


def as_tensors(value: Any) -> Any:
    """A tensor, a list of tensors that differ in size, or a plain number. None for anything else, such as text."""
    if isinstance(value, bool | int | float | Tensor):
        return value
    if not _count_axes(value):
        return None
    is_list_of_arrays = isinstance(value, list | tuple) and hasattr(value[0], "shape") and len(value[0].shape) > 0
    if is_list_of_arrays or not _numeric_shape(value):
        return [as_tensors(item) for item in value]
    return torch.as_tensor(value)


def side_inputs(sample: Mapping[str, Any], tokens: int) -> list[str]:
    """The keys that are neither read as text nor have a value for each token, such as images and their sizes."""
    per_token = (name for name in _unread_keys(sample, tokens, ()) if not MEDIA_NAMES.search(name))
    others = {*_READ, *_NO_EFFECT, *per_token, "seq_lengths", "cu_seq_lens_q"}
    return [name for name in sample if name not in others and not name.endswith(TYPES)]


def _refuse_media(sample: Mapping[str, Any], config: Any) -> None:
    for name in media_keys(sample, config):
        raise UnsupportedError(
            f"It has {name}, but {config.model_type} has no placeholder token for it, so it cannot be packed. Let the "
            "processor pad the samples into rows, or remove it if the model does not read it."
        )


def _refuse_unread_keys(sample: Mapping[str, Any], tokens: int) -> None:
    for name, entries_for_one_document in ("seq_lengths", 1), ("cu_seq_lens_q", 2):
        if _numeric_shape(sample.get(name)) > (entries_for_one_document,):
            raise InputError(f"Its {name} says that it is a pack already. Pass one document in each sample.")
    read: tuple[str, ...] = (*_READ, "seq_lengths")
    if not np.any(np.asarray(sample.get("mm_token_type_ids", 0))):  # Zeros mark text, which is the default.
        read += ("mm_token_type_ids",)
    shifted = [name for name in _unread_keys(sample, tokens - 1, read) if "mask" in name or "weight" in name]
    if unread := _unread_keys(sample, tokens, read) + shifted:
        raise InputError(
            f"Its {unread[0]} has a value for each token, and the loss would not see it. Remove it, or if it says what "
            f"to train on, pass it as loss_weights, or set labels to {IGNORED} on the other tokens."
        )
