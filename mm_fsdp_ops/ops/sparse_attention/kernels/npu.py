"""Ascend's `npu_lightning_indexer` and `npu_sparse_flash_attention`, on the device or through the emulator.

The limits are those of op-plugin 517f2e7d and of CANN's ops-transformer 107749eb.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops import emulator
from mm_fsdp_ops.core.devices import import_torch_npu
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Gradients, KernelCall, Partial, Scoring
from mm_fsdp_ops.ops.sparse_attention.buffers import Span
from mm_fsdp_ops.ops.sparse_attention.kernels.interface import Picking, SparseKernel, picks_of

HALF_PRECISION = torch.bfloat16, torch.float16
LATENT, ROTARY, INDEXER_WIDTH = 512, 64, 128
HEADS = 1, 2, 4, 8, 16, 32, 64, 128
MOST_INDEXER_HEADS, MOST_TOKENS = 64, 2**17
COUNTS = range(1024, 8193, 1024)
"""The picks that the backward operator takes. The indexer also takes any number up to 2048."""
BOTTOM_RIGHT_CAUSAL, LATENT_MODE = 3, 2


class Ascend(SparseKernel):
    name = "npu_sparse_flash_attention"

    def __init__(self, backend: str, operators: Any) -> None:
        self.backend, self._operators = backend, operators

    def lacks(self, spec: AttentionSpec, picking: Picking) -> str | None:
        is_latent = (spec.kv_heads, spec.head_dim, spec.value_dim) == (1, LATENT + ROTARY, LATENT)
        if not (is_latent and picking.shared_values and spec.heads in HEADS and spec.dtype in HALF_PRECISION):
            return f"it takes latent keys of {LATENT} + {ROTARY} channels in 16 bits, and a power of 2 of heads"
        if picking.picks not in COUNTS or picking.has_gaps:
            return "it takes a multiple of 1024 single keys for each query, up to 8192"
        if spec.longest > MOST_TOKENS:
            return f"its backward pass takes documents of at most {MOST_TOKENS} tokens"
        return self._failure(self._try_attention, spec.device)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Partial:
        out, maxima, sums = self._attend(q, k, picks_of(call, scoring), scoring.scale)
        return Partial(out, (maxima + sums.log())[:, 0].mT)

    def _attend(self, q: Tensor, k: Tensor, picks: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        query, key, rotary = _split(q, k)
        modes = {"sparse_mode": BOTTOM_RIGHT_CAUSAL, "attention_mode": LATENT_MODE, "return_softmax_lse": True}
        return self._operators.npu_sparse_flash_attention(
            query, key, key, picks[None].contiguous(), scale, **rotary, **modes
        )

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: KernelCall, scoring: Scoring
    ) -> Gradients:
        return self._differentiate(dout, q, k, picks_of(call, scoring), merged, scoring.scale)

    def _differentiate(
        self, dout: Tensor, q: Tensor, k: Tensor, picks: Tensor, merged: Partial, scale: float
    ) -> Gradients:
        query, key, rotary = _split(q, k)
        # The operator computes exp(score - max) / sum, so the LSE and 1 stand for the merged statistics.
        maxima = merged.lse.mT[:, None].contiguous()
        tensors = picks[None], dout, merged.out, maxima, torch.ones_like(maxima)
        modes = {"sparse_mode": BOTTOM_RIGHT_CAUSAL, "attention_mode": LATENT_MODE}
        dq, dk, dv, dq_rotary, dk_rotary = self._operators.npu_sparse_flash_attention_grad(
            query, key, key, *(tensor.contiguous() for tensor in tensors), scale, 1, **rotary, **modes
        )
        return Gradients(torch.cat([dq, dq_rotary], -1), torch.cat([dk, dk_rotary], -1), dv)

    def pick(self, q: Tensor, keys: Tensor, weights: Tensor, span: Span, picks: Tensor) -> bool:
        count = picks.shape[-1]
        fits = q.shape[1] <= MOST_INDEXER_HEADS and q.shape[2] == INDEXER_WIDTH and (count <= 2048 or count in COUNTS)
        if not fits or keys.dtype not in HALF_PRECISION or self._failure(self._try_indexer, q.device):
            return False
        rows = slice(span.at, span.at + span.length)
        own_keys = keys[span.base : span.base + span.stop]
        picks[rows] = self._index(q[rows].to(keys.dtype), own_keys, weights[rows], count)
        return True

    def _index(self, q: Tensor, keys: Tensor, weights: Tensor, count: int) -> Tensor:
        operands = (tensor[None].contiguous() for tensor in (q, keys[:, None], weights))
        picks, _ = self._operators.npu_lightning_indexer(*operands, sparse_count=count, sparse_mode=BOTTOM_RIGHT_CAUSAL)
        return picks[0, :, 0]

    @functools.cache  # noqa: B019
    def _failure(self, trial: Any, device: torch.device) -> str | None:
        """An older CANN lacks the kernels, and Ascend 950 takes no fp32 weights in its indexer."""
        try:
            trial(device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return f"it fails here: {error!s:.200}"
        return None

    def _try_attention(self, device: torch.device) -> None:
        keys = torch.ones(1, COUNTS[0], 1, LATENT + ROTARY, dtype=torch.bfloat16, device=device)
        picks = torch.arange(COUNTS[0], dtype=torch.int32, device=device).view(1, 1, -1)
        out, maxima, _ = self._attend(keys[:, :1], keys, picks, 1.0)
        gradients = self._differentiate(out, keys[:, :1], keys, picks, Partial(out, maxima[:, 0].mT), 1.0)
        gradients.query.cpu()  # A kernel's error may come only with the copy.

    def _try_indexer(self, device: torch.device) -> None:
        q = torch.ones(1, 8, INDEXER_WIDTH, dtype=torch.bfloat16, device=device)
        self._index(q, q[0], q[..., 0].float(), 4).cpu()


def _split(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    (query, query_rotary), (key, key_rotary) = (
        [part.contiguous() for part in tensor.split([LATENT, ROTARY], -1)] for tensor in (q, k)
    )
    return query, key, {"query_rope": query_rotary, "key_rope": key_rotary}


def load() -> list[SparseKernel]:
    torch_npu = import_torch_npu()
    if not hasattr(torch_npu, "npu_sparse_flash_attention_grad"):
        return []
    return [Ascend("npu", torch_npu)]


def load_emulated() -> list[SparseKernel]:
    return [Ascend("npu-emulated", emulator)]
