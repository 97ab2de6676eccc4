"""200 AdamW steps of fused models on several ranks, beside one stock eager process that sees each sample alone.

torchrun --nproc-per-node 4 benchmarks/convergence.py [--plots FOLDER] [--steps N] [MODEL ...]
torchrun --nproc-per-node 2 benchmarks/convergence.py Qwen4-MoE
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import transformers
from matplotlib.figure import Figure
from targets import Target, conclude
from torch.nn.functional import cross_entropy
from tqdm import trange

import mm_fsdp_ops as mm
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.distributed.meshes import every_split
from mm_fsdp_ops.distributed.state import using
from mm_fsdp_ops.ops import REGISTRY

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import corpus
import finetune_vl

SAMPLES = 4
DEVICE_TYPE = REGISTRY.device_for("auto").type
# At 1e-3 the small Qwen3-VL is chaotic: eager differs from itself by 0.04 when it adds the samples in another order.
RATE = 3e-4
KEPT_SIZES = "vocab", "hidden_size", "num_", "head_dim", "linear_", "rope_"
Batch = dict[str, torch.Tensor]


class Task(NamedTuple):
    build: Callable[..., Any]
    sample: Callable[[int], Batch]
    pack: Callable[[list[Batch]], Batch]
    splits: tuple[str, ...]


def llama() -> Task:
    sizes = {"hidden_size": 72, "intermediate_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3}
    return on_text(transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes), "1 x 4", "2 x 2", "4 x 1")


def granite_hybrid() -> Task:
    """Two layers of Mamba 2, and one of attention between them."""
    sizes = {"hidden_size": 64, "shared_intermediate_size": 128, "num_attention_heads": 4, "num_local_experts": 0}
    sizes |= {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
    layers = {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
    return on_text(transformers.GraniteMoeHybridConfig(vocab_size=256, **layers, **sizes), "2 x 2")


def on_text(config: Any, *splits: str) -> Task:
    texts = corpus.read_documents(None)

    def pack(samples: list[Batch]) -> Batch:
        return transformers.DataCollatorWithFlattening()([{"input_ids": x["input_ids"][0].tolist()} for x in samples])

    return Task(
        functools.partial(transformers.AutoModelForCausalLM.from_config, config),
        lambda index: {"input_ids": torch.tensor([list(texts[7 * index % len(texts)].encode()[:160])])},
        pack,
        splits,
    )


def qwen(family: str) -> Task:
    return with_images(finetune_vl.small_config(family), "2 x 2")


def with_images(config: Any, *splits: str) -> Task:
    return Task(
        functools.partial(transformers.AutoModelForImageTextToText.from_config, config),
        lambda index: finetune_vl.sample(index, config, lambda text: list(text.encode())),
        lambda samples: mm.pack_samples(samples, config),
        splits,
    )


def qwen4_moe() -> Task:
    """With a delta net, sparse attention and split experts. Its indexer has heads enough to avoid ties.

    It has no n-gram layer, as by default. That layer's gate is so steep at 0 that two stock runs drift apart.
    """
    base = finetune_vl.small_config("qwen3_5").to_dict()
    text = {name: base["text_config"][name] for name in base["text_config"] if name.startswith(KEPT_SIZES)}
    text |= {"layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 8}
    text |= {"indexer_n_heads": 24, "indexer_head_dim": 16, "indexer_budget": 8, "indexer_compress_ratio": 2}
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    text |= {"shared_expert_intermediate_size": 32}
    tower = {name: value for name, value in base["vision_config"].items() if name != "model_type"}
    marks = {name: token for name, token in base.items() if name.endswith("_token_id")}
    return with_images(transformers.Qwen4MoeConfig(text_config=text, vision_config=tower, **marks), "1 x 2")


def curve(task: Task, steps: int, parallel: bool) -> np.ndarray:
    torch.manual_seed(0)
    model = task.build(attn_implementation="flash_attention_2" if parallel else "eager").train()
    if parallel:
        mm.fuse_model(
            mm.parallelize_model(model, expert_parallel=hasattr(model.config.get_text_config(), "num_experts"))
        )
    optimizer, losses = torch.optim.AdamW(model.parameters(), RATE), []
    for step in trange(steps, leave=False, disable=True if dist.get_rank() else None):
        samples = [task.sample(step * SAMPLES + index) for index in range(SAMPLES)]
        loss = model(**mm.shard_batch(task.pack(samples))).loss if parallel else loss_alone(model, samples)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    if parallel:
        dist.all_reduce(mean := torch.stack(losses) / dist.get_world_size())
        return mean.cpu().numpy()
    return torch.stack(losses).numpy()


def loss_alone(model: Any, samples: list[Batch]) -> torch.Tensor:
    logits, targets = [], []
    for sample in samples:
        image = sample["input_ids"] == getattr(model.config, "image_token_id", -1)
        types = {"mm_token_type_ids": image.long()} if image.any() else {}
        logits.append(
            model(**sample, **types, attention_mask=torch.ones_like(image).long(), use_cache=False).logits[0, :-1]
        )
        targets.append(sample["input_ids"].masked_fill(image, -100)[0, 1:])
    return cross_entropy(torch.cat(logits), torch.cat(targets))


def plot(name: str, expected: np.ndarray, curves: dict[str, np.ndarray], folder: Path) -> None:
    figure, steps = Figure(figsize=(9, 2.8), layout="constrained"), range(1, len(expected) + 1)
    loss, gap = figure.subplots(1, 2)
    loss.plot(steps, expected, color="0.75", linewidth=4, label="one eager process")
    for split, losses in curves.items():
        loss.plot(steps, losses, linewidth=1, label=f"U x R = {split}")
        gap.plot(steps, abs(losses - expected), ".", markersize=3)
    loss.set(title=f"{name}: loss ({DEVICE_TYPE.upper()}, fp32)", xlabel="step")
    gap.set(title="difference from the eager process", xlabel="step", ylim=(0, 1e-3))
    gap.set_yscale("symlog", linthresh=1e-7)
    loss.legend()
    figure.savefig(folder / f"convergence-{name.lower()}.png", dpi=90)


if __name__ == "__main__":
    known = {"Llama": llama(), "Qwen3-VL": qwen("qwen3_vl"), "Qwen3.5": qwen("qwen3_5"), "Granite": granite_hybrid()}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(known)} and Qwen4-MoE")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--plots", type=Path)
    options = parser.parse_args()
    tasks, targets = {name: qwen4_moe() if name == "Qwen4-MoE" else known[name] for name in options.models or known}, []
    with every_split(DEVICE_TYPE, extra_parallel_sizes=[2]) as states:
        # Each of the first ranks trains one reference on its CPU, before the patch is applied.
        references: list[Any] = [None] * dist.get_world_size()
        mine = list(tasks.values())[dist.get_rank() :][:1]
        dist.all_gather_object(references, curve(mine[0], options.steps, parallel=False) if mine else None)
        mm.apply_transformers_attention_patch()
        by_split = {f"{state.ulysses_size} x {state.ring_size}": state for state in states}
        for (name, task), expected in zip(tasks.items(), references, strict=False):
            curves = {}
            for split in task.splits:
                with using(by_split[split]):
                    curves[split] = curve(task, options.steps, parallel=True)
                gap = float(abs(curves[split] - expected).max())
                targets.append(Target(f"{name}, U x R = {split}: largest loss difference", gap, most=1e-3))
            if options.plots and dist.get_rank() == 0:
                plot(name, expected, curves, options.plots)
    conclude(describe_device(torch.device(DEVICE_TYPE)), targets)
