"""A tokenised text sample as a row: its labels under any loss masks, and its positions."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.patches.transformers.refusals import first_position
from mm_fsdp_ops.patches.transformers.structure import MEDIA_NAMES
from mm_fsdp_ops.sequence.documents import IGNORED

LOSS_MASKS = ("assistant_masks", "completion_mask")
"""Each is 1 on the tokens that are to be predicted. They come from `apply_chat_template` and from TRL."""
_READ = ("input_ids", "labels", "attention_mask", "position_ids", "token_type_ids", *LOSS_MASKS)
_NO_EFFECT = ("special_tokens_mask", "offset_mapping", "length")
_first_positions: dict[tuple[type, int | None], int] = {}


def first_position_of(config: Any) -> int:
    """The position of a document's first token. Only models in the manner of BERT have to be built to learn it."""
    from transformers import MODEL_MAPPING, AutoModel

    if not hasattr(config, "type_vocab_size") or type(config) not in MODEL_MAPPING:
        return 0
    if (key := (type(config), config.pad_token_id)) not in _first_positions:
        with torch.device("meta"):
            model = AutoModel.from_config(copy.deepcopy(config), attn_implementation="eager")
        _first_positions[key] = first_position(model)
    return _first_positions[key]


def text_row(sample: Mapping[str, Any], first: int) -> dict[str, Tensor]:
    """One sample as a batch of its own, with no padding and with positions from `first`."""
    given = _per_token(sample)
    _refuse_the_unread(sample, len(given["input_ids"]))
    real = given.pop("attention_mask").bool() if "attention_mask" in given else slice(None)
    row = {name: x[real] for name, x in given.items()}
    positions = torch.arange(first, first + len(row["input_ids"]), device=row["input_ids"].device)
    if not torch.equal(row.setdefault("position_ids", positions), positions):
        raise InputError(f"Its position_ids do not count up from {first}. Pass one document in each sample.")
    if first and (row["input_ids"] == first - 1).any():
        raise InputError("It has padding tokens, which this model gives no position. Mark them in an attention_mask.")
    labels = row.get("labels", row["input_ids"]).clone()
    for name in (name for name in LOSS_MASKS if name in row):
        if not (mask := row.pop(name)).any() and len(mask):
            warn_once(f"A sample's {name} is all 0, so it has no targets. Check the chat template, and any truncation.")
        labels[mask == 0] = IGNORED
    labels[:1] = IGNORED  # The sample before must not predict it.
    return {name: x[None] for name, x in (row | {"labels": labels}).items()}


def unread_keys(sample: Mapping[str, Any], tokens: int, read: tuple[str, ...]) -> list[str]:
    """The keys that have a number for each token, and are neither in `read` nor known to have no effect."""
    shapes = {name: _numeric_shape(x) for name, x in sample.items() if tokens and name not in (*read, *_NO_EFFECT)}
    return [name for name, shape in shapes.items() if shape[:1] == (tokens,) or shape[:2] == (1, tokens)]


def _per_token(sample: Mapping[str, Any]) -> dict[str, Tensor]:
    if sample.get("input_ids") is None:
        raise InputError("It has no input_ids. Tokenise it first, with return_dict=True for apply_chat_template.")
    given = {name: _integers(sample[name], name) for name in _READ if sample.get(name) is not None}
    if len({len(x) for x in given.values()}) > 1:
        counts = ", ".join(f"{name} has {len(x)}" for name, x in given.items())
        raise InputError(f"Its values differ in length: {counts}. Pass a value for each token.")
    for name in "attention_mask", *LOSS_MASKS:
        if name in given and ((given[name] != 0) & (given[name] != 1)).any():
            raise InputError(f"Its {name} has values other than 0 and 1. Pass a plain mask.")
    return given


def _integers(value: Any, name: str) -> Tensor:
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


def _is_media(value: Any) -> bool:
    """Pixels and sounds have several axes, or come as a list of arrays. A file name or an id does not."""
    is_list = isinstance(value, (list, tuple)) and len(value) > 0
    return bool(_numeric_shape(value[0])) if is_list else len(_numeric_shape(value)) > 1


def _refuse_the_unread(sample: Mapping[str, Any], tokens: int) -> None:
    for name, value in sample.items():
        if MEDIA_NAMES.search(name) and _is_media(value):
            raise UnsupportedError(
                f"It has {name}, and only the Qwen vision-language models have their images packed. Pass text alone, "
                "or let the processor pad the samples into rows."
            )
    if _numeric_shape(sample.get("seq_lengths")) > (1,):
        raise InputError("Its seq_lengths says that it is a pack already. Pass one document in each sample.")
    if _numeric_shape(sample.get("cu_seq_lens_q")) > (2,):
        raise InputError("Its cu_seq_lens_q says that it is a pack already. Pass one document in each sample.")
    read: tuple[str, ...] = (*_READ, "seq_lengths")
    if not np.any(np.asarray(sample.get("mm_token_type_ids", 0))):  # Zeros mark text, which is the default.
        read += ("mm_token_type_ids",)
    shifted = [name for name in unread_keys(sample, tokens - 1, read) if "mask" in name or "weight" in name]
    if unread := unread_keys(sample, tokens, read) + shifted:
        raise InputError(
            f"Its {unread[0]} has a value for each token, and the loss would not see it. Remove it, or if it says what "
            f"to train on, set labels to {IGNORED} on the other tokens."
        )
