"""Chooses and runs the races that fit this launch."""

import os
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.prices import Machine
from mm_fsdp_ops.bench.replay import replay as replay_plan
from mm_fsdp_ops.bench.timing import ratio, run_race
from mm_fsdp_ops.checks.environment import describe_device, versions
from mm_fsdp_ops.distributed.meshes import every_split
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.ops import REGISTRY
from mm_fsdp_ops.ops.attention.races.race import REFERENCE_ROWS
from mm_fsdp_ops.ops.race import IDEAL, OURS
from mm_fsdp_ops.ops.workloads import Heads, Workload

MAX_CPU_VALUES, MAX_DEVICE_VALUES = 2**27, 2**31
"""In the queries. A race holds some twenty tensors of that size."""
SCORES_PER_VALUE = 8
"""Only a few tensors of scores are held, so they may be larger."""


def run(
    backend: str,
    workloads: Sequence[str],
    tokens: int | None,
    heads: int | None,
    kv_heads: int | None,
    head_dim: int | None,
    dtype: str | None,
    repeats: int,
    replay: Sequence[int] = (),
    ring_gbs: float = Machine._field_defaults["ring_gbs"],
) -> dict[str, Any]:
    """A size that is None takes a default that suits the device."""
    ranks, device = int(os.environ.get("WORLD_SIZE", "1")), REGISTRY.device_for(backend)
    on_cpu = device.type == "cpu"
    tokens, dtype = tokens or (4096 if on_cpu else 32768), dtype or ("float32" if on_cpu else "bfloat16")
    shape = Heads(heads or (4 if on_cpu else 32), kv_heads or (2 if on_cpu else 8), head_dim or (64 if on_cpu else 128))
    if replay and ranks > 1:
        raise mm.InputError("--replay runs on one device. Start it without torchrun.")
    if tokens < 2 * max(replay, default=ranks):
        raise mm.InputError(f"--tokens is {tokens}. Pass at least two for each rank.")
    for name in workloads:
        _check_size(Workload.named(name, tokens, shape, getattr(torch, dtype), device), backend, replay)

    results = []
    with ExitStack() as stack:
        stack.enter_context(mm.apply_transformers_attention_patch(backend))
        states = stack.enter_context(every_split(device.type)) if ranks > 1 else []
        device = states[0].device if states else device
        for name in workloads:
            workload = Workload.named(name, tokens, shape, getattr(torch, dtype), device, 2 * ranks if states else 1)
            if replay:
                results += [
                    row for size in replay for row in replay_plan(workload, size, repeats, Machine(ring_gbs=ring_gbs))
                ]
            else:
                results += _races(workload, backend, states, repeats)

    mode = "replay" if replay else "parallel" if ranks > 1 else "single"
    replayed = f"REPLAY on one device, with waits worked out for {ring_gbs:g} GB/s"
    where = {"replay": replayed, "parallel": f"{ranks} ranks", "single": "one device"}[mode]
    hardware = describe_device(device, backend)
    title = f"{hardware}; {where}; {tokens} tokens, {shape} heads, {dtype}"
    options = {"backend": backend, "ranks": ranks, "tokens": tokens, "heads": str(shape), "dtype": dtype}
    return {"title": title, "mode": mode, "device": hardware, "versions": versions(), **options, "results": results}


def _check_size(workload: Workload, backend: str, replay: Sequence[int]) -> None:
    """Refuses too large a workload before anything is allocated."""
    heads, device = workload.heads, workload.device.type
    tokens, longest = sum(workload.lengths), max(workload.lengths)
    most = MAX_CPU_VALUES if device == "cpu" else MAX_DEVICE_VALUES
    # The emulator scores a whole document at once, and the reference a strip of it. A replay has no reference.
    rows = longest if backend == "npu-emulated" else 0 if replay else min(longest, REFERENCE_ROWS)
    scores = heads.query * rows * longest
    for what, size, limit, other in (
        ("--tokens x --heads x --head-dim", tokens * heads.query * heads.dim, most, "--heads"),
        (f"The number of scores held for the workload {workload.name!r}", scores, SCORES_PER_VALUE * most, "--heads"),
        ("--replay x --tokens", max(replay, default=0) * tokens, most, "ranks"),
    ):
        if size > limit:
            raise mm.InputError(
                f"{what} is {size}, and the limit on {device} is {limit}. Pass fewer --tokens or {other}."
            )


def _races(workload: Workload, backend: str, states: list[ParallelState], repeats: int) -> Iterator[dict[str, Any]]:
    for operator in REGISTRY.operators:
        if race := pkgutil.resolve_name(operator.races)(workload, backend, states):
            yield from ({"operator": operator.name} | row for row in compared(run_race(workload, race, repeats)))


def compared(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add each time as a share of the ideal or, on one device, as a multiple of ours."""
    samples = {row["contender"]: row["samples"] for row in rows if "samples" in row}
    for row in (row for row in rows if "samples" in row):
        if IDEAL in samples:
            row["of_ideal"] = ratio(samples[IDEAL], row["samples"])
        if OURS in samples:
            row["over_ours"] = ratio(row["samples"], samples[OURS])
    return rows
