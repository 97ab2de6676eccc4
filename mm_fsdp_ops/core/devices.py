"""Finds the accelerator, if there is one."""

from __future__ import annotations

import logging
from typing import Any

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
