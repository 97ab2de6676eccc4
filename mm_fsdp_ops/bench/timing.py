"""Checks contenders against a reference, and then times them in turn."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from mm_fsdp_ops.ops.workloads import Workload

OURS = "ours"
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
"""On the error's norm, over the reference's. A wrong mask is off by far more."""
REFERENCE_ROWS = 512

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""`[1, T, N, D]` in and out."""


class Contender(NamedTuple):
    run: Callable[[], Sequence[Tensor]]
    """One forward and backward pass, giving the output and the gradients of q, k and v."""
    tokens: Tensor | slice | None = slice(None)
    """The tokens that its results cover. None if it computes no attention of the workload, so there is no check."""
    bytes_sent: int | None = None
    """By this rank, forward and backward."""

    @classmethod
    def of(cls, attend: Attend, tensors: Sequence[Tensor], tokens: Tensor | slice = slice(None)) -> Contender:
        *inputs, dout = (x[:, tokens].detach().contiguous() for x in tensors)
        inputs = [x.requires_grad_() for x in inputs]

        def run() -> list[Tensor]:
            out = attend(*inputs)
            return [out.detach(), *torch.autograd.grad(out, inputs, dout)]

        return cls(run, tokens)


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


def race(workload: Workload, contenders: Mapping[str, Contender | str], repeats: int) -> list[dict[str, Any]]:
    """One row for each contender. A string says why one cannot run, and a wrong one is not timed."""
    device, expected = workload.device, reference(workload)
    rows, runs = {}, {}
    for name, contender in contenders.items():
        row: dict[str, Any] = {"workload": workload.name, "documents": len(workload.lengths), "contender": name}
        rows[name] = row
        if isinstance(contender, str):
            row.update(status="skipped", note=contender)
            continue
        results = contender.run()
        if contender.tokens is not None:
            pairs = zip(results, expected, strict=True)
            errors = torch.stack([(x - y[:, contender.tokens]).norm() / y.norm().clamp(min=1) for x, y in pairs])
            row["error"] = _worst(float(errors.nan_to_num(1e30).max()), device)
        if contender.bytes_sent is not None:
            row["bytes_sent"] = int(_worst(contender.bytes_sent, device))
        row["status"] = "ok" if row.get("error", 0) <= TOLERANCE[workload.dtype] else "wrong"
        if row["status"] == "ok":
            runs[name] = contender.run
    del expected
    for name, samples in interleave(runs, repeats, device, workload.name).items():
        rows[name].update(seconds=statistics.median(samples), samples=samples)
    return list(rows.values())


def interleave(
    runs: Mapping[str, Callable[[], object]], repeats: int, device: torch.device, label: str, shortest: float = 0.2
) -> dict[str, list[float]]:
    """Seconds for each run, on the slowest rank. Each round starts with another, so that drift favours none.

    A run that takes less than `shortest` seconds is looped until it does.
    """
    names, samples = list(runs), {name: list[float]() for name in runs}
    loops = dict.fromkeys(names, 1)
    quiet = True if dist.is_initialized() and dist.get_rank() else None
    for turn in tqdm(range(repeats * len(names)), label, leave=False, disable=quiet):
        name = names[(turn + turn // len(names)) % len(names)]
        seconds = _timed(runs[name], loops[name], device)
        if not samples[name] and seconds < shortest:
            loops[name] = min(int(shortest / seconds) + 1, 1000)
            seconds = _timed(runs[name], loops[name], device)
        samples[name].append(seconds)
    return samples


def ratio(slow: Sequence[float], fast: Sequence[float]) -> float:
    """The median over the rounds, since two samples of one round met the same machine."""
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))


def _timed(run: Callable[[], object], loops: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    _worst(0.0, device)  # The ranks start together.
    synchronize()
    start = time.perf_counter()
    for _ in range(loops):
        run()
    synchronize()
    return _worst((time.perf_counter() - start) / loops, device)


def _worst(value: float, device: torch.device) -> float:
    if not dist.is_initialized():
        return value
    dist.all_reduce(shared := torch.tensor([float(value)], device=device), dist.ReduceOp.MAX)
    return shared.item()
