"""A model's packed loss and gradients, against its eager self on each document alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.verify.case import positions_of
from mm_fsdp_ops.ops.verification import require

LENGTHS = (37, 5, 83, 1, 18)
TOLERANCE = 1e-4
Loader = Callable[[str], Any]
"""Gives the same fp32 weights under any `attn_implementation`."""
Step = tuple[Tensor, dict[str, Tensor]]


def tiny_model(implementation: str) -> Any:
    """Has grouped heads that no small Ulysses size divides, and one layer of two under a window."""
    sizes = {"vocab_size": 128, "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    window = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
    config = transformers.Qwen3Config(**sizes, **window, num_attention_heads=9, num_key_value_heads=3)
    config.initializer_range = 0.1
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)


def pretrained(name: str) -> Loader:
    """Reads the config at once, so that a wrong name is bad input and not a failed check."""
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except Exception as error:  # For a damaged config, the type depends on the damage and on the release.
        cause = str(error).strip().partition("\n")[0]
        raise mm.InputError(f"Cannot load {name}. Pass a hub name or a model's folder as --model. {cause}") from error
    sees = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return lambda implementation: auto.from_pretrained(name, attn_implementation=implementation, dtype=torch.float32)


def compare_with_eager(load: Loader, device: torch.device, parallel: bool = False) -> float:
    """Return the worst relative error in the loss or a gradient, and raise if it is too large.

    On a CPU the bound is 1e-4, in fp32. Fused kernels elsewhere need bf16, and get three times eager's own bf16 error.
    """
    eager = load("eager").to(device).eval()
    generator = torch.Generator().manual_seed(0)
    vocabulary = min(eager.get_input_embeddings().num_embeddings, 10000)  # Special tokens come late.
    documents = [torch.randint(3, vocabulary, (1, n), generator=generator).to(device) for n in LENGTHS]
    halved = torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu")

    def alone() -> Tensor:
        pairs = ((eager(ids, use_cache=False).logits[0, :-1].float(), ids[0, 1:]) for ids in documents)
        return torch.stack([cross_entropy(*x, reduction="sum") for x in pairs]).sum() / (sum(LENGTHS) - len(LENGTHS))

    expected, bound = _step(eager, alone()), TOLERANCE
    if device.type != "cpu":
        with halved:
            loss = alone()
        bound = max(bound, 3 * _error(_step(eager, loss), expected)[0])
    eager.to("meta")

    ours, ids = load("flash_attention_2").to(device).eval(), torch.cat(documents, 1)
    if parallel:
        mm.parallelize_model(ours.train(), activation_checkpointing=True, skip_flash_attn_recompute=True)
    batch = {"input_ids": ids, "labels": ids, "position_ids": positions_of(LENGTHS)[None].to(device)}
    with halved, mm.record_routes() as routes:
        loss = ours(**mm.shard_batch(batch)).loss
    require(routes, "no attention call went through the patch")
    actual = _step(ours, loss)
    if parallel:
        dist.all_reduce(mean := loss.detach() / dist.get_world_size())
        actual = mean.cpu(), actual[1]
    error, where = _error(actual, expected)
    require(error <= bound, f"{where}: error {error:.3g} exceeds {bound:.3g}")
    return error


def _step(model: Any, loss: Tensor) -> Step:
    loss.backward()
    grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    model.zero_grad()
    return loss.detach().cpu(), {
        name: (x.full_tensor() if isinstance(x, DTensor) else x).cpu() for name, x in grads.items()
    }


def _error(actual: Step, expected: Step) -> tuple[float, str]:
    """The worst error and its place. A gradient that is zero in theory is held to 1% of the largest of all."""
    floor = 1e-2 * max(x.abs().max() for x in expected[1].values())
    errors = {"loss": (actual[0] / expected[0] - 1).abs()}
    for name, grad in expected[1].items():
        errors[name] = (actual[1].get(name, 0) - grad).abs().max() / grad.abs().max().clamp(min=floor)
    return max((float(error.nan_to_num(1e30)), name) for name, error in errors.items())
