"""A gated delta net beside transformers' own, and what its ranks send.

python benchmarks/recurrence.py

The times are for one layer, forward and backward, with a quarter of Qwen3.5's heads. Stock runs each document alone.
The bytes are counted from the plan, for Qwen3.5's whole layer in bf16 on a ring of 8 with 32K tokens a rank.
"""

from collections.abc import Callable

import numpy as np
import torch
from targets import Target, conclude, reuse_freed_memory
from transformers import Qwen3_5TextConfig, Qwen3_5TextModel

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.timing import interleave, ratio
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.ops import REGISTRY
from mm_fsdp_ops.ops.workloads import MIXES, sample_lengths
from mm_fsdp_ops.sequence.plan import plan_sequence
from mm_fsdp_ops.sequence.runs import Runs

DEVICE = REGISTRY.device_for("auto")
DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
SHAPE = {"hidden_size": 512, "linear_num_key_heads": 4, "linear_num_value_heads": 8, "vocab_size": 8}
SHAPE |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_hidden_layers": 1, "intermediate_size": 8}
ROWS = {
    "one document of 16K": ([16384], 4),
    "500 documents of 8 to 56 tokens": (np.random.default_rng(0).integers(8, 57, 500).tolist(), 3),
}
"""The lengths, and the speed-up to reach."""
RING, TOKENS_A_RANK = 8, 32768
STATE_BYTES = 32 * 128 * 128 * 4
HALO_TOKEN_BYTES, HALO_TOKENS = 2 * (2 * 16 + 32) * 128, 3


def contender(attention: str, lengths: list[int]) -> Callable[[], None]:
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(**SHAPE, layer_types=["linear_attention"])
    model = Qwen3_5TextModel._from_config(config, attn_implementation=attention, dtype=DTYPE).to(DEVICE).train()
    hidden = torch.randn(1, sum(lengths), config.hidden_size, dtype=DTYPE, device=DEVICE)
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(DEVICE)
    pieces = lengths if attention == "sdpa" else [sum(lengths)]

    def step() -> None:
        for part, places in zip(hidden.split(pieces, 1), positions.split(pieces, 1), strict=True):
            model(inputs_embeds=part, position_ids=places, use_cache=False).last_hidden_state.sum().backward()
        model.zero_grad()

    return step


def megabytes_sent(lengths: list[int]) -> float:
    """By the busiest rank, in one pass."""
    runs = Runs.of_plan(plan_sequence(lengths, RING))
    cuts = np.bincount(runs.rank[runs.has_child], minlength=RING)
    return cuts.max() * (STATE_BYTES + HALO_TOKENS * HALO_TOKEN_BYTES) / 1e6


if __name__ == "__main__":
    reuse_freed_memory()
    mm.apply_transformers_attention_patch()
    targets = []
    for name, (row, least) in ROWS.items():
        runs = {"stock": contender("sdpa", row), "ours": contender("flash_attention_2", row)}
        samples = interleave(runs, 3 if DEVICE.type == "cpu" else 10, DEVICE, name)
        targets += [Target(f"{name}, {who}: seconds", min(seconds)) for who, seconds in samples.items()]
        targets.append(Target(f"{name}: speed-up", ratio(samples["stock"], samples["ours"]), least=least))
    total = RING * TOKENS_A_RANK
    targets.append(Target("one document: MB sent", megabytes_sent([total]), most=20))
    for name, mix in MIXES.items():
        worst = max(megabytes_sent(sample_lengths(*mix, total, seed=seed)) for seed in range(10))
        targets.append(Target(f"{name}, the worst of 10 rows: MB sent", worst, most=20))
    conclude(describe_device(DEVICE), targets)
