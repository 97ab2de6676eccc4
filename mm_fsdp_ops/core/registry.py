"""Which kernels a backend name stands for on each kind of device."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable

import torch

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.log import log_once, warn_once
from mm_fsdp_ops.core.settings import Settings
from mm_fsdp_ops.ops.attention.kernels import flash_attn, npu
from mm_fsdp_ops.ops.attention.kernels.blockwise import Blockwise
from mm_fsdp_ops.ops.attention.kernels.interface import Kernel, Problem
from mm_fsdp_ops.ops.attention.kernels.torch_cpu import CpuFlash
from mm_fsdp_ops.ops.attention.kernels.torch_cuda import TorchCuda

BACKENDS: dict[str, dict[str, Callable[[], list[Kernel]]]] = {
    "npu": {"npu": npu.load},
    "flash-attn": {"cuda": flash_attn.load},
    "torch": {"cpu": lambda: [CpuFlash()], "cuda": lambda: [TorchCuda()]},
    "npu-emulated": {"cpu": npu.load_emulated},
}
AUTO = {"npu": ("npu",), "cuda": ("flash-attn", "torch"), "cpu": ("torch",)}
FALLBACK = Blockwise()


def require_backend(backend: str) -> None:
    """Raise, with the reason and the remedy, unless this backend can run here."""
    if backend not in ("auto", *BACKENDS):
        raise InputError(f"Unknown backend {backend!r}. Choose auto, {', '.join(BACKENDS)}.")
    if backend not in ("auto", "torch"):
        (device_type,) = BACKENDS[backend]
        kernels_for(backend, device_type)
        if device_type == "cuda" and not torch.cuda.is_available():
            raise UnsupportedError(f"backend={backend!r} needs a CUDA GPU, and torch finds none. Use backend='auto'.")


@functools.cache
def kernels_for(backend: str, device_type: str) -> tuple[Kernel, ...]:
    """The fused kernels to try, best first."""
    if backend == "auto":
        kernels: list[Kernel] = []
        for name in AUTO.get(device_type, ()):
            try:
                kernels += kernels_for(name, device_type)
            except UnsupportedError as error:
                log_once(logging.INFO, f"backend='auto' passes over {name}. {error}")
        return tuple(kernels)
    if device_type in BACKENDS[backend]:
        return tuple(BACKENDS[backend][device_type]())
    if backend == "torch":
        return ()
    raise UnsupportedError(
        f"backend={backend!r} takes {' or '.join(BACKENDS[backend])} tensors, but these are on {device_type}. "
        "Move the model there, or use backend='auto'."
    )


def choose_kernel(settings: Settings, problem: Problem, unfused: str | None = None) -> tuple[Kernel, str | None]:
    """Return the first kernel that can run the problem, or the fallback and the reason for it.

    `unfused` names a feature of the call that no fused kernel takes.
    """
    gaps = []
    for kernel in kernels_for(settings.backend, problem.device.type):
        gap = kernel.gap(problem) or unfused
        if gap is None:
            return kernel, None
        gaps.append(f"{kernel.name} does not support {gap}")
    reason = "; ".join(gaps) or f"there is no fused kernel for {problem.device.type} tensors"
    if settings.strict:
        raise UnsupportedError(f"{reason}. Pass strict=False to run the exact, slower fallback.")
    warn_once(f"Attention runs on the exact, slower blockwise fallback: {reason}.")
    return FALLBACK, reason


def default_device() -> torch.device:
    """Ascend, else CUDA, else the CPU. The NPU comes first because transfer_to_npu makes torch.cuda answer for it."""
    try:
        npu.import_torch_npu()
    except UnsupportedError as error:
        absent = isinstance(error.__cause__, ModuleNotFoundError)
        log_once(logging.DEBUG if absent else logging.WARNING, f"No NPU is used. {error}")
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return torch.device("npu")


def device_for(backend: str) -> torch.device:
    """Where the commands run a backend."""
    require_backend(backend)
    device = default_device()
    return device if backend == "auto" or device.type in BACKENDS[backend] else torch.device("cpu")
