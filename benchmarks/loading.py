"""The private memory that a rank adds while it loads, and while it exports, a model of 1.1 billion weights.

torchrun --nproc-per-node 4 benchmarks/loading.py

It needs 7 GB of temporary files. Pages of the mapped checkpoint are not private: the system shares and reclaims them.
"""

import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from targets import Target, conclude
from transformers import LlamaConfig, LlamaForCausalLM

import mm_fsdp_ops as mm

CONFIG = LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4)


def private_bytes() -> int:
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", Path("/proc/self/status").read_text())))


@contextmanager
def sampled(name: str, peaks: dict[str, int]) -> Iterator[None]:
    def sample() -> None:
        while not done.wait(0.002):
            peaks[name] = max(peaks.get(name, 0), private_bytes())

    done, began = threading.Event(), time.perf_counter()
    (thread := threading.Thread(target=sample)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    if dist.get_rank() == 0:
        print(f"{name} took {time.perf_counter() - began:.0f} s")


def save_random(_: int, folder: Path) -> None:
    with torch.device("meta"):
        model = LlamaForCausalLM(CONFIG).bfloat16()
    for weight in model.to_empty(device="cpu").parameters():
        weight.detach().copy_(torch.randn(weight.shape[-1]))
    model.save_pretrained(folder)


if __name__ == "__main__":
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(device_type="cpu")
    before, peaks = private_bytes(), {}
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(names := [own])
        if dist.get_rank() == 0:
            torch.multiprocessing.spawn(save_random, (Path(own, "in"),))  # Its memory is then no rank's.
        dist.barrier()
        with sampled("loading", peaks):
            model = mm.load_model(Path(names[0], "in"))
        with sampled("exporting", peaks):
            mm.export_model(model, Path(names[0], "out"))
    whole, targets = sum(x.numel() * x.itemsize for x in model.parameters()), []
    for name, peak in peaks.items():
        dist.all_reduce(most := torch.tensor(peak - before), dist.ReduceOp.MAX)
        measure = f"{name}: the busiest rank's peak over the model's {whole / 1e9:.1f} GB"
        targets.append(Target(measure, int(most) / whole, most=1 / dist.get_world_size() + 0.15))
    mm.destroy_parallel_state()
    conclude("CPU", targets)
