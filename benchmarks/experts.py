"""A layer of 64 experts, top 8, forward and backward, beside transformers' eager and grouped forms.

python benchmarks/experts.py
"""

import copy
import functools
import statistics
import time

import torch
from targets import Target, conclude
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import mm_fsdp_ops as mm
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.core.devices import default_device
from mm_fsdp_ops.ops.verification import TOLERANCE, assert_close

EXPERTS, PICKS, ROUNDS = 64, 8, 7
DEVICE = default_device()
ON_CPU = DEVICE.type == "cpu"
DTYPE = torch.float32 if ON_CPU else torch.bfloat16
HIDDEN, INNER = (512, 192) if ON_CPU else (2048, 768)


def contenders() -> dict[str, torch.nn.Module]:
    stock = Qwen3MoeExperts(Qwen3MoeConfig(num_experts=EXPERTS, hidden_size=HIDDEN, moe_intermediate_size=INNER))
    for weight in stock.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    forms = {name: copy.deepcopy(stock).to(DEVICE, DTYPE) for name in ("ours", "eager", "grouped_mm")}
    for name, module in forms.items():
        module.config._experts_implementation = name.replace("ours", "eager")
    mm.fuse_model(forms["ours"], "experts")
    return forms


def both_passes(module: torch.nn.Module, x: torch.Tensor, picks: torch.Tensor, scores: torch.Tensor) -> tuple:
    gradients = torch.autograd.grad(module(x, picks, scores), [x, scores, *module.parameters()], x.detach())
    torch.get_device_module(DEVICE).synchronize()
    return gradients


def race(tokens: int, least: float | None = 1) -> list[Target]:
    x = torch.randn(tokens, HIDDEN, device=DEVICE, dtype=DTYPE, requires_grad=True)
    scores, picks = torch.randn(tokens, EXPERTS, device=DEVICE).softmax(-1).topk(PICKS)
    inputs = x, picks, scores.to(DTYPE).requires_grad_()
    runs = {name: functools.partial(both_passes, module, *inputs) for name, module in contenders().items()}
    for ours, theirs in zip(runs["ours"](), runs["grouped_mm"](), strict=True):
        assert_close(ours, theirs, TOLERANCE[DTYPE])
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for name in [*runs] * ROUNDS:
        began = time.perf_counter()
        runs[name]()
        seconds[name].append(time.perf_counter() - began)
    ours, *others = (statistics.median(x) for x in seconds.values())
    pairs = zip([*runs][1:], others, strict=True)
    return [Target(f"{tokens} tokens: speed over {name}", theirs / ours, least=least) for name, theirs in pairs]


if __name__ == "__main__":
    torch.manual_seed(0)
    # With so few tokens, the time of both grouped forms is that of reading the weights, and they tie.
    few = race(256, least=None)
    conclude(describe_device(DEVICE), few + race(1024 if ON_CPU else 4096) + race(4096 if ON_CPU else 32768))
