"""SwiGLU's part of `doctor`, `verify` and `bench`."""

import torch
from torch import Tensor

from mm_fsdp_ops.ops.swiglu import OPERATOR
from mm_fsdp_ops.ops.tokenwise.suite import Suite

WIDENING = 3
"""About how much wider than the hidden states an MLP is."""


def formula(*parts: Tensor) -> Tensor:
    gate, up = parts if len(parts) == 2 else parts[0].chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


SUITE = Suite(
    OPERATOR,
    formula,
    cases={
        "gate and up apart": lambda draw: (draw(2, 37, 200, scale=3), draw(2, 37, 200)),
        "gate and up in one tensor": lambda draw: (draw(37, 400, scale=3),),
    },
    assumptions={
        "a width that is no multiple of 32 bytes": lambda draw: (draw(5, 7), draw(5, 7)),
        "gates past the range of exp": lambda draw: (draw(16, 64, scale=200), draw(16, 64)),
    },
    raced=lambda draw, job: tuple(
        draw(1, sum(job.lengths), WIDENING * job.heads.query * job.heads.dim) for _ in ("gate", "up")
    ),
)
