"""The one form in which every recurrence is computed, and what a kernel for it is.

Each head has a state S of K x V numbers. With a = exp(log_decay), a token does this:

    S = a * S
    S = S + k (beta * (v - S^T k))^T    under the delta rule, and otherwise S = S + k v^T
    out = S^T q * scale

Shapes are named by T for tokens, H for heads, G for key heads (which divide H), and K and V for the two widths.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor


class Tokens(NamedTuple):
    q: Tensor
    """`[T, G, K]`"""
    k: Tensor
    """`[T, G, K]`"""
    v: Tensor
    """`[T, H, V]`"""
    log_decay: Tensor
    """`[T, H, 1]`, or `[T, H, K]` if each row of the state has its own. It is at most 0."""
    beta: Tensor | None = None
    """`[T, H, 1]` under the delta rule."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Tokens:
        return Tokens(*(None if tensor is None else function(tensor) for tensor in self))  # type: ignore[arg-type]

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.v.shape[1], self.k.shape[2], self.v.shape[2]


class Options(NamedTuple):
    scale: float = 1.0
    normalize: bool = False
    """Whether q and k are first divided by `sqrt(their sum of squares + NORM_EPSILON)`."""


NORM_EPSILON = 1e-6
Scan = Callable[[Tokens, Options, Sequence[int], Tensor | None, bool], tuple[Tensor, Tensor | None]]
"""Takes the tokens of some runs, their lengths, their initial states `[runs, H, K, V]` or None for zeros, and whether
to return their final states. Its outputs are shaped like v. It is differentiable, through both kinds of state too."""
Convolve = Callable[[Tensor, Tensor, Tensor | None, str | None], Tensor]
"""Takes `[T, channels]`, a weight `[channels, width]`, a bias and an activation's name."""


class Kernel(NamedTuple):
    backend: str
    name: str
    scan: Scan
    gap: Callable[[Tokens], str | None] = lambda tokens: None
    """Why it cannot take these tokens, if it cannot."""
    convolve: Convolve | None = None
