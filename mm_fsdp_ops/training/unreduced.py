"""Lets `zero_grad` reach the gradients that FSDP2 holds back while their reduction is switched off.

FSDP2 keeps those on its own copies of the weights, so an abandoned step would be added to the next one. Each stored
weight that has such a gradient therefore gets a `grad` of zeros. If that is gone by the next backward pass, the caller
has cleared it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.distributed import fsdp_state


class _Marker(NamedTuple):
    weight: Tensor
    grad: Tensor
    version: int


class UnreducedGradients:
    def __init__(self, model: nn.Module) -> None:
        self._groups: list[Any] = fsdp_state.groups_of(model)
        self._markers: list[_Marker] = []

    def mark(self) -> None:
        """Call this at the end of a backward pass."""
        self._markers = []
        for weight in fsdp_state.weights_with_unreduced_gradients(self._groups):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            self._markers.append(_Marker(weight, weight.grad, weight.grad._version))

    def drop_if_cleared(self) -> None:
        """Call this at the start of a backward pass."""
        markers, self._markers = self._markers, []
        if all(weight.grad is grad and grad._version == version for weight, grad, version in markers):
            return
        fsdp_state.drop_unreduced_gradients(self._groups)
        if any(marker.weight.grad is not None for marker in markers):
            raise UnsupportedError(
                "Gradients were edited, or only some were cleared, while FSDP2 was still holding a part of them back. "
                "Edit them after the last micro-batch. To abandon a step, call model.zero_grad(), with set_to_none."
            )
