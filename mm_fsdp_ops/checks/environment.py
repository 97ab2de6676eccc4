"""What is installed here. Importing this module does not import torch."""

from __future__ import annotations

import importlib.metadata
import platform
from typing import TYPE_CHECKING

from mm_fsdp_ops import __version__

if TYPE_CHECKING:
    import torch

PACKAGES = (
    *("torch", "transformers", "numpy", "torch_npu", "flash-attn", "flash-attn-3", "flash-attn-4", "liger-kernel"),
    *("flash-linear-attention", "causal-conv1d", "accelerate", "peft", "trl", "verl", "veomni", "mindspeed"),
)


def versions() -> dict[str, str]:
    """Of the packages that bear on a result. None of them is imported."""
    found = {"mm_fsdp_ops": __version__, "python": platform.python_version()}
    for name in PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found


def describe_device(device: torch.device, backend: str = "auto") -> str:
    import torch

    if backend == "npu-emulated":
        return "Ascend EMULATOR on a CPU (its times say nothing about an NPU)"
    if device.type == "cpu":
        return (
            f"CPU ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()})"
        )
    name = torch.get_device_module(device).get_device_name(device)
    return f"{'NPU' if device.type == 'npu' else 'GPU'} ({name})"
