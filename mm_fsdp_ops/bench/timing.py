"""Checks contenders against a reference, and then times them in turn."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from mm_fsdp_ops.ops.race import Race, part_of
from mm_fsdp_ops.ops.workloads import Workload

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
"""On the error's norm, over the reference's. A wrong mask is off by far more."""
SHORTEST_SECONDS = 0.2


def run_race(workload: Workload, race: Race, repeats: int) -> list[dict[str, Any]]:
    """Return one row for each contender. A contender whose results are wrong is not timed."""
    device, expected = workload.device, race.reference()
    rows, runs = {}, {}
    for name, contender in race.contenders.items():
        row: dict[str, Any] = {"workload": workload.name, "documents": len(workload.lengths), "contender": name}
        rows[name] = row
        if isinstance(contender, str):
            row.update(status="skipped", note=contender)
            continue
        results = contender.run()
        if contender.tokens is not None:
            pairs = zip(results, expected, strict=True)
            tokens = contender.tokens
            errors = torch.stack([(x - part_of(y, tokens)).norm() / y.norm().clamp(min=1) for x, y in pairs])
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
    runs: Mapping[str, Callable[[], object]], repeats: int, device: torch.device, label: str
) -> dict[str, list[float]]:
    """Seconds for each run, on the slowest rank. Each round starts with another, so that drift favours none.

    A run that takes less than `SHORTEST_SECONDS` is looped until it does.
    """
    names, samples = list(runs), {name: list[float]() for name in runs}
    loops = dict.fromkeys(names, 1)
    quiet = True if dist.is_initialized() and dist.get_rank() else None
    for turn in tqdm(range(repeats * len(names)), label, leave=False, disable=quiet):
        name = names[(turn + turn // len(names)) % len(names)]
        seconds = _timed(runs[name], loops[name], device)
        if not samples[name] and seconds < SHORTEST_SECONDS:
            loops[name] = min(int(SHORTEST_SECONDS / seconds) + 1, 1000)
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
