"""The busiest rank's peak attention memory, inputs included, over that of one rank with the whole row.

torchrun --nproc-per-node 4 benchmarks/rank_memory.py
"""

import torch
import torch.distributed as dist
from targets import Target, conclude, peak_bytes

from mm_fsdp_ops.backends.registry import device_for
from mm_fsdp_ops.bench import parallel, single
from mm_fsdp_ops.bench.race import Contender
from mm_fsdp_ops.bench.workloads import Heads, Workload
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.parallel.state import every_split

if __name__ == "__main__":
    targets = []
    with every_split(device_for("auto").type) as states:
        device, ranks = states[0].device, dist.get_world_size()
        for name in "one", "mixed":
            dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
            workload = Workload.named(name, 2048 if device.type == "cpu" else 65536, Heads(16, 4, 128), dtype, device)
            inputs = sum(x.nbytes for x in workload.tensors)
            alone = inputs + peak_bytes(Contender.of(single.ours(workload), workload.tensors).run, device)
            for state in states:
                share = (inputs / ranks + peak_bytes(parallel.ours(workload, state).run, device)) / alone
                dist.all_reduce(worst := torch.tensor(share, device=device), dist.ReduceOp.MAX)
                measure = f"{name}, U x R = {state.ulysses_size} x {state.ring_size}"
                targets.append(Target(measure, worst.item(), most=0.45 if ranks >= 4 else None))
    conclude(describe_device(device), targets)
