"""A training step with a head that computes its own plain cross entropy, beside the same step with the stock head.

The vocabulary is large for the model's size, so the loss takes most of the step.
"""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from targets import Target, conclude
from torch.nn.functional import cross_entropy
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutput

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.timing import interleave, ratio
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.ops import REGISTRY

DOCUMENTS, VOCABULARY = (260, 572, 192), 32000


class OwnLoss(LlamaForCausalLM):
    def forward(self, input_ids: Any, position_ids: Any = None, labels: Any = None, **kwargs: Any) -> CausalLMOutput:
        logits = self.lm_head(self.model(input_ids, position_ids=position_ids, **kwargs)[0])
        predicting = logits[:, :-1].contiguous().view(-1, VOCABULARY)
        return CausalLMOutput(cross_entropy(predicting, labels[:, 1:].contiguous().view(-1)), logits)


def training_step(head: type, device: torch.device, fused: bool) -> Callable[[], float]:
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = head(LlamaConfig(vocab_size=VOCABULARY, attn_implementation="flash_attention_2", **sizes)).to(device)
    if fused:
        mm.fuse_model(model)
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None].to(device)
    ids = torch.randint(VOCABULARY, positions.shape).to(device)

    def step() -> float:
        model.zero_grad()
        loss = model(**mm.shard_batch({"input_ids": ids, "labels": ids, "position_ids": positions})).loss
        loss.backward()
        return loss.item()

    return step


if __name__ == "__main__":
    torch.set_num_threads(1)
    mm.apply_transformers_attention_patch()
    device, targets = REGISTRY.device_for("auto"), []
    for name, fused in ("unfused", False), ("fused", True):
        steps = {"stock": training_step(LlamaForCausalLM, device, fused), "own": training_step(OwnLoss, device, fused)}
        difference = abs(steps["own"]() / steps["stock"]() - 1)
        samples = interleave(steps, 15, device, "steps")
        targets += [
            Target(f"{name}: seconds with the stock head", statistics.median(samples["stock"])),
            Target(f"{name}: own loss over stock", ratio(samples["own"], samples["stock"]), most=1.05),
            Target(f"{name}: relative loss difference", difference, most=1e-6),
        ]
    conclude(describe_device(device), targets)
