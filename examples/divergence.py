"""Stops a run whose numbers are no longer finite, before it writes any weights."""

import math

import torch

from mm_fsdp_ops import InputError


def require_finite(step: int, values: dict[str, float]) -> None:
    """Every rank must pass the same values, so that all stop together."""
    for name, value in values.items():
        if not math.isfinite(value):
            raise InputError(
                f"The {name} is {value} at step {step}, so training stopped and these weights were not saved. "
                "Start again with a lower --lr, and with a new folder for any checkpoints."
            )


@torch.no_grad()
def weight_norm(model: torch.nn.Module) -> float:
    """Weights so large that this overflows can still give a finite loss, since a norm layer turns them into zeros."""
    norms = (x.norm() for x in model.parameters())
    return torch.stack([x.full_tensor() if hasattr(x, "full_tensor") else x for x in norms]).norm().item()
