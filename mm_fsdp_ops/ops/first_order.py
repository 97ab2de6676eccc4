"""Refuses a second derivative through a backward pass that is written by hand."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from mm_fsdp_ops.core.errors import UnsupportedError


def refuse_create_graph(*gradients: Any) -> None:
    """torch's `once_differentiable` raises only if the incoming gradient needs one. Otherwise it drops terms."""
    if torch.is_grad_enabled():  # In a backward pass, this means that the caller passed create_graph=True.
        raise UnsupportedError(
            "Fused operators and reduced gradients have no second derivative. Leave out create_graph=True, or undo "
            "fuse_model."
        )


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward)
    def checked(*arguments: Any) -> Any:
        refuse_create_graph()
        return backward(*arguments)

    return checked
