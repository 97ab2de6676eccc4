"""What torch's flash kernel and flash-attn's share: their limits, and their varlen calling convention."""

from __future__ import annotations

import functools
from abc import abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.ops.attention.kernels.interface import (
    AttentionSpec,
    Gradients,
    Kernel,
    KernelCall,
    KernelLayout,
    Partial,
    Scoring,
    unit_stride,
)


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


class FlashArguments(NamedTuple):
    """A call in the flash kernels' terms. Offsets are None for a dense call, and -1 is an unbounded window side."""

    cu_q: Tensor | None
    cu_k: Tensor | None
    max_q: int
    max_k: int
    causal: bool
    left: int
    right: int

    @classmethod
    def of(cls, call: KernelCall, q: Tensor, k: Tensor) -> FlashArguments:
        def build() -> FlashArguments:
            left, right = (-1 if side is None else side for side in call.band)
            window = right == 0, left, right if call.band.windowed else -1
            if call.segments is None:
                return cls(None, None, q.shape[1], k.shape[1], *window)
            cu_q, cu_k = (torch.tensor(offsets, dtype=torch.int32, device=q.device) for offsets in call.segments)
            max_q, max_k = (int(np.diff(offsets).max()) for offsets in call.segments)
            return cls(cu_q, cu_k, max_q, max_k, *window)

        return call.memo(("flash", q.device, q.shape[1], k.shape[1]), build)


class FlashKernel(Kernel):
    """Subclasses see `[B, S, N, D]` with LSE `[B, N, S]` when dense, and `[T, N, D]` with LSE `[N, T]` when packed."""

    dense_layout = KernelLayout.BSND
    architectures = range(8, 100)
    has_softcap = True
    has_dropout = True

    def gap(self, spec: AttentionSpec) -> str | None:
        if capability(spec.device)[0] not in self.architectures:
            return "compute capability {}.{}".format(*capability(spec.device))
        if spec.dtype not in (torch.float16, torch.bfloat16):
            return str(spec.dtype)
        if max(spec.head_dim, spec.value_dim) > 256:
            return "heads wider than 256"
        if spec.mask is not None:
            return "4-D masks"
        if spec.softcap and not self.has_softcap:
            return "softcap"
        if spec.dropout and (spec.softcap or not self.has_dropout):
            return "dropout with softcap" if self.has_dropout else "dropout"
        return None

    def head_dims(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        return (-(-max(head_dim, value_dim) // 8) * 8,) * 2

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Partial:
        flash = FlashArguments.of(call, q, k)
        if call.segments is None:
            return self.flash_forward(unit_stride(q), unit_stride(k), unit_stride(v), flash, scoring)
        out, lse, state = self.flash_forward(unit_stride(q[0]), unit_stride(k[0]), unit_stride(v[0]), flash, scoring)
        return Partial(out[None], lse[None], state)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: KernelCall, scoring: Scoring
    ) -> Gradients:
        flash = FlashArguments.of(call, q, k)
        # The kernels take the LSE by pointer, and never look at its strides.
        tensors = [*map(unit_stride, (dout, q, k, v, merged.out)), merged.lse.contiguous()]
        dout, q, k, v, out, lse = tensors if call.segments is None else (x[0] for x in tensors)
        grads = self.flash_backward(dout, q, k, v, Partial(out, lse, merged.state), flash, scoring)
        return Gradients(*(grads if call.segments is None else (x[None] for x in grads)))

    @abstractmethod
    def flash_forward(self, q: Tensor, k: Tensor, v: Tensor, flash: FlashArguments, scoring: Scoring) -> Partial: ...

    @abstractmethod
    def flash_backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, flash: FlashArguments, scoring: Scoring
    ) -> tuple[Tensor, ...]: ...
