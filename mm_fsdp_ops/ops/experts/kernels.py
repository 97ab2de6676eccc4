"""Each kernel takes the arguments of `mix`, after its `steps`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.registry import TORCH
from mm_fsdp_ops.ops.experts.mixture import Experts, mix
from mm_fsdp_ops.ops.experts.steps import AscendSteps, ExpertSteps, GroupedSteps
from mm_fsdp_ops.ops.tokenwise.kernel import DTYPES, Kernel, ascend_loaders

ASCEND_OPERATORS = "npu_moe_token_permute, npu_grouped_matmul, npu_moe_token_unpermute"
ASCEND_EXPERTS, ASCEND_PICKS, ASCEND_WIDTH, ASCEND_ROWS = 1024, 512, 65535, 2**24 - 2
CUDA_EXPERTS = 1023
ALIGNMENT = 16
"""torch's grouped matmul wants each address and each stride to be a multiple of this many bytes."""

LOOP = Kernel(TORCH, "torch, an expert at a time", partial(mix, ExpertSteps()))
"""It has no limits, but on an accelerator the host waits for the counts."""


def ascend(backend: str, library: Any) -> Kernel:
    def gap(x: Tensor, picks: Tensor, scores: Tensor, experts: Experts) -> str | None:
        ranks = experts.group.size() if experts.group else 1  # All of their rows may come here.
        limits = {
            "fp32, bf16 or fp16": x.dtype in DTYPES,
            f"at most {ASCEND_EXPERTS} experts on a rank": len(experts.up) <= ASCEND_EXPERTS,
            f"at most {ASCEND_PICKS} picks for a token": picks.shape[1] <= ASCEND_PICKS,
            f"at most {ASCEND_ROWS} picks in all": picks.numel() * ranks <= ASCEND_ROWS,
            f"widths from 2 to {ASCEND_WIDTH}": all(1 < width <= ASCEND_WIDTH for width in _widths(experts)),
        }
        return next((f"Ascend's operators take {limit}" for limit, met in limits.items() if not met), None)

    return Kernel(backend, ASCEND_OPERATORS, partial(mix, AscendSteps(library)), gap)


load_npu, load_emulated = ascend_loaders(ascend)


def load_cuda() -> list[Kernel]:
    return [Kernel(TORCH, "torch's grouped matmul", partial(mix, GroupedSteps()), _grouped_gap)]


def load_cpu() -> list[Kernel]:
    return [*load_cuda(), LOOP]


def _grouped_gap(x: Tensor, picks: Tensor, scores: Tensor, experts: Experts) -> str | None:
    if torch.__version__ < "2.9":  # Before, it serves only SM90 in bf16, and mishandles an expert with no rows.
        return "torch has a general grouped matmul from release 2.9"
    if x.dtype not in DTYPES:
        return "torch's grouped matmul takes fp32, bf16 or fp16"
    if x.is_cuda and (torch.cuda.get_device_capability(x.device) < (8, 0) or len(experts.up) > CUDA_EXPERTS):
        return f"torch's grouped matmul takes an SM80 or later, and at most {CUDA_EXPERTS} experts on a rank"
    sizes = *_widths(experts), experts.up.storage_offset(), experts.down.storage_offset()
    if any(size * x.itemsize % ALIGNMENT for size in sizes):
        return f"torch's grouped matmul takes widths and addresses that are multiples of {ALIGNMENT} bytes"
    return None


def _widths(experts: Experts) -> tuple[int, ...]:
    return *experts.up.shape[1:], *experts.down.shape[1:]
