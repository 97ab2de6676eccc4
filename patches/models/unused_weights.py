"""Gives a zero gradient to each weight that only other ranks have used, so that all ranks reduce the same ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Anchor:
    """Make it before the weights are used. It then ends their backward pass, in the same order on all ranks."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = [weight for weight in weights if weight.requires_grad and torch.is_grad_enabled()]
        self._kept: set[int] = set()
        self._empty = _Zeros.apply(self._kept, *self._weights) if self._weights else None

    def used_by(self, results: Sequence[Tensor]) -> frozenset[int]:
        """The numbers of the weights that get a gradient from these."""
        if not self._weights:
            return frozenset()
        pending: list[Any] = [result.grad_fn for result in results]
        seen, leaves = {None}, set()
        while pending:
            node = pending.pop()
            if node in seen:
                continue
            seen.add(node)
            if hasattr(node, "run_function"):  # A reentrant checkpoint hides what it uses.
                return frozenset(range(len(self._weights)))
            leaves.add(id(getattr(node, "variable", None)))
            pending += [earlier for earlier, _ in node.next_functions]
        return frozenset(number for number, weight in enumerate(self._weights) if id(weight) in leaves)

    def keeping(self, numbers: frozenset[int], like: Tensor) -> Tensor:
        """An empty tensor. If it is in the graph, the weights of these numbers get a gradient, and no others."""
        self._kept.update(numbers)
        if self._empty is None:
            return torch.empty(0, dtype=like.dtype, device=like.device)
        return self._empty.to(like.dtype)


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kept: set[int], *weights: Tensor) -> Tensor:
        ctx.kept, ctx.weights = kept, weights
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, *(torch.zeros_like(x) if number in ctx.kept else None for number, x in enumerate(ctx.weights))
