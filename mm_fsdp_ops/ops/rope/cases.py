"""Rotary embedding's part of `doctor`, `verify` and `bench`."""

from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.ops.rope import OPERATOR
from mm_fsdp_ops.ops.tokenwise.suite import Draw, Suite


def formula(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return x * cos + torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2) * sin
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def _case(
    draw: Draw, tokens: int, heads: int, width: int, interleaved: bool = False, beside: int = 0, scale: float = 1.0
) -> tuple[Any, ...]:
    """`beside` channels of each head are left out, so that x is strided."""
    x, angles = draw(1, tokens, heads, width + beside), draw(1, tokens, 1, width, scale=3).detach()
    return x[..., :width] if beside else x, scale * angles.cos(), scale * angles.sin(), interleaved


SUITE = Suite(
    OPERATOR,
    formula,
    cases={
        "halves": lambda draw: _case(draw, 37, 6, 64),
        "interleaved": lambda draw: _case(draw, 37, 6, 64, interleaved=True),
        "part of each head": lambda draw: _case(draw, 37, 6, 32, beside=96),
    },
    assumptions={
        "tables past 1, as YaRN's": lambda draw: _case(draw, 37, 6, 64, scale=1.5),
        "one head, 5,000 tokens": lambda draw: _case(draw, 5000, 1, 64),
        "one head, 5,000 tokens, interleaved": lambda draw: _case(draw, 5000, 1, 64, interleaved=True),
        "one token": lambda draw: _case(draw, 1, 6, 64),
        "a half that is no multiple of 32 bytes": lambda draw: _case(draw, 37, 16, 72),
        "the most heads and channels": lambda draw: _case(draw, 2, 999, 894),
    },
    raced=lambda draw, job: _case(draw, sum(job.lengths), job.heads.query, job.heads.dim + job.heads.dim % 2),
)
