"""The experts' part of `doctor`, `verify` and `bench`."""

from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.ops.experts import OPERATOR
from mm_fsdp_ops.ops.experts.mixture import Experts
from mm_fsdp_ops.ops.swiglu.cases import formula as swiglu
from mm_fsdp_ops.ops.tokenwise.suite import Draw, Suite
from mm_fsdp_ops.ops.workloads import Workload

RACED_EXPERTS, RACED_PICKS, RACED_TOKENS, NARROWING = 64, 8, 16384, 4
"""In `bench`. An expert is this many times narrower than the hidden states."""


def formula(x: Tensor, picks: Tensor, scores: Tensor, experts: Experts) -> Tensor:
    y = torch.zeros_like(x)
    for number, (up, down) in enumerate(zip(experts.up, experts.down, strict=True)):
        tokens, slots = torch.where(picks == number)
        rows = x[tokens] @ up + (0 if experts.up_bias is None else experts.up_bias[number])
        rows = experts.gate(rows) @ down + (0 if experts.down_bias is None else experts.down_bias[number])
        y.index_add_(0, tokens, (rows * scores[tokens, slots, None]).to(y.dtype))
    return y


def layer(
    draw: Draw,
    tokens: int = 37,
    experts: int = 8,
    picks: int = 2,
    widths: tuple[int, int] = (64, 48),
    *,
    busy: int | None = None,
    like_gpt_oss: bool = False,
    score_dtype: torch.dtype | None = None,
) -> tuple[Any, ...]:
    """Only the first `busy` experts are picked. Weights are stored `[E, N, K]`; gpt-oss's `[E, K, N]`, with biases."""

    def weight(inputs: int, outputs: int) -> Tensor:
        if like_gpt_oss:
            return draw(experts, inputs, outputs, scale=inputs**-0.5)
        return draw(experts, outputs, inputs, scale=inputs**-0.5).detach().mT.requires_grad_()

    hidden, inner = widths
    chosen = draw(tokens, busy or experts, dtype=torch.float32).topk(picks).indices
    biases = (draw(experts, 2 * inner), draw(experts, hidden)) if like_gpt_oss else ()
    weights = Experts(weight(hidden, 2 * inner), weight(inner, hidden), swiglu, *biases)
    return draw(tokens, hidden), chosen, draw(tokens, picks, scale=1 / picks, dtype=score_dtype), weights


def _raced(draw: Draw, job: Workload) -> Any:
    """The sizes are capped, since the weights grow with the square of the width, and each token goes to 8 experts."""
    width = min(job.heads.query * job.heads.dim, 1024 if job.device.type == "cpu" else 4096)
    tokens = min(sum(job.lengths), RACED_TOKENS)
    return layer(draw, tokens, RACED_EXPERTS, RACED_PICKS, (width, max(width // NARROWING, 1)))


SUITE = Suite(
    OPERATOR,
    formula,
    cases={
        "8 experts, top 2": layer,
        "transposed weights with biases": lambda draw: layer(draw, like_gpt_oss=True),
        "fp32 scores": lambda draw: layer(draw, score_dtype=torch.float32),
        "all tokens to one of 4 experts": lambda draw: layer(draw, experts=4, picks=1, busy=1),
    },
    assumptions={
        "widths that are no multiples of 32 bytes": lambda draw: layer(draw, widths=(20, 7)),
        "a single row": lambda draw: layer(draw, tokens=1, picks=1),
    },
    raced=_raced,
)
