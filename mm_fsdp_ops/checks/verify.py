"""Gathers the checks that fit this backend and launch, and runs them."""

from __future__ import annotations

import functools
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import mm_fsdp_ops as mm
from mm_fsdp_ops.checks import collectives, models
from mm_fsdp_ops.checks.environment import describe_device, versions
from mm_fsdp_ops.core.log import logger
from mm_fsdp_ops.core.registry import device_for, kernels_for
from mm_fsdp_ops.distributed.meshes import ParallelState, every_split, used
from mm_fsdp_ops.ops.attention.kernels.npu import import_torch_npu
from mm_fsdp_ops.ops.attention.verify import ascend
from mm_fsdp_ops.ops.attention.verify.cases import CASES, DROPOUT, LARGE, SHARDED

DTYPES = {
    "cpu": [torch.float32, torch.bfloat16],
    "cuda": [torch.bfloat16, torch.float16],
    "npu": [torch.bfloat16, torch.float16, torch.float32],
}


class Check(NamedTuple):
    group: str
    name: str
    run: Callable[[], float | None]
    """Raises if the check fails, and may return the largest relative error."""
    state: ParallelState | None = None


def run(backend: str, model: str | None = None) -> dict[str, Any]:
    device, ranks = device_for(backend), int(os.environ.get("WORLD_SIZE", "1"))
    loader = None if model is None else models.pretrained(model)
    with ExitStack() as stack:
        stack.enter_context(mm.apply_transformers_attention_patch(backend))
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)  # The report has the fallbacks.
        states = stack.enter_context(every_split(device.type, timeout=120)) if ranks > 1 else []
        device = states[0].device if states else device
        checks = [*_on_one_device(backend, device), *(x for state in states for x in _across_ranks(state))]
        for name, load in {"tiny Qwen3": models.tiny_model, model: loader}.items():
            if name and load:
                checks.append(Check("model", name, functools.partial(models.check_model, load, device)))
        quiet = True if states and dist.get_rank() else None
        results = [_result(check) for check in tqdm(checks, "verify", leave=False, disable=quiet)]
        results = _worst_of_the_ranks(results) if states else results
    where = {"backend": backend, "device": describe_device(device, backend), "ranks": ranks, "versions": versions()}
    return {"passed": all(result["passed"] for result in results), **where, "checks": results}


def _on_one_device(backend: str, device: torch.device) -> Iterator[Check]:
    if device.type == "npu":
        sinks = kernels_for("npu", "npu")[0].has_sinks(device)
        yield from (
            Check("Ascend assumptions", *x) for x in ascend.assumptions(import_torch_npu(), device, sinks).items()
        )
    recomputed = functools.partial(checkpoint, mm.flash_attention_forward, use_reentrant=False)
    kept = functools.partial(recomputed, context_fn=mm.keep_attention)
    for dtype in DTYPES[device.type]:
        group, large = (
            f"attention, {str(dtype).removeprefix('torch.')}",
            LARGE if dtype == DTYPES[device.type][0] else {},
        )
        for name, case in (CASES | large).items():
            yield Check(group, name, functools.partial(case.check, dtype, device))
        for name, case in DROPOUT.items():
            yield Check(group, name, functools.partial(case.check_dropout, dtype, device))
        for name, attend in ("recomputed", recomputed), ("kept under checkpointing", kept):
            yield Check(
                group, name, functools.partial(CASES["sinks, packed window"].check, dtype, device, attend=attend)
            )


def _across_ranks(state: ParallelState) -> Iterator[Check]:
    device, group = state.device, f"U x R = {state.ulysses_size} x {state.ring_size}"
    dtype = DTYPES[device.type][0]
    if state.ulysses_size == 1:
        for name, check in collectives.checks(state, [torch.bfloat16, torch.float16, torch.float32]).items():
            yield Check("collectives", name, check, state)
    for name, case in SHARDED.items():
        yield Check(group, name, functools.partial(case.check_sharded, dtype, device), state)
    hinted = functools.partial(SHARDED["long window"].check_sharded, dtype, device, ring_in_bnsd=True)
    yield Check(group, "ring_in_bnsd", hinted, state)
    yield Check(
        group, "tiny Qwen3, FSDP2", functools.partial(models.check_model, models.tiny_model, device, True), state
    )


def _result(check: Check) -> dict[str, Any]:
    result: dict[str, Any] = {"group": check.group, "name": check.name, "passed": True, "error": None}
    torch.manual_seed(0)
    with used(check.state), mm.record_routes() as routes:
        try:
            result["error"] = check.run()
        except Exception as error:  # Whatever a kernel raises is a finding, and the other checks still run.
            problem = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
            result.update(passed=False, problem=problem, traceback=traceback.format_exc())
            if check.state and not isinstance(error, AssertionError):
                # The others are left waiting, and NCCL's or HCCL's watchdog may end the job before there is a report.
                tqdm.write(f"rank {dist.get_rank()}: {check.group}: {check.name}: {problem}", sys.stderr)
    return result | {"routes": sorted({f"{route.kernel} {route.kernel_layout}" for route in routes})}


def _worst_of_the_ranks(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    everyone: list[Any] = [None] * dist.get_world_size()
    try:
        dist.all_gather_object(everyone, [result | {"rank": dist.get_rank()} for result in results])
    except RuntimeError as error:  # A rank has died. This rank's own findings are still worth a report.
        lost = {"group": "collectives", "name": "gathering the results", "passed": False, "problem": str(error)}
        return [*results, lost | {"error": None, "routes": []}]
    return [max(same, key=lambda x: (not x["passed"], x["error"] or 0)) for same in zip(*everyone, strict=True)]
