"""The image and video inputs of the Qwen vision-language models: checked against their placeholders, and positioned."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.patches.models.text_inputs import text_row
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.media import SECONDS

POSITIONED = (
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen4",
    "qwen4_moe",
    "qwen4_exp",
)
"""The model types that are shown to read `[4, rows, tokens]` positions, and to need only grids to make them."""


class Kind(NamedTuple):
    """The names of two inputs and of one config setting, for images or for videos."""

    pixels: str
    grids: str
    token: str


KINDS = (
    Kind("pixel_values", "image_grid_thw", "image_token_id"),
    Kind("pixel_values_videos", "video_grid_thw", "video_token_id"),
)


class Media(NamedTuple):
    """The images, or the videos, of a batch."""

    kind: Kind
    pixels: Tensor
    grids: np.ndarray
    """`[items, 3]`: frames, and a frame's height and width in patches."""
    tokens: np.ndarray
    """Where its placeholders are, in order."""
    documents: np.ndarray
    """The document that each image or video belongs to."""


def read_media(config: Any, ids: np.ndarray, offsets: np.ndarray, inputs: Mapping[str, Any]) -> list[Media]:
    """Check the inputs against their placeholders in `ids`, which holds all the documents, starting at `offsets`."""
    found = []
    merge_size = config.vision_config.spatial_merge_size
    for kind in KINDS:
        pixels = inputs.get(kind.pixels)
        tokens = np.flatnonzero(ids == getattr(config, kind.token))
        grids = _checked_grids(kind, pixels, inputs.get(kind.grids), config.vision_config)
        sizes = grids.prod(1) // merge_size**2
        if sizes.sum() != len(tokens):
            raise InputError(
                f"input_ids has {len(tokens)} placeholders ({kind.token}), but {kind.grids} needs {sizes.sum()}. Pass "
                f"{kind.pixels} and {kind.grids} as the processor made them, and do not truncate inside an image."
            )
        if pixels is None or not len(tokens):
            continue
        documents = np.searchsorted(offsets, tokens, "right") - 1
        firsts = np.cumsum(sizes) - sizes
        frame_ends = np.cumsum(np.repeat(sizes // grids[:, 0], grids[:, 0]))
        # Text may come only between frames, and a new document only between items.
        after_text = np.flatnonzero(np.diff(tokens) > 1) + 1
        in_new_document = np.flatnonzero(np.diff(documents) > 0) + 1
        stray = np.union1d(np.setdiff1d(after_text, frame_ends), np.setdiff1d(in_new_document, firsts))
        if len(stray):
            raise InputError(
                f"The placeholders break off after token {tokens[stray[0] - 1]}, inside an item of {kind.grids}. "
                "Give the grids in the order of their placeholders, and keep each image or video in one document."
            )
        found.append(Media(kind, pixels, grids, tokens, documents[firsts]))
    return found


def _checked_grids(kind: Kind, pixels: Any, grids: Any, vision: Any) -> np.ndarray:
    if pixels is None:
        return np.zeros((0, 3), np.int64)
    if not (isinstance(grids, Tensor) and grids.dim() == 2 and grids.shape[1] == 3 and not grids.is_floating_point()):
        raise InputError(f"{kind.pixels} needs {kind.grids}. Pass the processor's integer tensor, [items, 3].")
    values = grids.cpu().numpy().astype(np.int64)
    if (values < 1).any() or (values[:, 1:] % vision.spatial_merge_size).any():
        raise InputError(f"{kind.grids} needs positive sizes, and sides that divide by {vision.spatial_merge_size}.")
    wanted = int(values.prod(1).sum()), vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    if not isinstance(pixels, Tensor) or pixels.shape != wanted:
        given = tuple(pixels.shape) if isinstance(pixels, Tensor) else type(pixels).__name__
        raise InputError(
            f"{kind.pixels} is {given}, but {kind.grids} needs {wanted}. Pass both from one processor call."
        )
    return values


def four_row_positions(model: Any, ids: np.ndarray, offsets: np.ndarray, media: list[Media], seconds: Any) -> Tensor:
    """`[4, tokens]`: each document's text positions, and the rotary ones that the model gives it alone."""
    counted = np.arange(len(ids)) - np.repeat(offsets[:-1], np.diff(offsets))
    positions = torch.from_numpy(counted).repeat(4, 1)
    accepted = inspect.signature(model.get_rope_index).parameters
    types = np.zeros(len(ids), np.int64)
    for items in media:
        types[items.tokens] = KINDS.index(items.kind) + 1
    for document in sorted({document for items in media for document in items.documents.tolist()}):
        span = slice(offsets[document], offsets[document + 1])
        arguments = {"mm_token_type_ids": torch.tensor(types[None, span])}
        for items in media:
            is_inside = items.documents == document
            if is_inside.any():
                arguments[items.kind.grids] = torch.tensor(items.grids[is_inside])
                if items.kind is KINDS[1] and seconds is not None:
                    arguments[SECONDS] = torch.as_tensor(seconds).cpu()[is_inside]
        known = {name: value for name, value in arguments.items() if name in accepted}
        positions[1:, span] = model.get_rope_index(torch.tensor(ids[None, span]), **known)[0][:, 0]
    return positions


def rope_index_model(config: Any) -> Any | None:
    """A model with no weights that can still run `get_rope_index`, or None if the config is of another kind."""
    from transformers import MODEL_MAPPING

    if config.model_type not in POSITIONED or type(config) not in MODEL_MAPPING:
        return None
    model = object.__new__(MODEL_MAPPING[type(config)])
    vars(model)["config"] = config
    return model


def vision_row(sample: Mapping[str, Any], model: Any) -> dict[str, Tensor]:
    """One sample as a batch of its own, with `[4, 1, T]` positions."""
    visual_names = [name for kind in KINDS for name in (kind.pixels, kind.grids)]
    # The types of the tokens follow from the placeholders.
    read_here = (*visual_names, SECONDS, "mm_token_type_ids", "position_ids")
    row = text_row({name: value for name, value in sample.items() if name not in read_here}, 0, model.config)
    if "token_type_ids" in row and row.pop("token_type_ids").any():
        raise InputError("It has token_type_ids, which this model does not read. Remove them.")
    visuals = {name: torch.as_tensor(sample[name]) for name in visual_names if sample.get(name) is not None}
    ids = row["input_ids"][0].cpu().numpy()
    offsets = np.array([0, len(ids)])
    media = read_media(model.config, ids, offsets, visuals)
    if sample.get("labels") is None:
        for items in media:
            row["labels"][0, items.tokens] = IGNORED
    positions = four_row_positions(model, ids, offsets, media, sample.get(SECONDS))
    if sample.get("position_ids") is not None:
        given = torch.as_tensor(sample["position_ids"]).flatten().tolist()
        if given not in (rows.flatten().tolist() for rows in (positions, positions[0], positions[1:])):
            raise InputError("Its position_ids are not those of one document. Leave them out: they are made for you.")
    return row | visuals | {"position_ids": positions[:, None].to(row["input_ids"].device)}
