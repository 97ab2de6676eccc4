"""A whole training step of a random Llama on one packed row: forward, backward and AdamW, under FSDP2.

python benchmarks/model_step.py                        beside stock SDPA
torchrun --nproc-per-node 2 benchmarks/model_step.py   every U x R, beside each rank training alone on the whole row
"""

import functools
import os
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from targets import Target, conclude
from transformers import AutoModelForCausalLM, LlamaConfig

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.timing import interleave, ratio
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.distributed.meshes import every_split
from mm_fsdp_ops.distributed.state import using
from mm_fsdp_ops.ops import REGISTRY

DOCUMENTS = (260, 2572, 1187, 275, 174, 3234, 189, 301)


def trainer(implementation: str, device: torch.device, state: Any = None) -> tuple[Callable[[], None], float]:
    """A step, and the loss of the first one."""
    width, layers, repeat = (256, 2, 1) if device.type == "cpu" else (2048, 8, 4)
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 128}
    config = LlamaConfig(
        vocab_size=1024, hidden_size=width, intermediate_size=3 * width, num_hidden_layers=layers, **heads
    )
    torch.manual_seed(0)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation, dtype=dtype).to(device)
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS * repeat])[None].to(device)
    ids = torch.randint(1024, positions.shape).to(device)
    batch = {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions}
    within = functools.partial(using, state)
    with within():
        model = mm.parallelize_model(model) if state else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> Any:
        with within():
            loss = model(**mm.shard_batch(batch) if state else batch | {"use_cache": False}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    first = step()
    if state:
        torch.distributed.all_reduce(first.div_(state.cp_size))
    return step, first.item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    device, ranks = REGISTRY.device_for("auto"), int(os.environ.get("WORLD_SIZE", "1"))
    with ExitStack() as stack:
        stack.enter_context(mm.apply_transformers_attention_patch())
        states = stack.enter_context(every_split(device.type)) if ranks > 1 else []
        device = states[0].device if states else device
        peer = "one rank" if states else "stock SDPA"
        trainers = {peer: trainer("flash_attention_2" if states else "sdpa", device)}
        for state in states or [None]:
            name = f"ours {state.ulysses_size}x{state.ring_size}" if state else "ours"
            trainers[name] = trainer("flash_attention_2", device, state)
        samples = interleave({name: step for name, (step, _) in trainers.items()}, 3, device, "steps")
    targets = [Target(f"{name}: seconds", statistics.median(times)) for name, times in samples.items()]
    for name in list(samples)[1:]:
        gap = abs(trainers[name][1] / trainers[peer][1] - 1)
        targets.append(Target(f"{name}: speed-up on {peer}", ratio(samples[peer], samples[name]), least=1))
        targets.append(Target(f"{name}: relative loss difference", gap, most=1e-5 if device.type == "cpu" else 1e-2))
    conclude(describe_device(device), targets)
