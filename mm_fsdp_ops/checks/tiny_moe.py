"""The model and the data of the whole job that `verify` runs, and what one stock process makes of them."""

import copy
import functools
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mm_fsdp_ops.sequence.documents import IGNORED

VOCABULARY, EXPERTS, PICKS = 128, 8, 2
STEPS, LENGTHS = 3, (29, 5, 43, 12)
MAX_NORM = 0.5
"""Below the gradients' norm, so that every step is clipped."""
ADAMW: dict[str, Any] = {"lr": 1e-2, "eps": 1e-3}
"""With the usual `eps`, a gradient that is all rounding error would move its weight as far as any other."""


class Outcome(NamedTuple):
    figures: list[dict[str, float]]
    """Each step's loss, balancing loss and gradient norm."""
    weights: dict[str, Tensor]


def build() -> Any:
    """Each token names its experts in its embedding, by a wide margin. So no rounding changes the routing."""
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 96, "num_hidden_layers": 2, "initializer_range": 0.05}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    experts = {"num_experts": EXPERTS, "num_experts_per_tok": PICKS, "moe_intermediate_size": 48}
    balancing = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
    config = transformers.Qwen3MoeConfig(**sizes, **heads, **experts, **balancing)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        embedding = model.get_input_embeddings().weight.normal_(std=0.5)
        embedding[:, :EXPERTS] = 0
        popularity = torch.arange(1.0, EXPERTS + 1).expand(VOCABULARY, -1)  # Uneven, as in a real model.
        embedding.scatter_(1, torch.multinomial(popularity, PICKS), 5.0)
        for layer in model.model.layers:
            layer.mlp.gate.weight.mul_(0.1).add_(0.4 * torch.eye(*layer.mlp.gate.weight.shape))
    return model


def documents(step: int, replica: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(replica * STEPS + step)
    return [torch.randint(VOCABULARY, (length + step + replica % 3,), generator=generator) for length in LENGTHS]


@functools.cache
def reference(replicas: int, dtype: torch.dtype) -> Outcome:
    """The job on the CPU, with all replicas' documents as padded rows. It computes in `dtype`, on fp32 weights."""
    model, figures = build().train(), []
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for step in range(STEPS):
        rows = [document for replica in range(replicas) for document in documents(step, replica)]
        labels = pad_sequence(rows, batch_first=True, padding_value=IGNORED)
        working = copy.deepcopy(model).to(dtype)
        output = working(labels.clamp(min=0), attention_mask=(labels != IGNORED).long(), labels=labels)
        output.loss.backward()
        for weight, rounded in zip(model.parameters(), working.parameters(), strict=True):
            weight.grad = torch.zeros_like(weight) if rounded.grad is None else rounded.grad.float()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        figures.append({"loss": output.loss.item(), "balancing loss": output.aux_loss.item(), "norm": norm.item()})
    return Outcome(figures, model.state_dict())
