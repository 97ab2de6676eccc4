"""A sparse attention layer beside transformers' own: its time, its memory, and how that grows.

python benchmarks/sparse_layer.py [--crossover]

Each model is one layer, forward and backward, on one document, with 512 picks and a quarter or less of the real heads.
--crossover times the gather beside the masked kernel instead. That is where COPY_IN_HEADS comes from.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
import transformers
from targets import Target, conclude, peak_bytes, reuse_freed_memory

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.timing import interleave, ratio
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.ops import REGISTRY
from mm_fsdp_ops.ops.sparse_attention import entry, schedule
from mm_fsdp_ops.ops.sparse_attention.batch import SparseBatch
from mm_fsdp_ops.sequence.shard import Shard

DEVICE = REGISTRY.device_for("auto")
DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
TOKENS, PICKS, SHORT = 8192, 512, 2048
COMMON = {
    "hidden_size": 256,
    "intermediate_size": 8,
    "vocab_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 16,
}
GLM = {"num_key_value_heads": 16, "kv_lora_rank": 128, "q_lora_rank": 128, "qk_nope_head_dim": 48, "v_head_dim": 64}
GLM |= {"qk_rope_head_dim": 16, "index_n_heads": 8, "index_head_dim": 64, "index_topk": PICKS}
QWEN = {"num_key_value_heads": 2, "head_dim": 64, "layer_types": ["indexed_attention"], "hc_lowrank": 8}
QWEN |= {"indexer_n_heads": 16, "indexer_head_dim": 64, "indexer_budget": PICKS}
CONFIGS = {"GLM-5": ("glm_moe_dsa", GLM), "Qwen4": ("qwen4_text", QWEN)}


def contender(name: str, attention: str, tokens: int) -> Callable[[], None]:
    torch.manual_seed(0)
    model_type, sizes = CONFIGS[name]
    config = transformers.AutoConfig.for_model(model_type, **COMMON, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention, dtype=DTYPE).to(DEVICE).train()
    hidden = torch.randn(1, tokens, config.hidden_size, dtype=DTYPE, device=DEVICE)

    def step() -> None:
        model(inputs_embeds=hidden, use_cache=False).last_hidden_state.sum().backward()
        model.zero_grad()

    return step


def beside_stock() -> list[Target]:
    targets = []
    runs = {name: {who: contender(name, who, TOKENS) for who in ("sdpa", "flash_attention_2")} for name in CONFIGS}
    memory = {name: [peak_bytes(run, DEVICE) for run in pair.values()] for name, pair in runs.items()}
    for name, (stock, ours) in memory.items():
        short, long = (peak_bytes(contender(name, "flash_attention_2", n), DEVICE) for n in (SHORT, 10 * SHORT))
        targets.append(Target(f"{name}: MB of stock", stock / 1e6))
        targets.append(Target(f"{name}: our share of that", ours / stock, most=0.1))
        targets.append(Target(f"{name}: memory at ten times the tokens", long / short, most=12))
    reuse_freed_memory()
    for name, pair in runs.items():
        stock_seconds, our_seconds = interleave(pair, 2 if DEVICE.type == "cpu" else 10, DEVICE, name).values()
        targets.append(Target(f"{name}: seconds of stock", min(stock_seconds)))
        targets.append(Target(f"{name}: speed-up", ratio(stock_seconds, our_seconds), least=3))
    return targets


def crossover(heads: int = 8, tokens: int = 4096) -> list[Target]:
    q, k, v = (torch.randn(tokens, n, 64, dtype=DTYPE, device=DEVICE, requires_grad=True) for n in (heads, 1, 1))
    picks = (torch.rand(tokens, 1, PICKS) * torch.arange(1, tokens + 1)[:, None, None]).int().to(DEVICE)

    def run(copy_in_heads: int) -> None:
        schedule.COPY_IN_HEADS[DEVICE.type] = copy_in_heads
        batch = SparseBatch(Shard.of_row([tokens], None), DEVICE)
        entry.attend_to_picks(batch, q, k, v, picks, entry.Options(0.1)).sum().backward()

    reuse_freed_memory()
    samples = interleave({"gather": partial(run, 0), "mask": partial(run, tokens)}, 3, DEVICE, "crossover")
    keys_at_equal_cost = ratio(samples["gather"], samples["mask"]) * (tokens + PICKS) / 2
    return [Target("a copy, in heads", heads * (keys_at_equal_cost / PICKS - 1))]


if __name__ == "__main__":
    mm.apply_transformers_attention_patch()
    conclude(describe_device(DEVICE), crossover() if "--crossover" in sys.argv else beside_stock())
