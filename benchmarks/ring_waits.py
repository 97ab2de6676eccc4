"""A real ring whose kernel only sleeps, for as long as its query-key pairs would take. Eight ranks fit on two cores.

torchrun --nproc-per-node 8 benchmarks/ring_waits.py

The measure is the ranks' mean time in the kernel over the wall time. The cost model predicts it from the same schedule.
"""

import statistics
import time
from collections.abc import Callable
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from targets import Target, conclude
from torch import Tensor

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.cost import cost_of
from mm_fsdp_ops.bench.prices import BACKWARD, FORWARD, Direction, Machine, Prices
from mm_fsdp_ops.distributed.link import GroupLink
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Gradients, Kernel, KernelCall, Partial, Scoring
from mm_fsdp_ops.ops.attention.races import classic, parallel
from mm_fsdp_ops.ops.workloads import MIXES, Heads, Workload, sample_lengths
from mm_fsdp_ops.sequence.work import computed_pairs

TOKENS, BATCHES, SECONDS = 131072, 8, 3.0
HEADS = Heads(8, 8, 1)
"""As many KV heads as the ring can make groups of, and next to no bytes."""
LOOPBACK = Machine(ring_gbs=1, ulysses_gbs=1, memory_gbs=2, launch_us=30, latency_us=500)
"""Round figures for torch on a busy CPU, and for gloo."""


class Sleeping(Kernel):
    backend = name = "sleeping"

    def __init__(self, tflops: float) -> None:
        self.machine, self.slept = LOOPBACK._replace(tflops=tflops), 0.0

    def gap(self, spec: AttentionSpec) -> None:
        return None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Partial:
        self._sleep(q, call, FORWARD)
        return Partial(torch.zeros_like(q), torch.zeros(1, q.shape[2], q.shape[1]))

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: KernelCall, scoring: Scoring
    ) -> Gradients:
        self._sleep(q, call, BACKWARD)
        return Gradients(*map(torch.zeros_like, (q, k, v)))

    def _sleep(self, q: Tensor, call: KernelCall, direction: Direction) -> None:
        pairs = computed_pairs(*np.diff(call.segments), *call.band, tile=1).sum()
        seconds = Prices(q.shape[2], 1, q.shape[3], self.machine).kernel(pairs, direction).seconds
        self.slept += seconds
        time.sleep(seconds)


def share_in_kernel(run: Callable[[], object], kernel: Sleeping) -> float:
    dist.barrier()
    kernel.slept, start = 0.0, time.perf_counter()
    run()
    wall, slept = torch.tensor(time.perf_counter() - start), torch.tensor(kernel.slept)
    dist.all_reduce(wall, dist.ReduceOp.MAX)
    dist.all_reduce(slept)
    return float(slept / dist.get_world_size() / wall)


def shares(seed: int, link: GroupLink) -> tuple[float, float, float]:
    """Ours, the model's figure for it, and the classic ring's."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    lengths = tuple(sample_lengths(*MIXES["mixed"], TOKENS, seed))
    workload = Workload("mixed", lengths, HEADS, torch.bfloat16, torch.device("cpu"))
    plan = mm.plan_sequence(lengths, ranks)
    kernel = Sleeping(statistics.mean(plan.pairs) * HEADS.query * (FORWARD.flops + BACKWARD.flops) / SECONDS / 1e12)
    with mock.patch.object(classic, "kernel_for", return_value=kernel):
        ours = parallel.ring_rank(workload, plan, rank, link)
        theirs = classic.Zigzag(workload, classic.zigzag_plan(lengths, ranks), rank, link).ring().run
    modelled, _ = cost_of(plan, HEADS, kernel.machine, tile=1)
    return share_in_kernel(ours, kernel), modelled.kernel_seconds / modelled.seconds, share_in_kernel(theirs, kernel)


if __name__ == "__main__":
    torch.set_num_threads(1)
    state = mm.init_parallel_state(device_type="cpu")
    ours, modelled, theirs = np.array([shares(seed, GroupLink(state.world_group)) for seed in range(BATCHES)]).T
    title = f"{dist.get_world_size()} gloo ranks on a CPU, with a kernel that sleeps for {SECONDS:g} s"
    mm.destroy_parallel_state()
    targets = [
        Target("kernel time over wall time, mean", ours.mean(), least=0.93),
        Target("the same, worst batch", ours.min()),
        Target("the same for a classic zigzag ring, mean", theirs.mean()),
        Target("the cost model's figure, mean", modelled.mean()),
        Target("its error, worst batch", abs(modelled - ours).max(), most=0.05),
    ]
    conclude(title, targets)
