"""The part of `doctor` that imports torch. It runs in a process of its own, which a broken library may take down.

python -m mm_fsdp_ops.checks.probe BACKEND prints one line of JSON.
"""

from __future__ import annotations

import json
import sys
from typing import Any

import torch
import torch.distributed as dist

import mm_fsdp_ops as mm
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.core.registry import BACKENDS, choose_kernel, default_device, device_for, require_backend
from mm_fsdp_ops.core.settings import Settings
from mm_fsdp_ops.distributed.meshes import COLLECTIVE_BACKENDS
from mm_fsdp_ops.ops.attention.context.mindspeed_ring import load_mindspeed_ring
from mm_fsdp_ops.ops.attention.kernels.interface import Band, Problem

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


def obstacle(attempt: Any, *arguments: Any) -> str | None:
    try:
        attempt(*arguments)
    except mm.MMError as error:
        return str(error)
    except (ImportError, OSError, RuntimeError) as error:  # transformers imports torch_npu wherever it is installed.
        return f"A library does not load: {type(error).__name__}: {error}. Mend or uninstall it."
    return None


def feature(name: str, backend: str, device: torch.device) -> dict[str, Any]:
    problem = Problem(device, torch.bfloat16, 32, 128, 128, 4096)._replace(**FEATURES[name])
    kernel, gap = choose_kernel(Settings(backend), problem, name if name == "position bias" else None)
    note = "applied exactly, after the kernel" if name == "sinks" and not kernel.has_sinks(device) else None
    note = f"{gap}. Exact but slower; strict=True refuses it." if gap else note
    return {"name": name, "available": gap is None, "backend": kernel.backend, "effective": kernel.name, "note": note}


def probe(requested: str) -> dict[str, Any]:
    obstacles = {name: obstacle(require_backend, name) for name in BACKENDS}
    device = default_device() if obstacles.get(requested) else device_for(requested)
    features = [] if obstacles.get(requested) else [feature(name, requested, device) for name in FEATURES]
    effective = features[0]["backend"] if features else None
    collective = COLLECTIVE_BACKENDS[device.type]
    has_collective = dist.is_available() and dist.is_backend_available(collective)
    return {
        "device": describe_device(device),
        "device_count": torch.get_device_module(device).device_count(),
        "backends": [
            {"name": x, "requested": x == requested, "available": not why, "effective": x == effective, "note": why}
            for x, why in obstacles.items()
        ],
        "features": features,
        "patch": obstacle(lambda: mm.apply_transformers_attention_patch().undo()),
        "collectives": None if has_collective else f"This torch has no {collective}. Install a build with it.",
        "mindspeed_ring": obstacle(load_mindspeed_ring),
    }


if __name__ == "__main__":
    print(f"\n{json.dumps(probe(sys.argv[1]))}")
