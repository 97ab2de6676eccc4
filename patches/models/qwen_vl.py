"""Qwen2.5-VL, Qwen3-VL and Qwen3.5 under packing, FSDP2 and context parallelism.

The model's forward runs as if there were no images. Before it, each rank runs the model's own tower on its share of the
frames, and the features go to the ranks that hold their placeholders, there to enter the language model.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.patching import Editor, Patch, locate
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.agreement import on_every_rank
from mm_fsdp_ops.patches.models.qwen_vl_inputs import KINDS, SECONDS, Media, four_row_positions, read_media
from mm_fsdp_ops.patches.transformers.hooks import CACHE_KEYS, HOOKS, VISION, Family, require_arguments, shard_of
from mm_fsdp_ops.sequence.cpu_copies import values_on_cpu
from mm_fsdp_ops.sequence.documents import tokens_of
from mm_fsdp_ops.sequence.fetch import Fetch
from mm_fsdp_ops.sequence.scope import SCOPE, Scope
from mm_fsdp_ops.sequence.selection import among_zeros
from mm_fsdp_ops.sequence.shard import Shard

DEEPSTACK = Family("qwen3_vl", "Qwen3VL"), Family("qwen3_vl_moe", "Qwen3VLMoe")
FAMILIES = (
    *DEEPSTACK,
    Family("qwen2_5_vl", "Qwen2_5_VL"),
    Family("qwen3_5", "Qwen3_5"),
    Family("qwen3_5_moe", "Qwen3_5Moe"),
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
    editor.set(HOOKS, (locate(family.path("Model")), VISION), _with_shared_tower)


class _Batch(NamedTuple):
    shard: Shard
    media: list[Media]
    positions: Tensor | None
    """The rotary positions of this rank's tokens, if the batch came without any."""


@contextmanager
def _with_shared_tower(model: Any, scope: Scope, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    state, tokens = parallel.current, tokens_of(arguments)
    if tokens is None:
        yield {}
        return

    batch: _Batch | None = None

    def read() -> bool:
        nonlocal batch
        _check_positions(scope, tokens)
        batch = _read(model, scope, arguments)
        return bool(batch and batch.media)

    # Ranks reduce the tower's gradients together, and FSDP2 gathers its weights, so all run it or none does.
    trains = model.training and torch.is_grad_enabled()
    is_gathered = any(isinstance(module, FSDPModule) for module in model.visual.modules())
    ranks_run_together = state is not None and not state.presharded and (trains or is_gathered)
    has_media = any(on_every_rank(read)) if ranks_run_together else read()
    if not has_media:
        yield {}
        return
    places, features = _features(model.visual, batch, tokens.device)
    is_placeholder = np.zeros(tokens.shape[:2], bool)
    is_placeholder.flat[places] = True
    index, mask = sent_to(tokens.device, places), sent_to(tokens.device, is_placeholder)

    @torch.compiler.disable
    def is_running() -> bool:
        return SCOPE.get() is scope

    def enter(language_model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not is_running():  # Another thread is in this model, with a batch of its own.
            return None
        embeds = kwargs["inputs_embeds"]
        main, *deepstack = (level.to(embeds.dtype) for level in features)
        placed = among_zeros(main, index, mask.numel()).view_as(embeds)
        changes: dict[str, Any] = {"inputs_embeds": torch.where(mask[..., None], placed, embeds)}
        if deepstack:
            changes.update(visual_pos_masks=mask, deepstack_visual_embeds=deepstack)
        return args, kwargs | changes

    changes: dict[str, Any] = {kind.pixels: None for kind in KINDS}
    if batch and batch.positions is not None:
        changes["position_ids"] = sent_to(tokens.device, batch.positions)
    with model.language_model.register_forward_pre_hook(enter, with_kwargs=True):
        yield changes


def _check_positions(scope: Scope, tokens: Tensor) -> None:
    positions, (rows, length) = scope.boundaries.positions, tokens.shape[:2]
    if positions is None:
        return
    shape = tuple(positions.shape)
    if shape[:-2] not in ((), (3,), (4,)) or shape[-2:] not in ((rows, length), (1, length)):
        raise InputError(
            f"position_ids is {shape}, but {scope.model} takes [4, {rows}, {length}]: the text positions, then time, "
            "height and width. pack_samples builds them."
        )


def _read(model: Any, scope: Scope, arguments: dict[str, Any]) -> _Batch | None:
    """None if the batch is unsharded and has no pixels, as when decoding."""
    shard, positions = scope.boundaries.shard, scope.boundaries.positions
    inputs = arguments | (shard.media if shard else {})
    if shard is None and all(inputs.get(kind.pixels) is None for kind in KINDS):
        return None
    if arguments.get("input_ids") is None:
        if all(inputs.get(kind.pixels) is None for kind in KINDS):
            return None
        raise UnsupportedError(f"{scope.model} finds its placeholders in input_ids. Pass those, not inputs_embeds.")
    whole_ids = arguments["input_ids"] if shard is None else shard.input_ids
    assert whole_ids is not None
    shard = shard_of(scope, arguments)
    ids = values_on_cpu(whole_ids).ravel()[shard.kept]
    media = read_media(model.config, ids, shard.plan.offsets, inputs)
    shape = arguments["input_ids"].shape
    # The model finds rotary positions only for whole rows, and only if it is given no positions at all.
    cached = any(cache is not None and cache.get_seq_length() for cache in map(arguments.get, CACHE_KEYS))
    needs_positions = scope.is_packed(shape[0]) if positions is None else positions.dim() != 3
    if not media or cached or not needs_positions:
        return _Batch(shard, media, None)
    mine = torch.zeros(4, shape.numel(), dtype=torch.long)
    whole = four_row_positions(model, ids, shard.plan.offsets, media, inputs.get(SECONDS))
    mine[:, shard.places] = whole[:, shard.held[shard.rank]]
    return _Batch(shard, media, mine.view(4, *shape))


def share_frames(patches: np.ndarray, ranks: int) -> np.ndarray:
    """A rank for each frame: the largest frame left goes to the rank with the fewest patches."""
    owners, loads = np.empty(len(patches), np.int64), [(0, rank) for rank in range(ranks)]
    for frame in np.argsort(-patches, kind="stable"):
        load, owners[frame] = loads[0]
        heapq.heapreplace(loads, (load + int(patches[frame]), loads[0][1]))
    return owners


def _features(tower: Any, batch: _Batch | None, device: torch.device) -> tuple[np.ndarray, list[Tensor]]:
    """Where this rank's placeholders are, and their features: the main ones, then each deepstack level's."""
    if batch is None or not batch.media:
        return np.zeros(0, np.int64), [level[:0] for level in _encode(tower, [], [], device)]
    shard, media, _ = batch
    # A tower attends within a frame and no further, so a video's frames may go to different ranks.
    sides, frames = [], []
    for kind in media:
        sides.append(np.repeat(kind.grids[:, 1:], kind.grids[:, 0], 0))
        frames += kind.pixels.split(sides[-1].prod(1).tolist())
    grids = np.concatenate(sides)
    owners = share_frames(grids.prod(1), len(shard.held))
    mine = np.flatnonzero(owners == shard.rank)
    levels = _encode(tower, [frames[frame] for frame in mine], grids[mine].tolist(), device)

    feature_of = np.full(shard.plan.offsets[-1], -1)
    placeholders = np.concatenate([kind.tokens for kind in media])
    feature_of[placeholders] = np.arange(len(placeholders))
    maker = np.repeat(owners, grids.prod(1) // tower.config.spatial_merge_size**2)
    wanted = [feature_of[tokens] for tokens in shard.held]
    made = [np.flatnonzero(maker == rank) for rank in range(len(wanted))]
    fetch = Fetch(made, [of_rank[of_rank >= 0] for of_rank in wanted], shard.group, device)
    features = fetch(torch.stack(levels, 1))
    return shard.places[wanted[shard.rank] >= 0], list(features.unbind(1))


def _encode(tower: Any, frames: list[Tensor], sides: list[list[int]], device: torch.device) -> list[Tensor]:
    """With no frames, run the smallest blank one. Nothing reads its features, so its gradient is exactly zero."""
    config = tower.config
    if not frames:
        sides = [[config.spatial_merge_size] * 2]
        frames = [torch.zeros(sides[0][0] ** 2, config.in_channels * config.temporal_patch_size * config.patch_size**2)]
    grids = torch.tensor([[1, *side] for side in sides], device=device)
    output = tower(torch.cat(frames).to(device, tower.dtype), grid_thw=grids)
    if isinstance(output, dict):
        return [output["pooler_output"], *(output.get("deepstack_features") or ())]
    return [output] if isinstance(output, Tensor) else [output[0], *output[1]]  # transformers 4
