"""Facts about the structure of transformers' models."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_TOWER_SETTINGS = ("patch_size", "num_mel_bins")


def is_stock_tower(attention: object) -> bool:
    """Whether this layer is in one of transformers' own vision or audio encoders, which never shard their input."""
    config = getattr(attention, "config", None)
    return type(attention).__module__.startswith("transformers.") and any(hasattr(config, x) for x in _TOWER_SETTINGS)


def submodels(model: nn.Module) -> Iterator[Any]:
    """The transformers models in `model`, which may be one itself or a wrapper such as PEFT's."""
    from transformers import PreTrainedModel

    return (module for module in model.modules() if isinstance(module, PreTrainedModel))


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
