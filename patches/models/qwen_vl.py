"""The Qwen vision-language models, whose videos can be split by frames. `media.py` shares those out."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.patching import Editor, Patch, locate
from mm_fsdp_ops.patches.models.media import Batch, Item, Ranks, require_compared_media, with_shared_towers
from mm_fsdp_ops.patches.models.qwen_vl_inputs import KINDS, SECONDS, Media, four_row_positions, read_media
from mm_fsdp_ops.patches.transformers.hooks import (
    CACHE_KEYS,
    HOOKS,
    VISION,
    Family,
    require_arguments,
    shard_of,
)
from mm_fsdp_ops.sequence.cpu_copies import values_on_cpu
from mm_fsdp_ops.sequence.scope import Scope
from mm_fsdp_ops.sequence.shard import Shard

DEEPSTACK = Family("qwen3_vl", "Qwen3VL"), Family("qwen3_vl_moe", "Qwen3VLMoe")
FAMILIES = (
    *DEEPSTACK,
    Family("qwen2_vl", "Qwen2VL"),
    Family("qwen2_5_vl", "Qwen2_5_VL"),
    Family("qwen3_5", "Qwen3_5"),
    Family("qwen3_5_moe", "Qwen3_5Moe"),
    Family("qwen4", "Qwen4"),
    Family("qwen4_moe", "Qwen4Moe"),
    Family("qwen4_exp", "Qwen4Exp"),
)


def patches() -> list[Patch]:
    return [patch for family in FAMILIES for patch in family.patch(VISION, _install)]


def _install(editor: Editor, family: Family) -> None:
    needs = {
        "Model.forward": " ".join(name for kind in KINDS for name in kind[:2]),
        "Model.get_rope_index": "input_ids image_grid_thw video_grid_thw",
        "TextModel.forward": "inputs_embeds" + " visual_pos_masks deepstack_visual_embeds" * (family in DEEPSTACK),
    }
    for target, names in needs.items():
        require_arguments(locate(family.path(target)), family.path(target), names)
    editor.set(HOOKS, (locate(family.path("Model")), VISION), _with_frames)


def _with_frames(model: Any, scope: Scope, arguments: dict[str, Any]) -> AbstractContextManager[Any]:
    return with_shared_towers(model, scope, arguments, _Frames(model, scope, arguments))


class _Frames:
    """A tower attends within a frame and no further, so a video's frames may go to different ranks."""

    def __init__(self, model: Any, scope: Scope, arguments: dict[str, Any]) -> None:
        self._model, self._scope, self._arguments = model, scope, arguments
        self._positions: Tensor | None = None
        """The rotary positions of this rank's tokens, if the batch came without any."""

    def read(self) -> Batch:
        model, scope, arguments = self._model, self._scope, self._arguments
        _check_positions(scope)
        shard, positions = scope.boundaries.shard, scope.boundaries.positions
        inputs = arguments | (shard.whole_batch if shard else {})
        names = [kind.pixels for kind in KINDS if inputs.get(kind.pixels) is not None]
        if not names and (shard is None or arguments.get("input_ids") is None):  # As when decoding.
            return Batch(shard)
        if arguments.get("input_ids") is None:
            raise UnsupportedError(f"{scope.model} finds its placeholders in input_ids. Pass those, not inputs_embeds.")
        shard = shard_of(scope, arguments)
        ids = values_on_cpu(inputs["input_ids"]).ravel()[shard.real]
        media = read_media(model.config, ids, shard.offsets, inputs)

        # The model finds rotary positions only for whole rows, and only if it is given no positions at all.
        shape = arguments["input_ids"].shape
        cached = any(cache is not None and cache.get_seq_length() for cache in map(arguments.get, CACHE_KEYS))
        if media and not cached and (scope.is_packed(shape[0]) if positions is None else positions.dim() != 3):
            mine = torch.zeros(4, shape.numel(), dtype=torch.long)
            whole = four_row_positions(model, ids, shard.offsets, media, inputs.get(SECONDS))
            mine[:, shard.places] = whole[:, np.searchsorted(shard.real, shard.kept[shard.held[shard.rank]])]
            self._positions = sent_to(arguments["input_ids"].device, mine.view(4, *shape))
        frames = [frame for kind in media for frame in self._frames_of(kind, shard)]
        if shard.tree is not None:  # A frame in a shared prefix is encoded once.
            is_computed = np.isin(np.arange(shard.shape[0] * shard.shape[1]), shard.kept)
            require_compared_media(shard, frames)
            frames = [frame for frame in frames if is_computed[frame.tokens].any()]
        return Batch(shard, frames, names)

    def _frames_of(self, media: Media, shard: Shard) -> Iterator[Item]:
        sides = np.repeat(media.grids[:, 1:], media.grids[:, 0], 0)
        rows = sides.prod(1) // self._model.visual.config.spatial_merge_size**2
        tokens = np.split(shard.real[media.tokens], np.cumsum(rows)[:-1])
        for pixels, side, places in zip(media.pixels.split(sides.prod(1).tolist()), sides, tokens, strict=True):
            yield Item(_Frame(pixels, side.tolist()), places)

    def encode(self, inputs: list[_Frame], ranks: Ranks, readers: list[list[int]], device: torch.device) -> Tensor:
        """Each rank calls the tower just once, so FSDP2 may gather its layers one by one."""
        return torch.stack(_encode(self._model.visual, inputs, device), 1)

    def language_model_arguments(self) -> dict[str, Any]:
        return {} if self._positions is None else {"position_ids": self._positions}


class _Frame(NamedTuple):
    pixels: Tensor
    sides: list[int]

    def __reduce__(self) -> Any:
        return _Frame, (self.pixels.to("cpu", copy=True), self.sides)  # A view would take all the batch's pixels along.


def _check_positions(scope: Scope) -> None:
    positions = scope.boundaries.positions
    if positions is None or scope.shape is None:
        return
    rows, length = scope.shape
    shape = tuple(positions.shape)
    if shape[:-2] not in ((), (3,), (4,)) or shape[-2:] not in ((rows, length), (1, length)):
        raise InputError(
            f"position_ids is {shape}, but {scope.model} takes [4, {rows}, {length}]: the text positions, then time, "
            "height and width. pack_samples builds them."
        )


def _encode(tower: Any, frames: list[_Frame], device: torch.device) -> list[Tensor]:
    """With no frames, run the smallest blank one. Nothing reads its features, so its gradient is exactly zero."""
    config = tower.config
    if not frames:
        side, values = config.spatial_merge_size, config.in_channels * config.temporal_patch_size * config.patch_size**2
        frames = [_Frame(torch.zeros(side**2, values), [side, side])]
    grids = torch.tensor([[1, *frame.sides] for frame in frames], device=device)
    output = tower(torch.cat([sent_to(device, frame.pixels) for frame in frames]).to(tower.dtype), grid_thw=grids)
    if isinstance(output, dict):
        return [output["pooler_output"], *(output.get("deepstack_features") or ())]
    return [output] if isinstance(output, Tensor) else [output[0], *output[1]]  # transformers 4
