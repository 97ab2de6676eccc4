"""Train a vision-language model on packed images and text. Run it directly, or under torchrun.

The task is made up, so nothing is downloaded: say the colour of each picture. With no --model, the model is a small
random Qwen. Qwen's pictures are written out as patches here, and any other model's go through its processor.
"""

import argparse
import functools
import random
from collections.abc import Callable
from typing import Any

import torch
import training
import transformers
from launch import common_options, launch, positive

import mm_fsdp_ops as mm

COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0), "black": (0, 0, 0)}
FAMILIES = {"qwen3_vl": "Qwen3VLConfig", "qwen3_5": "Qwen3_5Config"}


def small_config(family: str) -> Any:
    """Tokens are bytes, and four more mark the pictures."""
    if not hasattr(transformers, FAMILIES[family]):
        raise mm.UnsupportedError(f"transformers {transformers.__version__} has no {family}. Install a newer one.")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    text = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_scaling": rope}
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    tower |= {"patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 64}
    if family == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    else:
        tower |= {"deepstack_visual_indexes": [0]}
    marks = {"vision_start_token_id": 256, "vision_end_token_id": 257, "image_token_id": 258, "video_token_id": 259}
    return getattr(transformers, FAMILIES[family])(text_config=text, vision_config=tower, **marks)


def sample(seed: int, config: Any, encode: Callable[[str], list[int]]) -> dict[str, torch.Tensor]:
    """What the model's processor would return for one conversation. With real data, call the processor instead."""
    rng, tower = random.Random(seed), config.vision_config
    if rng.random() < 0.25:
        return {"input_ids": torch.tensor([encode(f"The colours are {', '.join(COLOURS)}.")])}
    colour = rng.choice(list(COLOURS))
    height, width = rng.randint(1, 4), rng.randint(1, 4)
    grid = torch.tensor([[1, height * tower.spatial_merge_size, width * tower.spatial_merge_size]])
    patch = (2.0 * torch.tensor(COLOURS[colour]) - 1).repeat_interleave(tower.temporal_patch_size * tower.patch_size**2)
    noise = torch.randn(int(grid.prod()), len(patch), generator=torch.Generator().manual_seed(seed))
    picture = [config.vision_start_token_id, *[config.image_token_id] * (height * width), config.vision_end_token_id]
    ids = torch.tensor([encode("Look: ") + picture + encode(f" It is {colour}.")])
    return {"input_ids": ids, "pixel_values": patch + 0.3 * noise, "image_grid_thw": grid}


def chat_sample(seed: int, processor: Any) -> dict[str, torch.Tensor]:
    """One conversation, with labels on the answer alone."""
    from PIL import Image

    rng = random.Random(seed)
    colour = rng.choice(list(COLOURS))
    picture = Image.new("RGB", (32 * rng.randint(1, 4), 32 * rng.randint(1, 4)), colour)
    question = [{"type": "image", "image": picture}, {"type": "text", "text": "Which colour is it?"}]
    chat = [{"role": "user", "content": question}]
    answer = {"role": "assistant", "content": [{"type": "text", "text": f"It is {colour}."}]}

    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([*chat, answer], **options)
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True, **options)["input_ids"]
    labels = inputs["input_ids"].clone()
    labels[:, : prompt.shape[1]] = -100
    return {**inputs, "labels": labels}


def samples_for(name: str | None, config: Any) -> Callable[[int], dict[str, torch.Tensor]]:
    if name is None:
        return lambda seed: sample(seed, config, lambda text: list(text.encode()))
    if config.model_type.startswith(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5")):
        encode = functools.partial(training.tokenizer_of(name).encode, add_special_tokens=False)
        return lambda seed: sample(seed, config, encode)
    try:
        processor = transformers.AutoProcessor.from_pretrained(name)
    except Exception as error:  # For a missing file or package, the type depends on which it is.
        raise mm.InputError(f"Cannot load the processor of {name}. {error}") from error
    return lambda seed: chat_sample(seed, processor)


def main(options: argparse.Namespace) -> None:
    state, auto = training.start(options), transformers.AutoModelForImageTextToText
    if options.samples < state.dp_size:
        raise mm.InputError(f"--samples is {options.samples}. Pass at least one for each of {state.dp_size} replicas.")
    if options.model:
        model = training.load(options.model, auto, **training.sharding(options, state))
    else:
        model = auto.from_config(small_config(options.family), attn_implementation="flash_attention_2")
        mm.parallelize_model(model.train(), **training.sharding(options, state))
    sample_at = samples_for(options.model, model.config)

    def batches_at(step: int) -> list[dict[str, torch.Tensor]]:
        seeds = range(step * options.samples, (step + 1) * options.samples)[state.dp_rank :: state.dp_size]
        return [mm.pack_samples([sample_at(options.seed + seed) for seed in seeds], model.config)]

    job = {"model": options.model or options.family, "samples": options.samples}
    training.train(model, batches_at, options, job)


if __name__ == "__main__":
    parser = common_options(__doc__, steps=60, rate=1e-3)
    parser.add_argument("--model", help="a vision-language checkpoint, by hub name or folder")
    parser.add_argument("--family", choices=FAMILIES, default="qwen3_vl", help="of the small model (%(default)s)")
    parser.add_argument("--samples", type=positive, default=6, help="in a step, over all replicas (%(default)s)")
    launch(main, parser.parse_args())
