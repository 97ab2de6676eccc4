"""Attention's race in `bench`."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.ops.attention.races import parallel, single
from mm_fsdp_ops.ops.race import Race
from mm_fsdp_ops.ops.workloads import Workload

REFERENCE_ROWS = 512


def race(workload: Workload, backend: str, states: Sequence[ParallelState]) -> Race:
    contenders = parallel.contenders(workload, backend, states) if states else single.contenders(workload, backend)
    return Race(contenders, functools.partial(reference, workload))


def reference(workload: Workload) -> list[Tensor]:
    """The textbook formula in fp32, on a strip of queries at a time."""
    q, k, v, dout = (x[0].float().transpose(0, 1) for x in workload.tensors)
    q, dout = (x.unflatten(0, (len(k), -1)) for x in (q, dout))
    out, dq, dk, dv = (torch.zeros_like(x) for x in (q, q, k, v))
    for first, length in zip(workload.offsets, workload.lengths, strict=False):
        for start in range(first, first + length, REFERENCE_ROWS):
            stop = min(start + REFERENCE_ROWS, first + length)
            leaves = [x.detach().requires_grad_() for x in (q[:, :, start:stop], k[:, first:stop], v[:, first:stop])]
            future = torch.ones(stop - start, stop - first, dtype=torch.bool, device=q.device).triu(start - first + 1)
            scores = leaves[0] @ leaves[1][:, None].mT * q.shape[-1] ** -0.5
            strip = scores.masked_fill(future, -torch.inf).softmax(-1) @ leaves[2][:, None]
            grads = torch.autograd.grad(strip, leaves, dout[:, :, start:stop])
            out[:, :, start:stop], dq[:, :, start:stop] = strip.detach(), grads[0]
            dk[:, first:stop] += grads[1]
            dv[:, first:stop] += grads[2]
    return [x.transpose(0, 1)[None] for x in (out.flatten(0, 1), dq.flatten(0, 1), dk, dv)]
