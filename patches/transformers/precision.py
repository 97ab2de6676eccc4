"""Which weights a transformers model keeps in fp32 when the rest has 16 bits."""

from __future__ import annotations

import importlib.util
import re
from typing import Any

import torch
from torch import nn

from mm_fsdp_ops.patches.transformers.structure import submodels

_MATCHES_ANYWHERE = importlib.util.find_spec("transformers.core_model_loading") is not None
"""In transformers 4, a pattern stands for whole parts of a name."""


def weights_kept_in_fp32(model: nn.Module, dtype: torch.dtype | None) -> set[nn.Parameter]:
    """Those that `from_pretrained(dtype=dtype)` would not round, by the lists that the model's classes declare."""
    kept: set[nn.Parameter] = set()
    for part in submodels(model) if dtype in (torch.bfloat16, torch.float16) else ():
        for pattern in fp32_patterns(part, dtype):
            kept.update(x for name, x in part.named_parameters() if x.itemsize >= 4 and _matches(pattern, name))
    return kept


def fp32_patterns(model: Any, dtype: torch.dtype | None) -> list[str]:
    """The names that one transformers model lists, for a dtype of 16 bits. It lists more for fp16 than for bf16."""
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        patterns += model._keep_in_fp32_modules or ()
    return patterns


def _matches(pattern: str, name: str) -> bool:
    """As transformers does it. An adapter's wrapper does not count as a part of the name."""
    pattern = pattern.replace("*", ".*")
    if not _MATCHES_ANYWHERE:
        pattern = rf"(^|\.){pattern}($|\.)"
    return re.search(pattern, name.replace(".base_layer.", ".")) is not None
