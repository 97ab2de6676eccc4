"""A kernel of a tokenwise operator, and the choice among them."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mm_fsdp_ops import emulator
from mm_fsdp_ops.core import settings
from mm_fsdp_ops.core.devices import import_torch_npu
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.core.registry import EMULATED, Operator
from mm_fsdp_ops.ops.first_order import refuse_create_graph
from mm_fsdp_ops.ops.tokenwise import LIGER

DTYPES = torch.float32, torch.bfloat16, torch.float16
"""Every kernel takes these."""
LIGER_WIDTH = 65536
"""Liger's kernels hold a whole row in one block."""
INT32_ELEMENTS = 2**31
"""Some CUDA kernels compute offsets in 32 bits."""


class Kernel(NamedTuple):
    backend: str
    name: str
    run: Callable[..., Tensor]
    """It is differentiable, and its result has the dtype of its first argument, which is not empty."""
    gap: Callable[..., str | None] | None = None
    """For a kernel with limits. It takes the arguments of `run`, and names the limit that they pass, if any."""


def first_able(operator: Operator, backend: str, device_type: str, *arguments: Any) -> Kernel | str:
    """The best kernel for these arguments, or why there is none."""
    gaps = []
    for kernel in operator.kernels_for(backend, device_type):
        gap = kernel.gap(*arguments) if kernel.gap else None
        if gap is None:
            return kernel
        gaps.append(gap)
    return "; ".join(gaps) or f"backend={backend!r} has no kernel on {device_type}"


def run(operator: Operator, x: Tensor, *arguments: Any) -> Tensor | None:
    """The result under the active settings, or None if the caller has to take the stock path."""
    found = first_able(operator, (settings.active or settings.DEFAULTS).backend, x.device.type, x, *arguments)
    if isinstance(found, str):
        leave_to_stock(operator.name, found)
        return None
    return found.run(x, *arguments)


def leave_to_stock(name: str, reason: str) -> None:
    """Warn, or under `strict` raise."""
    if (settings.active or settings.DEFAULTS).strict:
        raise UnsupportedError(f"{name} cannot run fused: {reason}. Pass strict=False to run the model's own code.")
    warn_once(f"{name} runs the model's own code, which is exact but costs more: {reason}.")


def ascend_loaders(kernel_on: Callable[[str, Any], Kernel]) -> tuple[Callable[[], list[Kernel]], ...]:
    """The loaders for an NPU and for the emulator. `kernel_on` takes the backend's name and its operators."""
    return lambda: [kernel_on("npu", import_torch_npu())], lambda: [kernel_on(EMULATED, emulator)]


def import_liger(name: str) -> Any:
    try:
        return importlib.import_module(f"liger_kernel.ops.{name}")
    except (ImportError, OSError, RuntimeError) as error:
        raise UnsupportedError(f"Liger-Kernel cannot be imported: {error}. Install liger-kernel.") from error


def liger_kernel(launch: Callable[..., Tensor], gap: Callable[..., str | None]) -> Kernel:
    def run(x: Tensor, *arguments: Any) -> Tensor:
        with torch.cuda.device_of(x):  # Triton launches on the current device, whichever one the tensors are on.
            y = launch(x, *arguments)
        if y.requires_grad:
            y.register_hook(refuse_create_graph)
        # Liger returns a view, which autograd would forbid the model to edit in place. Nothing else holds its base.
        return torch.ops.aten._unsafe_view(y, y.shape)

    return Kernel(LIGER, "Liger", run, gap)


def too_large_for_liger(x: Tensor) -> str | None:
    fits = x.shape[-1] <= LIGER_WIDTH and x.numel() < INT32_ELEMENTS
    return None if fits else f"Liger takes rows of at most {LIGER_WIDTH}, and fewer than 2^31 elements"
