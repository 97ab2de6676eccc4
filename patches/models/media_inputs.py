"""Packs any processor's outputs. The tokens are joined, and each sample keeps its own media as they are."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.patches.models.text_inputs import (
    FILLINGS,
    TYPES,
    as_tensors,
    integers,
    media_keys,
    side_inputs,
    text_row,
    with_fillings,
)
from mm_fsdp_ops.patches.transformers.towers import placeholders_of
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.media import MEDIA_NAMES, MediaSample, PackedMedia

_INPUTS_FOR = {"image": "pixel|image|patch", "video": "video", "audio": "input_features|input_values|audio"}
_NOT_FOR_TOWERS = "labels", "position_ids", *FILLINGS
_MAIN_INPUTS = "pixel_values", "pixel_values_videos", "input_features", "input_values"


class MediaRow(NamedTuple):
    per_token: dict[str, Tensor]
    media: dict[str, Any]


def media_row(sample: Mapping[str, Any], config: Any) -> MediaRow:
    tokens = 0 if sample.get("input_ids") is None else len(integers(sample["input_ids"], "input_ids"))
    side, types = side_inputs(sample, tokens), [name for name in sample if name.endswith(TYPES)]
    text = {name: value for name, value in sample.items() if name not in (*side, *types)}
    row = text_row(text, 0, config)
    for name in types:
        if sample[name] is not None:
            row[name] = text_row(text | {TYPES: sample[name]}, 0, config)[TYPES]

    names, placeholders = media_keys({name: sample[name] for name in side}, config), placeholders_of(config)
    is_placeholder = torch.isin(row["input_ids"], torch.tensor(list(placeholders.values())))
    if names and not is_placeholder.any():
        raise InputError(f"It has {names[0]}, but no placeholder token. Pass the input_ids that its processor made.")
    for kind, token in placeholders.items():
        count = int((row["input_ids"] == token).sum())
        is_shared = list(placeholders.values()).count(token) > 1
        # A model that takes no images may call a video's frames pixel_values.
        inputs = "pixel|video" if kind == "video" and "image" not in placeholders else _INPUTS_FOR[kind]
        if count and not any(is_shared or re.search(inputs, name) for name in names):
            raise InputError(f"It has {count} placeholders, but no {kind}. Pass all that its processor made.")
    if sample.get("labels") is None:
        row["labels"][is_placeholder] = IGNORED
    media = {name: as_tensors(sample[name]) for name in side} if names else {}
    return MediaRow(row, {name: value for name, value in media.items() if value is not None})


def packed_with_media(rows: list[MediaRow], config: Any) -> dict[str, Any]:
    samples, start = [], 0
    for number, (per_token, media) in enumerate(rows):
        if media:
            tokens = {name: value for name, value in per_token.items() if name not in _NOT_FOR_TOWERS}
            samples.append(MediaSample(number, start, tokens | media))
        start += per_token["input_ids"].numel()

    parts = with_fillings([row.per_token for row in rows]) if start else [text_row({"input_ids": [0]}, 0, config)]
    batch: dict[str, Any] = {}
    for name in dict.fromkeys(name for part in parts for name in part):  # A sample without types is all text.
        batch[name] = torch.cat([part.get(name, torch.zeros_like(part["input_ids"])) for part in parts], 1)
    if samples:
        given = [name for sample in samples for name in sample.inputs if MEDIA_NAMES.search(name)]
        batch[next((name for name in (*_MAIN_INPUTS, *given) if name in given), _MAIN_INPUTS[0])] = PackedMedia(samples)
    return batch
