"""Train a small mixture of experts with its balancing loss, and check the run against one stock eager process.

By default four ranks form two rings of 2, and each pair shares the experts. Nothing is downloaded: the model is a
random Qwen3-MoE, and its text is the bytes of Python's help topics.
"""

import argparse
from typing import Any

import corpus
import torch
import torch.distributed as dist
import transformers
from launch import launch, positive, rank_options

import mm_fsdp_ops as mm

SAMPLES, RATE, TOLERANCE = 4, 3e-4, 1e-3
SIZES = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
BALANCING = {"output_router_logits": True, "router_aux_loss_coef": 0.01}
TEXTS = [list(text.encode()[:96]) for text in corpus.read_documents(None)]


def build(**implementations: str) -> Any:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**SIZES, **EXPERTS, **BALANCING)
    return transformers.AutoModelForCausalLM.from_config(config, **implementations).train()


def documents_at(step: int) -> list[list[int]]:
    return [TEXTS[7 * (step * SAMPLES + index) % len(TEXTS)] for index in range(SAMPLES)]


def train(options: argparse.Namespace) -> list[float]:
    state = mm.init_parallel_state(
        options.ulysses, options.ring, extra_parallel_sizes=[options.expert_ranks], device_type=options.device
    )
    model = mm.parallelize_model(build(attn_implementation="flash_attention_2"), expert_parallel=True)
    mm.fuse_model(model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), RATE), []
    for step in range(options.steps):
        samples = [{"input_ids": ids} for ids in documents_at(step)[state.dp_rank :: state.dp_size]]
        output = model(**mm.shard_batch(mm.pack_samples(samples, model.config)))
        output.loss.backward()
        mm.clip_grad_norm(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := output.loss.detach() / dist.get_world_size())
        losses.append(loss.item())
        if dist.get_rank() == 0 and (step + 1) % 10 == 0:
            print(f"step {step + 1:3}  loss {losses[-1]:.4f}  balancing loss {output.aux_loss:.4f}", flush=True)
    return losses


def train_stock(steps: int) -> list[float]:
    """On the CPU, on padded rows, and with nothing of this package."""
    model = build(attn_implementation="eager", experts_implementation="eager")
    optimizer, losses = torch.optim.AdamW(model.parameters(), RATE), []
    for step in range(steps):
        labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, documents_at(step))), True, -100)
        loss = model(input_ids=labels.clamp(min=0), attention_mask=labels >= 0, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(options: argparse.Namespace) -> None:
    with mm.apply_transformers_attention_patch(options.backend):
        losses = train(options)
    is_first = dist.get_rank() == 0
    mm.destroy_parallel_state()
    if is_first:
        gap = (torch.tensor(losses) - torch.tensor(train_stock(options.steps))).abs().max().item()
        print(f"largest difference from one eager process in {options.steps} steps: {gap:.1e}")
        if not gap <= TOLERANCE:
            raise mm.MMError(f"That is more than {TOLERANCE}. Run `mm-fsdp-ops verify` to find the cause.")


if __name__ == "__main__":
    parser = rank_options(__doc__)
    parser.add_argument("--steps", type=positive, default=200, help="(%(default)s)")
    parser.set_defaults(ranks=4, ring=2, expert_ranks=2)
    launch(main, parser.parse_args())
