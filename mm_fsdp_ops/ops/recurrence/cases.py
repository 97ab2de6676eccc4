"""The recurrence's part of `doctor`, `verify` and `bench`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mm_fsdp_ops.core.patching import locate
from mm_fsdp_ops.core.registry import TORCH
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.ops.race import OURS, Race
from mm_fsdp_ops.ops.recurrence.entry import Recurrence, kernel_for
from mm_fsdp_ops.ops.recurrence.formula import token_by_token
from mm_fsdp_ops.ops.recurrence.interface import Options, Tokens
from mm_fsdp_ops.ops.tokenwise.suite import Draw, both_passes, compare, converted, is_raced, race_of
from mm_fsdp_ops.ops.verification import DTYPES, TOLERANCE, Check, Feature, assert_close, group_of
from mm_fsdp_ops.ops.workloads import Workload
from mm_fsdp_ops.sequence.shard import Shard

LENGTHS = 3, 70, 1, 9
RACED_TOKENS, RACED_HEADS = 4096, 4
"""The stock backward pass is quadratic in the tokens, so the race is kept small."""


class Form(NamedTuple):
    """One kind of recurrent layer, in small."""

    key_heads: int
    heads: int
    key_width: int
    value_width: int
    decays: int
    has_delta_rule: bool

    @property
    def options(self) -> Options:
        return Options(self.key_width**-0.5, normalize=self.has_delta_rule)

    def draw(self, draw: Draw, tokens: int) -> list[Tensor]:
        """The decay is slow, so that a state that is handed on wrongly still shows many tokens later."""
        keyed = [draw(tokens, self.key_heads, self.key_width) for _ in ("q", "k")]
        values = draw(tokens, self.heads, self.value_width)
        wide = torch.promote_types(draw.dtype, torch.float32)
        gates = [-0.04 * draw(tokens, self.heads, self.decays, dtype=wide).sigmoid()]
        if self.has_delta_rule:
            gates.append(draw(tokens, self.heads, 1).sigmoid())
        return [*keyed, values, *(gate.detach().requires_grad_() for gate in gates)]


FORMS = {
    "gated delta rule": Form(1, 2, 16, 32, 1, True),
    "KDA": Form(2, 2, 16, 16, 16, True),
    "Mamba 2": Form(1, 2, 32, 16, 1, False),
    "Mamba 1": Form(1, 6, 8, 1, 8, False),
}


def features(backend: str, device: torch.device) -> Iterator[Feature]:
    for name, form in FORMS.items():
        kernel, reason = kernel_for(backend, Tokens(*form.draw(Draw(torch.bfloat16, device), 1)))
        is_best = reason is None or device.type == "cpu" or backend == TORCH
        yield Feature(name, is_best, kernel.backend, kernel.name, None if is_best else f"For speed: {reason}.")


def checks(backend: str, device: torch.device, states: Sequence[ParallelState]) -> Iterator[Check]:
    for dtype in DTYPES[device.type]:
        group = f"recurrence, {str(dtype).removeprefix('torch.')}"
        for name, form in FORMS.items():
            yield Check(group, name, partial(check_scan, form, LENGTHS, Draw(dtype, device), backend, None))
        yield Check(group, "convolution", partial(_check_convolution, Draw(dtype, device), backend))
    for state in states:
        for name, form in FORMS.items():
            draw = Draw(DTYPES[device.type][0], device)
            yield Check(group_of(state), name, partial(check_scan, form, LENGTHS, draw, backend, state), state)


def check_scan(form: Form, lengths: Sequence[int], draw: Draw, backend: str, state: ParallelState | None) -> float:
    """The worst error on this rank's tokens, in the result or in a gradient, against the formula in float64."""
    inputs = form.draw(draw, sum(lengths))
    d_out = draw(*inputs[2].shape).detach()
    exact = converted(inputs, "cpu", torch.float64)
    expected = both_passes(lambda *tensors: token_by_token(Tokens(*tensors), form.options, lengths), exact, d_out)

    shard = Shard.of_row(lengths, state)
    recurrence, own = Recurrence(shard, draw.device, backend), shard.held[shard.rank]
    local = [tensor[own].detach().requires_grad_() for tensor in inputs]
    actual = both_passes(lambda *tensors: recurrence.scan(Tokens(*tensors), form.options), local, d_out[own])
    errors = []
    for name, ours, right in zip(("result", *Tokens._fields), actual, expected, strict=False):
        errors.append(assert_close(ours, right[own], TOLERANCE[draw.dtype], name, floor=right.abs().max().item()))
    return max(errors)


def _check_convolution(draw: Draw, backend: str) -> float:
    def formula(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        before = F.pad(hidden, (0, 0, weight.shape[1] - 1, 0))
        return F.silu(sum((before[tap:][: len(hidden)] * weight[:, tap] for tap in range(weight.shape[1])), bias))

    def by_document(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.cat([formula(document, weight, bias) for document in hidden.split(list(LENGTHS))])

    def ours(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        recurrence = Recurrence(Shard.of_row(LENGTHS, None), draw.device, backend)
        return recurrence.convolve(hidden, weight, bias, "silu", 1, partial(formula, weight=weight, bias=bias))

    return compare(ours, by_document, (draw(sum(LENGTHS), 32), draw(32, 4), draw(32)))


def race(workload: Workload, backend: str, states: Sequence[ParallelState]) -> Race | None:
    """The gated delta rule, beside the one that stock transformers runs here."""
    if not is_raced(workload, states):
        return None
    tokens, width = min(sum(workload.lengths), RACED_TOKENS), workload.heads.dim
    form = Form(RACED_HEADS, RACED_HEADS, width, width, 1, True)

    def ours(name: str) -> Callable[..., Tensor]:
        recurrence = Recurrence(Shard.of_row([tokens], None), workload.device, name)
        return lambda *tensors: recurrence.scan(Tokens(*tensors), form.options)

    rule = locate("transformers.models.qwen3_next.modeling_qwen3_next:torch_chunk_gated_delta_rule")

    def stock(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        gates = {"g": log_decay[None, ..., 0], "beta": beta[None, ..., 0]}
        return rule(q[None], k[None], v[None], **gates, use_qk_l2norm_in_kernel=True)[0][0]

    contenders = {OURS: ours(backend)} | ({} if workload.device.type == "cpu" else {TORCH: ours(TORCH)})
    return race_of(contenders, stock, form.draw(Draw(workload.dtype, workload.device), tokens))
