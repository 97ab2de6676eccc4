"""The part of `doctor` that imports torch. It runs in a process of its own, which a broken library may take down.

python -m mm_fsdp_ops.checks.probe BACKEND prints one line of JSON.
"""

import json
import pkgutil
import sys
from typing import Any

import torch
import torch.distributed as dist

import mm_fsdp_ops as mm
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.core import allocator
from mm_fsdp_ops.core.devices import COLLECTIVE_BACKENDS, default_device
from mm_fsdp_ops.ops import REGISTRY
from mm_fsdp_ops.ops.attention.context.mindspeed_ring import load_mindspeed_ring


def obstacle(attempt: Any, *arguments: Any) -> str | None:
    try:
        attempt(*arguments)
    except mm.MMError as error:
        return str(error)
    except (ImportError, OSError, RuntimeError) as error:  # transformers imports torch_npu wherever it is installed.
        return f"A library does not load: {type(error).__name__}: {error}. Mend or uninstall it."
    return None


def allocator_on(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    ours = f"unset, so init_parallel_state chooses {allocator.EXPANDABLE} unless vLLM or SGLang is imported"
    return allocator.users_setting(device.type) or ours


def probe(requested: str) -> dict[str, Any]:
    obstacles = {name: obstacle(REGISTRY.require_backend, name) for name in REGISTRY.backends()}
    device = default_device() if obstacles.get(requested) else REGISTRY.device_for(requested)
    features = []
    for operator in () if obstacles.get(requested) else REGISTRY.operators:
        for feature in pkgutil.resolve_name(operator.features)(requested, device):
            features.append({"operator": operator.name, **feature._asdict()})
    effective = features[0]["backend"] if features else None  # The backend of plain attention.
    collective = COLLECTIVE_BACKENDS[device.type]
    has_collective = dist.is_available() and dist.is_backend_available(collective)
    return {
        "device": describe_device(device),
        "device_count": torch.get_device_module(device).device_count(),
        "allocator": allocator_on(device),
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
