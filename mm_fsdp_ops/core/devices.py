"""Finds the accelerator, if there is one."""

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.log import log_once

COLLECTIVE_BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}


def import_torch_npu() -> Any:
    """Return torch_npu, or raise with what stands in the way."""
    try:
        import torch_npu
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            remedy = "Install the torch_npu that matches this torch, or use backend='npu-emulated' on the CPU."
        else:
            remedy = "Install the CANN release that matches torch_npu, and source its set_env.sh."
        raise UnsupportedError(f"torch_npu cannot be imported: {error}. {remedy}") from error
    if not torch_npu.npu.is_available():
        raise UnsupportedError("torch_npu finds no NPU. Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES.")
    return torch_npu


def default_device() -> torch.device:
    """Ascend, else CUDA, else the CPU. The NPU comes first because transfer_to_npu makes torch.cuda answer for it."""
    try:
        import_torch_npu()
    except UnsupportedError as error:
        absent = isinstance(error.__cause__, ModuleNotFoundError)
        log_once(logging.DEBUG if absent else logging.WARNING, f"No NPU is used. {error}")
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return torch.device("npu")


def same_device() -> Callable[[], None]:
    """For a new thread to call first. It would otherwise open device 0, on every rank."""
    runtime: Any = torch.get_device_module()
    if runtime is torch.cpu or not runtime.is_initialized():
        return lambda: None
    return functools.partial(runtime.set_device, runtime.current_device())


def sent_to(device: torch.device, values: np.ndarray | torch.Tensor) -> torch.Tensor:
    """These values on the device. A plain `to` would make the host wait for all the work that is queued there."""
    tensor = values if isinstance(values, torch.Tensor) else torch.from_numpy(values)
    if device.type not in ("npu", "cuda") or not tensor.is_cpu or tensor.requires_grad:
        return tensor.to(device)
    # Always a new buffer, since the caller may refill its own before the device has read it.
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def avoid_compiled_convolutions(device: torch.device) -> None:
    """While a 910B may use its internal formats, CANN compiles a convolution anew for each length of a row.

    Releases of torch_npu before 26.0.0 allow them by default. This forbids them, unless the user has chosen.
    """
    if device.type != "npu":
        return
    torch_npu = import_torch_npu()
    if not torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT"):
        torch_npu.npu.config.allow_internal_format = False
        # The next `ones_like` warns, once, that it cannot have an internal format, although it asks for none.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Cannot create tensor with inter")
            torch.ones_like(torch.empty(1, device=device))
