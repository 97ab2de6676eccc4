"""Forward and backward of a model of SmolLM2-135M's shape, on 4,096 packed tokens with half of the labels masked.

python benchmarks/fused_step.py

Every contender recomputes its layers. The memory is what a step adds, less the weights' gradients.
"""

from collections.abc import Callable

import torch
from targets import Target, conclude, peak_bytes
from transformers import AutoModelForCausalLM, LlamaConfig

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.timing import interleave, ratio
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.ops import REGISTRY
from mm_fsdp_ops.ops.workloads import MIXES, sample_lengths
from mm_fsdp_ops.patches.transformers import checkpointing

DEVICE, TOKENS = REGISTRY.device_for("auto"), 4096
DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
SHAPE = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
LENGTHS = sample_lengths(*MIXES["short"], TOKENS, seed=0)


def batch() -> dict[str, torch.Tensor]:
    ids = torch.randint(SHAPE["vocab_size"], (1, TOKENS), generator=torch.Generator().manual_seed(0))
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    is_prompt = torch.cat([torch.arange(length) < length / 2 for length in LENGTHS])
    tensors = {"input_ids": ids, "labels": ids.masked_fill(is_prompt, -100), "position_ids": positions}
    return {name: x.to(DEVICE) for name, x in tensors.items()}


def contender(attention: str, fuse: bool = False) -> tuple[Callable[[], None], int]:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE), attn_implementation=attention, dtype=DTYPE)
    checkpointing.enable(model.to(DEVICE).train())
    if fuse:
        mm.fuse_model(model)

    def step() -> None:
        (loss := model(**batch(), use_cache=False).loss).backward()
        model.zero_grad()
        losses[attention, fuse] = loss.item()

    return step, sum(x.nbytes for x in model.parameters())


if __name__ == "__main__":
    mm.apply_transformers_attention_patch()
    losses: dict[tuple[str, bool], float] = {}
    (stock, weights), (patched, _) = contender("sdpa"), contender("flash_attention_2")
    runs = {"stock SDPA": stock, "the patch": patched, "fused": contender("flash_attention_2", fuse=True)[0]}
    samples = interleave(runs, 2 if DEVICE.type == "cpu" else 10, DEVICE, "step")
    memory = {name: (peak_bytes(runs[name], DEVICE) - weights) / 2**30 for name in ("stock SDPA", "fused")}
    difference = max(losses.values()) / min(losses.values()) - 1
    targets = [Target(f"{name}: seconds", min(x)) for name, x in samples.items()]
    targets += [Target(f"{name}: GiB", x) for name, x in memory.items()]
    targets += [
        Target("the patch: speed-up on stock", ratio(samples["stock SDPA"], samples["the patch"])),
        Target("fused: speed-up on stock", ratio(samples["stock SDPA"], samples["fused"]), least=2),
        Target("fused: memory over stock's", memory["fused"] / memory["stock SDPA"], most=1 / 3),
        Target("relative difference of the losses", difference, most=1e-5 if DTYPE == torch.float32 else 1e-2),
    ]
    conclude(f"{describe_device(DEVICE)}; documents of {LENGTHS}", targets)
