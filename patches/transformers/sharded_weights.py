"""What a transformers model needs once FSDP2 holds its weights."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.distributed.agreement import of_every_rank
from mm_fsdp_ops.patches.transformers.structure import submodels
from mm_fsdp_ops.patches.transformers.towers import host_in

_TOWER_INPUTS = re.compile("pixel_values|input_features|input_values|audio_values|image_patches|^images$")


def touch_unused_experts(model: nn.Module) -> None:
    """Give a zero gradient to each expert that a rank's tokens miss.

    transformers 4 keeps experts in a list and skips idle ones, and FSDP2 then reduces different weights on each rank.
    """
    for module in model.modules():
        if isinstance(getattr(module, "experts", None), nn.ModuleList):
            module.register_forward_hook(_add_zero_of_experts)


def _add_zero_of_experts(block: Any, inputs: Any, output: Any) -> Any:
    zero = sum(weight.flatten()[:0].sum() for weight in block.experts.parameters() if weight.requires_grad)
    return output + zero if isinstance(output, Tensor) else (output[0] + zero, *output[1:])


def guard(model: nn.Module, replicas: int) -> None:
    """Call this on the sharded model."""
    parts = list(submodels(model))
    for part in parts:
        vars(part)["resize_token_embeddings"] = functools.partial(_resize, part, part.resize_token_embeddings)
    if not parts:
        return
    towers = any(_TOWER_INPUTS.search(part.main_input_name) or part.config is not parts[0].config for part in parts)
    if replicas > 1 and towers and host_in(model) is None:
        model.register_forward_pre_hook(_require_same_towers, with_kwargs=True, prepend=True)


def _resize(model: Any, resize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    asked = inspect.signature(resize).bind(*args, **kwargs).arguments
    size = len(model.get_input_embeddings().weight)
    if asked.get("new_num_tokens") not in (None, size) or size % (asked.get("pad_to_multiple_of") or 1):
        raise InputError(
            f"The embeddings of {type(model).__name__} are sharded. Call resize_token_embeddings before "
            "parallelize_model."
        )
    return resize()


@torch.compiler.disable
def _require_same_towers(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """A tower runs only if it has input, and all ranks must gather its weights together."""
    given = sorted(name for name, value in kwargs.items() if value is not None and _TOWER_INPUTS.search(name))
    if any(of_another_rank != given for of_another_rank in of_every_rank(given)):
        raise UnsupportedError(
            f"Only some ranks have images or audio in this batch (this one has {', '.join(given) or 'none'}), but "
            f"FSDP2 needs all ranks to run the towers of {type(model).__name__} together. Give every replica's batch "
            "the same kinds of input."
        )
