"""Attention's rows in `doctor`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from mm_fsdp_ops.core.settings import Settings
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Band
from mm_fsdp_ops.ops.attention.routing import choose_kernel
from mm_fsdp_ops.ops.verification import Feature

FEATURES: dict[str, dict[str, Any]] = {
    "dense, packed and padded": {},
    "sliding window": {"band": Band(127, 0)},
    "sinks": {},
    "narrower V": {"head_dim": 192},
    "dropout": {"dropout": True},
    "softcap": {"softcap": True},
    "4-D boolean mask": {"mask": torch.bool},
    "4-D additive mask": {"mask": torch.float32},
    "position bias": {},
    "float32": {"dtype": torch.float32},
}


def features(backend: str, device: torch.device) -> Iterator[Feature]:
    plain = AttentionSpec(device, torch.bfloat16, heads=32, kv_heads=8, head_dim=128, value_dim=128, longest=4096)
    for name, changes in FEATURES.items():
        unfused = name if name == "position bias" else None
        kernel, gap = choose_kernel(Settings(backend), plain._replace(**changes), unfused)
        note = "applied exactly, after the kernel" if name == "sinks" and not kernel.has_sinks(device) else None
        note = f"{gap}. Exact but slower; strict=True refuses it." if gap else note
        yield Feature(name, gap is None, kernel.backend, kernel.name, note)
