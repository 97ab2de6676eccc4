"""Runs a dense kernel on a tile of queries, with a mask that shows each query its picks.

It computes the hidden pairs too, but at the full speed of a fused kernel. That wins near a document's start.
"""

from __future__ import annotations

import torch
from torch import Tensor

from mm_fsdp_ops.ops.attention.kernels.interface import Gradients, Kernel, KernelCall, Partial, Scoring
from mm_fsdp_ops.ops.sparse_attention.buffers import Span
from mm_fsdp_ops.ops.sparse_attention.indexer import all_entries, positions_of
from mm_fsdp_ops.ops.sparse_attention.kernels.interface import SparseKernel, picks_of


class Masked(SparseKernel):
    def __init__(self, dense: Kernel, tile: Span, size: int) -> None:
        """Without picks, a query sees every entry of `size` tokens that it has completed."""
        self._dense, self._tile, self._size = dense, tile, size
        self.backend, self.name = dense.backend, dense.name

    def head_dims(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        return self._dense.head_dims(head_dim, value_dim)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Partial:
        return self._dense.forward(q, k, v, call, self._with_mask(q, k, call, scoring))

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: KernelCall, scoring: Scoring
    ) -> Gradients:
        return self._dense.backward(dout, q, k, v, merged, call, self._with_mask(q, k, call, scoring))

    def _with_mask(self, q: Tensor, k: Tensor, call: KernelCall, scoring: Scoring) -> Scoring:
        keys = k.shape[1]
        if scoring.picks is None:
            return scoring._replace(
                mask=all_entries(positions_of(self._tile, q.device), keys, self._size)[None, None] >= 0
            )
        picks = picks_of(call, scoring).transpose(0, 1)
        shown = picks.new_zeros(*picks.shape[:2], keys + 1, dtype=torch.bool)
        mask = shown.scatter_(2, (picks + 1).long(), True)[..., 1:]  # Column 0 takes the picks of -1.
        if len(mask) > 1:
            mask = mask.repeat_interleave(q.shape[2] // len(mask), 0)
        return scoring._replace(mask=mask[None])
