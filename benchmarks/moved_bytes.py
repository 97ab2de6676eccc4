"""Counts the bytes that a ring rank moves beside Ascend's attention operator. It runs the real code, on no values."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from mm_fsdp_ops.bench.moved_bytes import ByteCounter
from mm_fsdp_ops.distributed.link import Handle, Link, Parcel
from mm_fsdp_ops.ops.attention.kernels.npu import LANES, Ascend
from mm_fsdp_ops.ops.attention.races import classic
from mm_fsdp_ops.ops.attention.races.parallel import ring_rank
from mm_fsdp_ops.ops.workloads import Workload
from mm_fsdp_ops.sequence.plan import Plan


def moved_bytes(workload: Workload, plan: Plan, rank: int) -> int:
    """What torch's operators read and write, forward and backward, for a packed workload on the meta device."""
    counter = ByteCounter()

    def forward(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Any, ...]:
        counter.make_contiguous(q, k, v)
        maxima, sums = (q.new_empty(*q.shape[:2], LANES, dtype=torch.float32) for _ in range(2))
        return q.new_empty(q.shape), maxima, sums, None, 0, 0, 0

    def backward(q: Tensor, k: Tensor, v: Tensor, dout: Tensor, *_: Any, **saved: Any) -> list[Tensor]:
        counter.make_contiguous(q, k, v, dout, saved["attention_in"])
        return [x.new_empty(x.shape) for x in (q, k, v)]

    operators = SimpleNamespace(npu_fusion_attention=forward, npu_fusion_attention_grad=backward)
    with mock.patch.object(classic, "kernel_for", return_value=Ascend("npu", operators)):
        run = ring_rank(workload, plan, rank, _NoLink())
    run()  # Indices and masks are built once for a batch.
    counter.bytes = 0
    with counter:
        run()
    return counter.bytes


class _NoLink(Link):
    def post(self, number: int, sent: Sequence[Parcel], received: Sequence[Parcel]) -> Handle:
        return lambda: None
