"""RMSNorm's part of `doctor`, `verify` and `bench`."""

import torch
from torch import Tensor

from mm_fsdp_ops.ops.rms_norm import OPERATOR
from mm_fsdp_ops.ops.tokenwise.suite import Suite


def formula(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return gamma * (wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()).to(x.dtype)


SUITE = Suite(
    OPERATOR,
    formula,
    cases={
        "hidden states": lambda draw: (draw(2, 37, 200), draw(200), 1e-6),
        "each head, strided": lambda draw: (draw(2, 37, 5, 128)[..., :64].transpose(1, 2), draw(64), 1e-6),
        "fp32 weight, large epsilon": lambda draw: (draw(37, 96, scale=0.1), draw(96, dtype=torch.float32), 1e-2),
    },
    assumptions={
        "a width that is no multiple of 32 bytes": lambda draw: (draw(5, 7), draw(7), 1e-6),
        "one token, as a vector": lambda draw: (draw(64), draw(64), 1e-6),
    },
    raced=lambda draw, job: (
        draw(1, sum(job.lengths), job.heads.query * job.heads.dim),
        draw(job.heads.query * job.heads.dim),
        1e-6,
    ),
)
