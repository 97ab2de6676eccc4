"""The busiest rank's peak attention memory, inputs included, over that of one rank with the whole row.

torchrun --nproc-per-node 4 benchmarks/rank_memory.py
"""

import torch
import torch.distributed as dist
from targets import Target, conclude, peak_bytes

from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.distributed.meshes import every_split
from mm_fsdp_ops.ops import REGISTRY
from mm_fsdp_ops.ops.attention.races import parallel, single
from mm_fsdp_ops.ops.race import Contender
from mm_fsdp_ops.ops.workloads import Heads, Workload


def peak(workload: Workload, attend: single.Attend, tokens: torch.Tensor | slice) -> int:
    """As in a layer, q, k and v are made afresh, and last only as long as attention keeps them."""
    run = Contender.of(lambda *qkv: attend(*map(torch.clone, qkv)), workload.tensors, tokens).run
    return workload.tensors[3][:, tokens].nbytes + peak_bytes(run, workload.device)


if __name__ == "__main__":
    targets = []
    with every_split(REGISTRY.device_for("auto").type) as states:
        device, ranks = states[0].device, dist.get_world_size()
        for name in "one", "mixed":
            dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
            workload = Workload.named(name, 2048 if device.type == "cpu" else 65536, Heads(16, 4, 128), dtype, device)
            alone = peak(workload, single.ours(workload), slice(None))
            for state in states:
                share = peak(workload, *parallel.sharded(workload, state)) / alone
                dist.all_reduce(worst := torch.tensor(share, device=device), dist.ReduceOp.MAX)
                measure = f"{name}, U x R = {state.ulysses_size} x {state.ring_size}"
                targets.append(Target(measure, worst.item(), most=0.45 if ranks >= 4 else None))
    conclude(describe_device(device), targets)
