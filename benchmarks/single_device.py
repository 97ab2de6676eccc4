"""Attention on one device, forward and backward, beside the bare kernel and stock SDPA.

python benchmarks/single_device.py
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from targets import Target, conclude, peak_bytes

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.timing import interleave, ratio
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.ops import REGISTRY
from mm_fsdp_ops.ops.attention.races import single
from mm_fsdp_ops.ops.race import OURS, Contender
from mm_fsdp_ops.ops.workloads import Heads, Workload

DOCUMENTS = (260, 2572, 1187, 275, 174, 3234, 189, 301)


def over(workload: Workload, peer: Callable[[Workload], single.Attend], repeats: int) -> float:
    """Our time over the peer's."""
    makers = {OURS: single.ours, "peer": peer}
    runs = {name: Contender.of(make(workload), workload.tensors).run for name, make in makers.items()}
    runs["peer"]()
    samples = interleave(runs, repeats, workload.device, workload.name)
    return ratio(samples[OURS], samples["peer"])


def added_microseconds(workload: Workload) -> float:
    """Python time of a forward call over the bare kernel's, on tensors so small that the kernel takes next to none."""
    q, k, v = (x.clone().requires_grad_() for x in workload.tensors[:3])
    heads_first, positions = [x.transpose(1, 2) for x in (q, k, v)], workload.positions()
    bare = single.bare(workload, "auto")
    calls = lambda: mm.flash_attention_forward(None, *heads_first, None, position_ids=positions), lambda: bare(q, k, v)
    differences = []
    for _ in range(41):
        seconds = []
        for call in calls:
            start = time.perf_counter()
            for _ in range(200):
                call()
            seconds.append((time.perf_counter() - start) / 200)
        differences.append(seconds[0] - seconds[1])
    return 1e6 * statistics.median(differences)


def memory(workload: Workload) -> int:
    return peak_bytes(Contender.of(single.ours(workload), workload.tensors).run, workload.device)


if __name__ == "__main__":
    torch.set_num_threads(1)
    device = REGISTRY.device_for("auto")
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    packed = Workload("8 documents", DOCUMENTS, Heads(9, 3, 64), dtype, device)
    tiny = replace(packed, name="tiny documents", lengths=(2, 6, 3, 5) * 500)
    dense = replace(packed, name="one document", lengths=(8192,), heads=Heads(3, 1, 64))
    narrow = replace(packed, heads=Heads(3, 1, 64))
    bare_kernel = partial(single.bare, backend="auto")
    speedup = 1 / over(packed, single.stock_sdpa, 3)
    targets = [
        Target("8 documents: speed-up on stock SDPA", speedup, least=5 if device.type == "cpu" else 1),
        Target("8 documents: time over the bare kernel", over(packed, bare_kernel, 11), most=1.03),
        Target("one 8K document: time over the bare kernel", over(dense, bare_kernel, 7), most=1.03),
        Target("2,000 tiny documents: speed-up on stock SDPA", 1 / over(tiny, single.stock_sdpa, 1), least=1),
        Target("microseconds added to a call", added_microseconds(replace(narrow, lengths=(4,))), most=50),
    ]
    growth = memory(replace(narrow, lengths=DOCUMENTS * 10)) / memory(narrow)
    conclude(describe_device(device), [*targets, Target("peak memory at ten times the tokens", growth, most=10.5)])
