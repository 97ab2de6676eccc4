"""The tiny random models that `verify` trains, one for each kind of layer, and their samples."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from mm_fsdp_ops.sequence.documents import IGNORED

LENGTHS = (37, 5, 83, 1, 18)
IMAGES = ((4, 4), (2, 6))
"""Their sides in patches. Both are in the last document, so that a rank encodes an image and holds none of it."""
TOKENS = {"image_token_id": 128, "video_token_id": 129, "vision_start_token_id": 130, "vision_end_token_id": 131}
TEXT = {"vocab_size": 128, "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
Sample = dict[str, Tensor]


def text_samples(model: Any, vocabulary: int = 10000) -> list[Sample]:
    """Special tokens come late, so only the first of the vocabulary occur."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = min(model.get_input_embeddings().num_embeddings, vocabulary)
    documents = (torch.randint(3, vocabulary, (1, n), generator=generator) for n in LENGTHS)
    return [{"input_ids": ids, "labels": ids} for ids in documents]


class Subject(NamedTuple):
    """A model to check."""

    load: Callable[[str], Any]
    """Gives the same fp32 weights under any `attn_implementation`."""
    samples: Callable[[Any], list[Sample]] = text_samples
    """Given the model, what a processor would make of each document, with labels."""


def subjects(on_device: bool) -> dict[str, Subject]:
    """Images and recurrences rest on many of torch's operators, which differ on a device or its emulator."""
    found = {"tiny Qwen3": Subject(_qwen3)}
    if on_device and hasattr(transformers, "Qwen3VLForConditionalGeneration"):
        found["tiny Qwen3-VL"] = Subject(_qwen3_vl, _samples_with_images)
    for name, model in ("Qwen3.5", "Qwen3_5ForCausalLM"), ("Qwen3-Next", "Qwen3NextForCausalLM"):
        if on_device and hasattr(transformers, model):  # They have the same delta net, so one will do.
            return found | {f"tiny {name}": Subject(functools.partial(_delta_net, model))}
    return found


def _build(name: str, implementation: str, **settings: Any) -> Any:
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    return model_class._from_config(model_class.config_class(**settings), attn_implementation=implementation)


def _text(heads: int, kv_heads: int) -> dict[str, Any]:
    return TEXT | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "initializer_range": 0.1}


def _qwen3(implementation: str) -> Any:
    """Has grouped heads that no small Ulysses size divides, and one layer of two under a window."""
    window = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
    return _build("Qwen3ForCausalLM", implementation, **_text(9, 3), **window)


def _delta_net(name: str, implementation: str) -> Any:
    """Has no experts, since rounding may change their routing."""
    layers = {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    widths = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    return _build(name, implementation, **_text(4, 2), **layers, **heads, **widths)


def _qwen3_vl(implementation: str) -> Any:
    rope = {"rope_type": "default", "mrope_section": [6, 5, 5]}
    text = _text(4, 2) | {"vocab_size": max(TOKENS.values()) + 1, "rope_scaling": rope}
    tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "patch_size": 2}
    tower |= {"out_hidden_size": TEXT["hidden_size"], "num_position_embeddings": 16}
    vision = {**tower, "deepstack_visual_indexes": [0], "initializer_range": 0.1}
    return _build("Qwen3VLForConditionalGeneration", implementation, text_config=text, vision_config=vision, **TOKENS)


def _samples_with_images(model: Any) -> list[Sample]:
    *samples, last = text_samples(model, min(TOKENS.values()))
    config, tower, ids = model.config, model.config.vision_config, last["input_ids"][0].tolist()
    for height, width in IMAGES:
        placeholders = [config.image_token_id] * (height * width // tower.spatial_merge_size**2)
        ids[-3:-3] = config.vision_start_token_id, *placeholders, config.vision_end_token_id
    tokens, grids = torch.tensor([ids]), torch.tensor([[1, *sides] for sides in IMAGES])
    shape = int(grids.prod(1).sum()), tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
    is_image = tokens == config.image_token_id
    last = {"input_ids": tokens, "labels": tokens.masked_fill(is_image, IGNORED), "image_grid_thw": grids}
    last["pixel_values"] = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        last["mm_token_type_ids"] = is_image.long()
    return [*samples, last]
