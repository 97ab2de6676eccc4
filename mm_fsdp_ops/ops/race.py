"""What an operator hands to `bench`: its own and its peers' ways to compute a workload, and the right answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

OURS, IDEAL = "ours", "ideal"
"""The contenders that the others are compared with."""
ALL = slice(None)


def part_of(x: Tensor, tokens: Tensor | slice) -> Tensor:
    """Some tokens of a `[1, tokens, ...]` tensor. With ALL, the tensor may have any shape, as a weight does."""
    return x if tokens is ALL else x[:, tokens]


class Contender(NamedTuple):
    run: Callable[[], Sequence[Tensor]]
    """One forward and backward pass, giving the output and the gradients of the inputs."""
    tokens: Tensor | slice | None = ALL
    """The tokens that its results cover. None if it computes something else of equal cost, so there is no check."""
    bytes_sent: int | None = None
    """What this rank sends to others, forward and backward."""

    @classmethod
    def of(cls, function: Callable[..., Tensor], tensors: Sequence[Tensor], tokens: Tensor | slice = ALL) -> Contender:
        """`tensors` are the function's inputs and then its output's gradient."""
        *inputs, dout = (part_of(x, tokens).detach().contiguous() for x in tensors)
        inputs = [x.requires_grad_() for x in inputs]

        def run() -> list[Tensor]:
            out = function(*inputs)
            return [out.detach(), *torch.autograd.grad(out, inputs, dout)]

        return cls(run, tokens)


class Race(NamedTuple):
    contenders: Mapping[str, Contender | str]
    """A string says why that contender cannot run here."""
    reference: Callable[[], Sequence[Tensor]]
    """What a contender's `run` should return, for all tokens."""
