"""Tells a fault from rounding, by what moving each layer's output a little does to the same model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mm_fsdp_ops.exactness.probes import DOCUMENTS, HIGH
from mm_fsdp_ops.ops.loss.deferred import DeferredLogits

FLOOR, LOSS_FLOOR = 1e-4, 1e-3
MARGIN = 3
TF32_STEP = 2**-10
"""An accelerator may multiply fp32 values with no more precision than this."""
ROUGH_STEPS, LEAST_ROUGH = 8, 2**-16
"""A rough pass sends far more tokens to other experts than rounding does. Long fp32 sums are off by several steps."""
SPOILT_DOCUMENTS = 3


class Difference(NamedTuple):
    size: float
    explained: float
    """How much of it rounding may account for."""


class Noise(NamedTuple):
    """The errors of one result, `[documents, tokens]`, in a fine and in a rough pass of `rounded_at_random`."""

    fine: Tensor
    rough: Tensor

    @property
    def usual_bound(self) -> float:
        return max(MARGIN * float(self.fine.quantile(0.9)), FLOOR)

    def unexplained(self, errors: Tensor) -> Difference | None:
        """No single token counts, since rounding may have sent it to other experts."""
        return next((found for found in self._differences(errors) if found.size > found.explained), None)

    def _differences(self, errors: Tensor) -> Iterator[Difference]:
        for tokens in errors, errors[HIGH]:
            yield Difference(_reached_by(tokens.flatten(), 0.4), self.usual_bound)
        # After the last attention layer, a fault spoils only the tokens beside a boundary or a cut.
        for place, noise in zip(errors.T, self.fine.T, strict=True):
            yield Difference(_reached_by(place, 0.7), max(self.usual_bound, MARGIN * float(noise.max())))
        # A limit on capacity spoils a few tokens anywhere.
        worst = errors.amax(1).kthvalue(DOCUMENTS + 1 - SPOILT_DOCUMENTS).values
        yield Difference(float(worst), max(self.usual_bound, MARGIN * float(self.rough.max())))


def _reached_by(errors: Tensor, share: float) -> float:
    return float(errors.sort().values[int((1 - share) * (len(errors) - 1))])


def relative_errors(actual: Tensor, wanted: Tensor, scale: Tensor) -> Tensor:
    """For each token, the distance from what is wanted, relative to the usual size of a token's values."""
    usual = scale.square().sum(-1).mean().sqrt().clamp(min=torch.finfo(scale.dtype).tiny)
    return (actual - wanted).norm(dim=-1) / usual


@contextmanager
def rounded_at_random(model: nn.Module, rough: bool) -> Iterator[None]:
    """Move the output of each layer that has weights by up to one step of its dtype, as another kernel might."""

    def shake(module: nn.Module, inputs: Any, output: Any) -> Any:
        if not (isinstance(output, Tensor) and output.is_floating_point()) or isinstance(output, DeferredLogits):
            return output
        steps = 2 * torch.rand(output.shape, device=output.device) - 1
        step = max(torch.finfo(output.dtype).eps, 0 if output.is_cpu else TF32_STEP)
        return (output + output * steps * (max(ROUGH_STEPS * step, LEAST_ROUGH) if rough else step)).to(output.dtype)

    with ExitStack() as stack:
        for module in model.modules():
            if "weight" in module._parameters or "weight" in module._buffers:
                stack.callback(module.register_forward_hook(shake).remove)
        yield
