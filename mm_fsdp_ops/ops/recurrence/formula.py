"""The recurrence of `interface.py`, one token after the other. The kernels are checked against this."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mm_fsdp_ops.ops.recurrence.interface import NORM_EPSILON, Options, Tokens


def token_by_token(tokens: Tokens, options: Options, lengths: Sequence[int]) -> Tensor:
    q, k, v, log_decay, beta = tokens
    if options.normalize:
        q, k = (keyed / (keyed.square().sum(-1, keepdim=True) + NORM_EPSILON).sqrt() for keyed in (q, k))
    q, k = (keyed.repeat_interleave(v.shape[1] // keyed.shape[1], 1)[..., None] for keyed in (q, k))
    strengths = [None] * len(v) if beta is None else beta
    steps = zip(q, k, v, log_decay.exp()[..., None], strengths, strict=True)

    outputs = []
    for length in lengths:
        state = v.new_zeros(tokens.state_shape)
        for _ in range(length):
            query, key, value, decay, strength = next(steps)
            state = decay * state
            if strength is not None:
                value = strength * (value - (key * state).sum(1))
            state = state + key * value[:, None]
            outputs.append((query * state).sum(1) * options.scale)
    return torch.stack(outputs)
