"""Runs a sparse layer's kernel calls under autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.ops.attention.autograd import run_backward, run_or_recall
from mm_fsdp_ops.ops.attention.engine import Tape
from mm_fsdp_ops.ops.attention.prepare import PreparedAttention
from mm_fsdp_ops.ops.first_order import first_order_only


def attend(
    prepared: PreparedAttention, q: Tensor, k: Tensor, v: Tensor, picks: Tensor | None, sinks: Tensor | None
) -> Tensor:
    """`[tokens, heads, width]` in and out. A query that is in no call gets zeros."""
    with torch.autocast(q.device.type, enabled=False):
        return _Attend.apply(prepared, q[None], k[None], v[None], picks, sinks)[0]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prepared: PreparedAttention, *tensors: Any) -> Tensor:
        q, k, v, picks, sinks = tensors
        out, tape = run_or_recall(prepared, False, q, k, v, prepared.scoring._replace(picks=picks, sinks=sinks), None)
        ctx.save_for_backward(*tensors, *tape.tensors)
        ctx.prepared = prepared
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> Any:
        q, k, v, picks, sinks, *saved = ctx.saved_tensors
        scoring = ctx.prepared.scoring._replace(picks=picks, sinks=sinks)
        grads = run_backward(ctx.prepared, False, dout, q, k, v, Tape(saved, []), scoring)
        return None, grads.query, grads.key, grads.value, None, grads.sinks
