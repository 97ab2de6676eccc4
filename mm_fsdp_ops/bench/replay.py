"""Replays every ring rank's kernel calls and merges on one device. Nothing is sent, so this measures balance alone."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

from mm_fsdp_ops.bench.timing import interleave
from mm_fsdp_ops.ops.attention.context.ring_schedule import RingSchedule
from mm_fsdp_ops.ops.attention.engine import BackwardPass, ForwardPass, GradientSum, Tape
from mm_fsdp_ops.ops.attention.kernels.interface import CAUSAL
from mm_fsdp_ops.ops.attention.races.classic import ring_kernel, zigzag_plan
from mm_fsdp_ops.ops.race import OURS
from mm_fsdp_ops.ops.workloads import Workload
from mm_fsdp_ops.sequence.plan import Plan, plan_sequence


def replay(workload: Workload, ranks: int, repeats: int) -> list[dict[str, Any]]:
    plans = {OURS: plan_sequence(workload.lengths, ranks), "zigzag ring": zigzag_plan(workload.lengths, ranks)}
    runs = {f"{name} {rank}": run for name, plan in plans.items() for rank, run in enumerate(_ranks(workload, plan))}
    runs["whole"] = _ranks(workload, plan_sequence(workload.lengths))[0]
    samples = interleave(runs, repeats, workload.device, f"{workload.name} on {ranks}", shortest=0.02)
    seconds = {name: min(times) for name, times in samples.items()}  # Or the busiest of 64 would be the unluckiest.
    rows = []
    for name in plans:
        times = [seconds[f"{name} {rank}"] for rank in range(ranks)]
        row = {"operator": "attention", "workload": workload.name, "documents": len(workload.lengths)}
        row |= {"contender": name, "status": "ok", "ranks": ranks, "seconds": max(times), "rank_seconds": times}
        rows.append(
            row | {"balance": max(times) / statistics.mean(times), "of_ideal": seconds["whole"] / ranks / max(times)}
        )
    return rows


def _ranks(workload: Workload, plan: Plan) -> list[Callable[[], None]]:
    kernel, layout, scoring = ring_kernel(workload)

    def of(rank: int) -> Callable[[], None]:
        schedule = RingSchedule.of(plan, rank, CAUSAL, layout)
        q, k, v, dout = workload.tensors  # The values do not change the time, so any tokens stand for the rank's.
        count = plan.token_counts[rank]
        q, dout = q[:, :count], dout[:, :count]
        stages = [(schedule.own, count), *((x.calls, x.incoming) for x in schedule.stages if x.incoming)]

        def run() -> None:
            forward = ForwardPass(kernel, q, v.shape[3], scoring)
            for calls, keys in stages:
                forward.run(calls, k[:, :keys], v[:, :keys])
            backward, states = (
                BackwardPass(kernel, dout, q, Tape([*forward.finish()], []), scoring),
                iter(forward.states),
            )
            for calls, keys in stages:
                held = k[:, :keys], v[:, :keys]
                backward.run(calls, states, *held, GradientSum(held[0]), GradientSum(held[1]))

        return run

    return [of(rank) for rank in range(plan.ring_size)]
