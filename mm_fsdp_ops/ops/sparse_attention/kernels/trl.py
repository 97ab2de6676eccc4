"""TRL's Triton kernel for picked keys, on CUDA.

Its public function returns no LSE, so this calls the two passes of its autograd function directly.
ut/vendors/test_trl_kernel.py fails if what they save changes.
"""

from __future__ import annotations

import importlib
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Gradients, KernelCall, Partial, Scoring
from mm_fsdp_ops.ops.sparse_attention.kernels.interface import Picking, SparseKernel, picks_of

WIDTHS, PICKS_IN_A_STEP = (16, 32, 64, 128, 256), 64


class Triton(SparseKernel):
    backend = "trl"
    name = "trl's sparse_attention"

    def __init__(self, function: Any) -> None:
        self._function = function

    def lacks(self, spec: AttentionSpec, picking: Picking) -> str | None:
        if spec.head_dim != spec.value_dim or spec.head_dim not in WIDTHS or spec.dtype == torch.float64:
            return f"it takes keys and values of one width among {WIDTHS}, and no float64"
        if picking.heads > 1:
            return "all its heads share their picks"
        return "its backward pass is not deterministic" if spec.deterministic else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Partial:
        saved: list[Tensor] = []
        context = SimpleNamespace(save_for_backward=lambda *tensors: saved.extend(tensors))
        out = self._function.forward(context, *_operands(q, k, v, call, scoring), scoring.scale)
        return Partial(out[None], saved[-1].T[None])

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: KernelCall, scoring: Scoring
    ) -> Gradients:
        saved = *_operands(q, k, v, call, scoring), merged.out[0].contiguous(), merged.lse[0].T.contiguous()
        grads = self._function.backward(SimpleNamespace(saved_tensors=saved, scaling=scoring.scale), dout[0])
        return Gradients(*(grad[None] for grad in grads[:3]))


def _operands(q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> list[Tensor]:
    picks = picks_of(call, scoring)[:, 0]
    padded = F.pad(picks, (0, -picks.shape[1] % PICKS_IN_A_STEP), value=-1)
    return [tensor.contiguous() for tensor in (q[0], k[0], v[0], padded)]


def load() -> list[SparseKernel]:
    try:
        return [Triton(importlib.import_module("trl.kernels.sparse_attention").SparseAttention)]
    except (ImportError, AttributeError, RuntimeError) as error:
        raise UnsupportedError(f"TRL's sparse kernel cannot be imported: {error}. Install trl 1.21.") from error
