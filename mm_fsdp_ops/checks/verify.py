"""Gathers the checks that fit this backend and launch, and runs them."""

import functools
import logging
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

import mm_fsdp_ops as mm
from mm_fsdp_ops.checks import collectives, models, tiny_models, whole_job
from mm_fsdp_ops.checks.environment import describe_device, versions
from mm_fsdp_ops.core.log import logger
from mm_fsdp_ops.distributed.meshes import every_split
from mm_fsdp_ops.distributed.state import ParallelState, using
from mm_fsdp_ops.ops import REGISTRY
from mm_fsdp_ops.ops.verification import Check, group_of


def run(backend: str, model: str | None = None, folder: Path = Path()) -> dict[str, Any]:
    """The files of the whole job are written in `folder`, and removed."""
    device, ranks = REGISTRY.device_for(backend), int(os.environ.get("WORLD_SIZE", "1"))
    loaders = {} if model is None else {model: models.pretrained(model)}
    with ExitStack() as stack:
        stack.enter_context(mm.apply_transformers_attention_patch(backend))
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)  # The report has the fallbacks.
        states = stack.enter_context(every_split(device.type, timeout=120)) if ranks > 1 else []
        device = states[0].device if states else device
        checks = list(_checks(backend, device, states, loaders, folder))
        quiet = True if states and dist.get_rank() else None
        results = [_result(check) for check in tqdm(checks, "verify", leave=False, disable=quiet)]
        results = _worst_of_the_ranks(results) if states else results
    where = {"backend": backend, "device": describe_device(device, backend), "ranks": ranks, "versions": versions()}
    return {"passed": all(result["passed"] for result in results), **where, "checks": results}


def _checks(
    backend: str,
    device: torch.device,
    states: list[ParallelState],
    loaders: dict[str, tiny_models.Subject],
    folder: Path,
) -> Iterator[Check]:
    """The collectives come first and a whole job last, so that the first failure is nearest to its cause."""
    for state in (state for state in states if state.ulysses_size == 1):
        for name, check in collectives.checks(state, [torch.bfloat16, torch.float16, torch.float32]).items():
            yield Check("collectives", name, check, state)
    for operator in REGISTRY.operators:
        yield from pkgutil.resolve_name(operator.checks)(backend, device, states)
    emulated = backend == "npu-emulated"
    tiny = tiny_models.subjects(on_device=emulated or device.type != "cpu")
    for state in states:
        for name, subject in tiny.items():
            sharded = functools.partial(models.compare_with_eager, subject, device, emulated, parallel=True)
            yield Check(group_of(state), f"{name}, FSDP2", sharded, state)
    for name, subject in (tiny | loaders).items():
        yield Check("model", name, functools.partial(models.compare_with_eager, subject, device, emulated))
    for name, subject in loaders.items():
        for where in None, *states:
            check_model = functools.partial(models.check_as_it_stands, subject, device, where is not None)
            yield Check(group_of(where) if where else "check_model", f"check_model({name})", check_model, where)
    yield from whole_job.checks(device, folder)


def _result(check: Check) -> dict[str, Any]:
    result: dict[str, Any] = {"group": check.group, "name": check.name, "passed": True, "error": None}
    torch.manual_seed(0)
    with using(check.state), mm.record_routes() as routes:
        try:
            result["error"] = check.run()
        except Exception as error:  # Whatever a kernel raises is a finding, and the other checks still run.
            problem = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
            result.update(passed=False, problem=problem, traceback=traceback.format_exc())
            if dist.is_initialized() and not isinstance(error, AssertionError):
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
