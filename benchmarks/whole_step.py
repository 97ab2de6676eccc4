"""A whole step on one device, beside stock transformers at its best and beside the forward pass of TRL's SFTTrainer.

python benchmarks/whole_step.py

A step is forward, backward, clipping and fused AdamW, with every layer recomputed and half of the labels masked. The
peers run one document at a time and accumulate, so they compute no padding and need no mask. The memory is what a step
adds to the weights and the optimiser's state.
"""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from targets import Target, conclude, peak_bytes, reuse_freed_memory
from transformers import AutoConfig, AutoModelForCausalLM
from trl.trainer.utils import add_fused_lm_head

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.timing import interleave, ratio
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.ops import REGISTRY
from mm_fsdp_ops.ops.workloads import MIXES, sample_lengths

DEVICE, TOKENS = REGISTRY.device_for("auto"), 4096
DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
SHAPE = {"vocab_size": 8192, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
MODELS = {"dense": ("qwen3", {}), "MoE": ("qwen3_moe", EXPERTS), "Qwen3.5": ("qwen3_5_text", DELTA_NET)}
ROWS = {"short pack": sample_lengths(*MIXES["short"], TOKENS, seed=0), "one document": [TOKENS]}
STOCK, TRL, OURS = "stock", "TRL's head", "ours"
KERNELS = "aten::mm", "aten::bmm", "aten::addmm", "aten::_scaled_dot_product"


def samples_of(lengths: list[int]) -> list[dict[str, torch.Tensor]]:
    generator, samples = torch.Generator().manual_seed(0), []
    for length in lengths:
        ids = torch.randint(SHAPE["vocab_size"], (1, length), generator=generator)
        samples.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < length / 2, -100)})
    return samples


def contender(who: str, model_name: str, lengths: list[int]) -> Callable[[], float]:
    torch.manual_seed(0)
    model_type, sizes = MODELS[model_name]
    config, attention = (
        AutoConfig.for_model(model_type, **SHAPE, **sizes),
        "flash_attention_2" if who == OURS else "sdpa",
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=DTYPE).to(DEVICE).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer, samples = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), samples_of(lengths)
    options: dict[str, Any] = {"use_cache": False, "num_items_in_batch": mm.count_targets(samples)}
    if who == OURS:
        mm.fuse_model(model)
        options["skip_flash_attn_recompute"] = True
    elif who == TRL:
        add_fused_lm_head(model)
        options["fused_lm_head"] = True

    def step() -> float:
        total = 0.0
        for batch in [mm.pack_samples(samples, config)] if who == OURS else samples:
            loss = model(**{name: value.to(DEVICE) for name, value in batch.items()}, **options).loss
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


def share_in_kernels(step: Callable[[], float]) -> float:
    with torch.profiler.profile() as profile:
        step()
    events = profile.key_averages()
    in_kernels = sum(event.self_cpu_time_total for event in events if event.key.startswith(KERNELS))
    return in_kernels / sum(event.self_cpu_time_total for event in events)


if __name__ == "__main__":
    mm.apply_transformers_attention_patch()
    cases = {
        f"{model}, {row}": {who: contender(who, model, lengths) for who in (STOCK, TRL, OURS)}
        for model in MODELS
        for row, lengths in ROWS.items()
    }
    losses = [[run() for run in runs.values()] for runs in cases.values()]
    memory = {name: {who: peak_bytes(run, DEVICE) for who, run in runs.items()} for name, runs in cases.items()}
    reuse_freed_memory()
    targets, speed_ups, fastest = [], [], {}
    for name, runs in cases.items():
        seconds = interleave(runs, 2 if DEVICE.type == "cpu" else 10, DEVICE, name)
        fastest[name] = min(STOCK, TRL, key=lambda who, seconds=seconds: min(seconds[who]))
        speed_ups.append(ratio(seconds[fastest[name]], seconds[OURS]))
        targets.append(Target(f"{name}: speed-up on {fastest[name]}", speed_ups[-1], least=1))
    targets.append(Target("the mean speed-up", statistics.geometric_mean(speed_ups), least=1.5))
    if DEVICE.type == "cpu":
        share = share_in_kernels(cases["dense, short pack"][OURS])
        targets.append(Target("dense, short pack: share in matmuls and attention", share, least=0.9))
    for name, peaks in memory.items():
        targets.append(Target(f"{name}: our memory over that peer's", peaks[OURS] / peaks[fastest[name]], most=1))
    difference = max(max(each) / min(each) - 1 for each in losses)
    targets.append(
        Target("relative difference of the losses", difference, most=1e-5 if DTYPE == torch.float32 else 1e-2)
    )
    conclude(describe_device(DEVICE), targets)
