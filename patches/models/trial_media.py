"""Makes up a small image or sound for a model that comes without its processor.

It tries the layouts that processors commonly use, until the model's own feature method takes one. Training never
depends on this: it serves `check_model`, `fit` and the tests.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mm_fsdp_ops.patches.models.text_inputs import TYPES
from mm_fsdp_ops.patches.transformers.towers import media_tokens_of, placeholders_of

Inputs = dict[str, Tensor]
TOKEN_TYPES = {"image": 1, "audio": 3}
"""The kinds that can be made up, with the numbers by which processors mark their tokens."""


def trial_samples(host: Any, kind: str, size: int = 1) -> Iterator[Inputs]:
    """Each has a little text round its placeholders. The first is nearly always one that the model takes."""
    if kind not in placeholders_of(host.config) or not hasattr(host, f"get_{kind}_features"):
        return
    takes = inspect.signature(host.forward).parameters
    for layout in (_images if kind == "image" else _sounds)(host.config, takes, size):
        media = {name: value for name, value in layout.items() if name in takes}
        try:
            features = features_of(host, kind, media)
        except Exception:  # A tower may raise anything at a layout that is not its own.
            continue
        count = sum(tensor.numel() for tensor in tree_leaves(features)) // host.config.get_text_config().hidden_size
        if count:
            yield _text_round(host.config, takes, kind, count) | media


def features_of(host: Any, kind: str, inputs: Inputs) -> Any:
    method, table = getattr(host, f"get_{kind}_features"), host.get_input_embeddings().weight
    known = inspect.signature(method).parameters
    (main,) = (value for value in inputs.values() if value.is_floating_point())
    others = {name: value.to(table.device) for name, value in inputs.items() if name in known and value is not main}
    output = method(main.to(table), **others)
    if not isinstance(output, dict):
        return output
    return output["last_hidden_state"] if output.get("pooler_output") is None else output["pooler_output"]


def setting_of(config: Any, *names: str, default: Any = None) -> Any:
    """The first of these that is set. Of a height and a width, it is the height."""
    value = next((getattr(config, name) for name in names if getattr(config, name, None)), default)
    return value[0] if isinstance(value, list | tuple) else value


def _images(config: Any, takes: Collection[str], size: int) -> Iterator[Inputs]:
    tower = setting_of(config, "vision_config", default=config)
    patch = setting_of(tower, "patch_size", default=16)
    merge = setting_of(tower, "spatial_merge_size", "merge_kernel_size", "merge_size", "pooling_kernel_size", default=2)
    height, width = 2 * merge, size * merge
    patches = height * width
    if "image_grid_thw" in takes:
        frames = setting_of(tower, "temporal_patch_size", "patch_temporal", default=1)
        grid = {"image_grid_thw": torch.tensor([[1, height, width]]), "image_merge_sizes": torch.tensor([merge])}
        for shape in (3 * frames * patch**2,), (3 * patch**2,), (3, patch, patch):
            yield grid | {"pixel_values": torch.randn(patches, *shape)}
    if "image_position_ids" in takes or "spatial_shapes" in takes:
        places = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)[None]
        sides = {"image_position_ids": places, "spatial_shapes": torch.tensor([[height, width]])}
        sides["pixel_attention_mask"] = torch.ones(1, patches, dtype=torch.long)
        for values in 3 * patch**2, 3 * (merge * patch) ** 2:
            yield sides | {"pixel_values": torch.rand(1, patches, values)}
    if "target_sizes" in takes:
        yield {"pixel_values": torch.randn(1, 3, patch, 64 * patch), "target_sizes": torch.tensor([[8, 8]])}

    side = setting_of(tower, "image_size", default=4 * patch)
    for tiles in (size,), (1, size), (1, 2):
        pixels = {"pixel_values": torch.randn(*tiles, 3, side, side)}
        yield pixels
        yield pixels | {"image_sizes": torch.tensor([[side, side]] * tiles[0])}


def _sounds(config: Any, takes: Collection[str], size: int) -> Iterator[Inputs]:
    tower = setting_of(config, "audio_config", "encoder_config", default=config)
    bins = setting_of(tower, "num_mel_bins", "input_feat_size", "input_dim", default=128)
    for length in 100 * size, 2 * setting_of(tower, "max_source_positions", default=48):
        for shape, dtype in ((bins, length), torch.long), ((length, bins), torch.bool):
            masks = dict.fromkeys(["feature_attention_mask", "input_features_mask"], torch.ones(1, length, dtype=dtype))
            yield masks | {"input_features": torch.randn(1, *shape)}


def _text_round(config: Any, takes: Collection[str], kind: str, count: int) -> Inputs:
    def marker(*names: str) -> list[int]:
        return [token] if (token := setting_of(config, *names)) else []

    words = [token for token in range(3 + count % 5, 40) if token not in media_tokens_of(config)]
    placeholder, start = placeholders_of(config)[kind], marker(f"{kind}_start_token_id", "vision_start_token_id")
    before = [] if TYPES in takes else words[:3]  # In PaliGemma, the tokens of one such type must lie together.
    ids = torch.tensor([before + start + [placeholder] * count + marker(f"{kind}_end_token_id") + words[3:9]])
    return {"input_ids": ids} | {
        name: (ids == placeholder) * TOKEN_TYPES[kind] for name in takes if name.endswith(TYPES)
    }
