"""Chooses the kernels of a sparse layer, and plans their calls. It is done once for a batch.

A query takes one of three ways, by its position in its document:

1. While it has no more keys than picks, it sees them all, and the dense kernel runs.
2. While it has only a few times more, the dense kernel runs under a mask.
3. After that, a kernel reads the picked keys alone.

The first two are the near queries, and the rest the far ones.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.core.registry import TORCH
from mm_fsdp_ops.core.settings import Settings
from mm_fsdp_ops.ops import attention
from mm_fsdp_ops.ops.attention.blocks import blocks_between, calls_for
from mm_fsdp_ops.ops.attention.kernels.interface import FULL, AttentionSpec, Band, Kernel, KernelCall, KernelLayout
from mm_fsdp_ops.ops.attention.routing import FALLBACK
from mm_fsdp_ops.ops.sparse_attention import OPERATOR
from mm_fsdp_ops.ops.sparse_attention.buffers import Span
from mm_fsdp_ops.ops.sparse_attention.kernels.gather import Gather
from mm_fsdp_ops.ops.sparse_attention.kernels.interface import Picking, SparseKernel
from mm_fsdp_ops.ops.sparse_attention.kernels.masked import Masked
from mm_fsdp_ops.sequence.plan import Run
from mm_fsdp_ops.sequence.selection import Selection
from mm_fsdp_ops.sequence.work import TILE

COPY_IN_HEADS = {"cpu": 32}
DEVICE_COPY_IN_HEADS = 400
"""Gathering a key costs as much as this many query heads take to attend to it in a fused kernel.

The CPU's figure is measured by benchmarks/sparse_layer.py. The other follows from 150 TFLOP/s and 1.2 TB/s.
"""
MASKED_ROWS = {"cpu": 256}
DEVICE_MASKED_ROWS = 2048


class Far(NamedTuple):
    kernel: SparseKernel
    start: int
    """Queries that see more entries than this are far."""

    def first_position(self, size: int) -> int:
        return (self.start + 1) * size - 1


def far_kernel(backend: str, spec: AttentionSpec, picking: Picking) -> tuple[SparseKernel, str | None]:
    """The best kernel, and why that is the one in plain torch, if it is."""
    reason = "no fused kernel is installed"
    for kernel in OPERATOR.kernels_for(backend, spec.device.type):
        lack = kernel.lacks(spec, picking)
        if lack is None:
            return kernel, None
        reason = f"{kernel.name} cannot run, since {lack}"
    return Gather(picking.shared_values), reason


def choose_far(settings: Settings, near: AttentionSpec, far: AttentionSpec, picking: Picking) -> Far:
    """The two specs differ for latent keys, which only near queries expand."""
    kernel, reason = far_kernel(settings.backend, far, picking)
    if reason is None:
        return Far(kernel, picking.picks)
    copies = far.kv_heads * COPY_IN_HEADS.get(far.device.type, DEVICE_COPY_IN_HEADS)
    gathering = picking.picks * (far.heads + copies) * (far.head_dim + far.value_dim)
    start = max(gathering // (near.heads * (near.head_dim + near.value_dim)), picking.picks)
    if far.longest > picking.picks and far.device.type != "cpu" and settings.backend != TORCH:
        warn_once(f"Sparse attention runs under a mask or in plain torch, which is exact but slower: {reason}.")
    return Far(kernel, start)


def masking_kernel(backend: str, spec: AttentionSpec) -> Kernel:
    kernels = attention.OPERATOR.kernels_for(backend, spec.device.type)
    return next((kernel for kernel in kernels if kernel.gap(spec._replace(mask=torch.bool)) is None), FALLBACK)


def dense_calls(spans: Iterable[Span], band: Band) -> list[KernelCall]:
    """Each query against all the keys that the band shows it."""
    blocks = []
    for span in spans:
        if span.length:
            keys = Run(0, span.base, span.stop)
            blocks += blocks_between([Run(span.position, span.at, span.length)], [keys], band)
    return calls_for(blocks, band, KernelLayout.TND)


def masked_calls(spans: Iterable[Span], size: int, dense: Kernel, device_type: str, masks: int = 1) -> list[KernelCall]:
    """`masks` is the number of query heads, if they differ in their picks."""
    height = max(MASKED_ROWS.get(device_type, DEVICE_MASKED_ROWS) // masks, TILE)
    return [_call(tile, size, Masked(dense, tile, size)) for span in spans for tile in span.in_tiles(height)]


def far_calls(spans: Iterable[Span], size: int, kernel: Kernel) -> list[KernelCall]:
    return [_call(span, size, kernel) for span in spans if span.length]


def _call(span: Span, size: int, kernel: Kernel) -> KernelCall:
    queries, keys = [(span.at, span.at + span.length)], [(span.base, span.base + span.stop // size)]
    return KernelCall(Selection(queries), Selection(keys), KernelLayout.BNSD, FULL, kernel=kernel)
