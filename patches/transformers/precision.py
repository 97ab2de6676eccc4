"""Which weights a transformers model keeps in fp32 when the rest has 16 bits."""

import importlib.util
import re
from typing import Any

import torch
from torch import nn

from mm_fsdp_ops.patches.transformers.structure import submodels

_MATCHES_ANYWHERE = importlib.util.find_spec("transformers.core_model_loading") is not None
"""In transformers 4, a pattern stands for whole parts of a name."""


def weights_kept_in_fp32(model: nn.Module, dtype: torch.dtype | None) -> set[nn.Parameter]:
    """The weights that `from_pretrained(dtype=dtype)` would not round, by the lists of the model's classes."""
    if dtype not in (torch.bfloat16, torch.float16):
        return set()
    return {
        weight
        for submodel in submodels(model)
        for name, weight in submodel.named_parameters()
        if weight.itemsize >= 4 and is_listed_as_fp32(submodel, name, dtype)
    }


def is_listed_as_fp32(model: Any, name: str, dtype: torch.dtype | None) -> bool:
    """Whether a transformers model lists this weight to stay in fp32. It lists more for fp16 than for bf16."""
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        patterns += model._keep_in_fp32_modules or ()
    for pattern in patterns:
        regex = pattern.replace("*", ".*")
        if re.search(regex if _MATCHES_ANYWHERE else rf"(^|\.){regex}($|\.)", without_peft_wrappers(name)):
            return True
    return False


def without_peft_wrappers(name: str) -> str:
    """A weight's name as it was before PEFT wrapped its model and its layer."""
    return re.sub(r"^base_model\.model\.|base_layer\.|original_module\.|modules_to_save\.[^.]+\.", "", name)
