"""Tiny mixtures of experts with their balancing loss on, and one eager process as their reference."""

import copy

import pytest
import torch

from ut import models

needs_registry = pytest.mark.skipif(models.VERSION < (5, 0), reason="the experts registry came with transformers 5")
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
DEEPSEEK = {"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SETTINGS = {
    "qwen3_moe": BALANCED,
    "qwen3_5_moe_vl": BALANCED,
    "qwen3_vl_moe": BALANCED,
    "gpt_oss": BALANCED | {"num_local_experts": 4},
    "deepseek_v3": DEEPSEEK | {"n_group": 2, "topk_group": 1},
}


def build(family, implementation="flash_attention_2", **overrides):
    settings = SETTINGS[family] | overrides
    if text := models.FAMILIES[family][1].get("text_config"):
        settings = {"text_config": copy.deepcopy(text) | settings}
    model = models.build(family, implementation, **settings).train()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("proj_bias"):
                weight.normal_(std=0.2)
    if implementation == "eager" and models.VERSION >= (5, 0):
        model.set_experts_implementation("eager")
    return model


def samples(family, lengths, seed=0):
    """For a vision-language model, each has an image."""
    image = [(4, 2), 1] * family.count("_vl")
    return [models.sample(family, length, *image, seed=seed * 100 + n) for n, length in enumerate(lengths)]


def stock_step(eager, batch):
    """The stock forward on padded rows, with nothing of ours."""
    output = eager(**models.collated(batch), use_cache=False, **asking(eager))
    output.loss.backward()
    return output


def asking(model):
    """Some vision-language heads do not read the switch from their config."""
    return {"output_router_logits": True} if getattr(model.config.get_text_config(), "output_router_logits", 0) else {}


def send_all_to_first_expert(model):
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, args: (args[0], torch.zeros_like(args[1]), args[2]))
    return model
