"""What sharing prefixes gains: an update's time, the balance of 8 ranks, and the time to find the tree.

python benchmarks/shared_prefixes.py

The update is forward, backward and AdamW for a fused Qwen3, on a prompt of 4,096 tokens and 8 answers of 256.
"""

import statistics
import timeit
from functools import partial
from typing import Any

import numpy as np
import torch
from targets import Target, conclude, reuse_freed_memory
from transformers import AutoModelForCausalLM, Qwen3Config

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.timing import interleave, ratio
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.ops import REGISTRY
from mm_fsdp_ops.sequence.documents import read_documents
from mm_fsdp_ops.sequence.plan import planned
from mm_fsdp_ops.sequence.prefixes import tree_of

DEVICE = REGISTRY.device_for("auto")
PROMPT, ANSWER, ANSWERS, RANKS = 4096, 256, 8, 8
SHAPE = {"vocab_size": 512, "hidden_size": 768, "intermediate_size": 2304, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
"""As in Qwen3-8B on this batch, attention has a tenth of the FLOPs, and the head half a percent."""
CONFIG = Qwen3Config(**SHAPE)
Samples = list[dict[str, torch.Tensor]]


def tokens(count: int) -> torch.Tensor:
    return torch.randint(CONFIG.vocab_size, (count,))


def groups(count: int) -> Samples:
    samples = []
    for _ in range(count):
        prompt = tokens(PROMPT)
        for _ in range(ANSWERS):
            ids = torch.cat([prompt, tokens(ANSWER)])
            samples.append({"input_ids": ids, "completion_mask": torch.arange(len(ids)) >= PROMPT})
    return samples


def agent_tree(turns: int = 64) -> Samples:
    """Each sample adds a turn of 100 to 1,000 tokens to one of the last four, and ends in thoughts of its own."""
    histories = [tokens(2000)]
    for _ in range(turns):
        earlier = histories[-int(torch.randint(1, min(len(histories), 4) + 1, ()))]
        histories.append(torch.cat([earlier, tokens(int(torch.randint(100, 1000, ())))]))
    return [{"input_ids": torch.cat([history, tokens(300)])} for history in histories]


def update_targets() -> list[Target]:
    dtype = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_config(CONFIG, attn_implementation="flash_attention_2", dtype=dtype).to(DEVICE)
    mm.fuse_model(model)
    optimizer, batch = torch.optim.AdamW(model.parameters(), fused=True), mm.pack_samples(groups(1), CONFIG)

    def update(share_prefixes: bool) -> None:
        local = mm.shard_batch(batch, share_prefixes=share_prefixes)
        model(**{name: _on_device(value) for name, value in local.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    reuse_freed_memory()
    samples = interleave({"copies": partial(update, False), "shared": partial(update, True)}, 3, DEVICE, "update")
    computed = mm.shard_batch(batch, share_prefixes=True)["input_ids"].numel()
    return [
        Target("tokens, copies over shared", batch["input_ids"].numel() / computed),
        Target("seconds with copies", min(samples["copies"])),
        Target("speed-up", ratio(samples["copies"], samples["shared"]), least=5),
    ]


def _on_device(value: Any) -> Any:
    return value.to(DEVICE) if isinstance(value, torch.Tensor) else value


def imbalance(samples: Samples) -> float:
    batch = mm.pack_samples(samples, CONFIG)
    tree, _ = tree_of(batch, read_documents(batch))
    pairs = planned(tree.lengths, RANKS, 1, True, [None], tree.forks).pairs
    return max(pairs) / statistics.mean(pairs)


def milliseconds_to_find(samples: Samples) -> float:
    batch = mm.pack_samples(samples, CONFIG)
    return 1e3 * min(timeit.repeat(partial(tree_of, batch, read_documents(batch)), number=1, repeat=5))


if __name__ == "__main__":
    mm.apply_transformers_attention_patch()
    torch.manual_seed(0)
    million, four_million = (milliseconds_to_find(groups(count)) for count in (30, 120))
    unrelated = [{"input_ids": tokens(length)} for length in np.full(1000, 1044)]
    targets = [
        Target("ms to find the tree in 1M tokens", million, most=100),
        Target("  at four times the tokens, over that", four_million / million, most=6),
        Target("  ms if 1,000 documents have nothing in common", milliseconds_to_find(unrelated), most=100),
        Target("busiest rank over the mean, 1 to 12 groups", max(imbalance(groups(n)) for n in range(1, 13)), most=1.1),
        Target(
            "  the same for 12 agent trees, one at a time", max(imbalance(agent_tree()) for _ in range(12)), most=1.1
        ),
    ]
    conclude(describe_device(DEVICE), targets + update_targets())
