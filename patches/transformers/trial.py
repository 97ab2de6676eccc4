"""Tiny forward passes, made from inside a real one, that show what a model's own code does."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.distributed.randomness import keeping_library_generators, keeping_random_state
from mm_fsdp_ops.ops.attention.routing import unrecorded
from mm_fsdp_ops.patches.transformers.hooks import tokens_of
from mm_fsdp_ops.sequence.scope import Scope

TOKENS = 4
_running = contextvars.ContextVar("mm_fsdp_ops.trial", default=False)


def is_running() -> bool:
    return _running.get()


@contextmanager
def running() -> Iterator[None]:
    """Inside, what a model's own code returns is not judged, so it starts no further trial."""
    token = _running.set(True)
    try:
        yield
    finally:
        _running.reset(token)


def switches(arguments: dict[str, Any]) -> dict[str, bool | str]:
    return {name: x for name, x in arguments.items() if isinstance(x, (bool, str))}


def per_token(scope: Scope, arguments: dict[str, Any]) -> dict[str, Tensor]:
    return {name: x for name, x in arguments.items() if isinstance(x, Tensor) and x.shape[:2] == scope.shape}


def tiny_batch(scope: Scope, arguments: dict[str, Any], rows: int = 1) -> dict[str, Any]:
    """These arguments, for `rows` documents of `TOKENS` tokens. It is empty if they have no tokens."""
    if (tokens := tokens_of(arguments)) is None:
        return {}
    first = {name: x[:1, :1].detach() for name, x in per_token(scope, arguments).items()}
    tiny = {name: x.repeat(rows, TOKENS, *[1] * (x.dim() - 2)) for name, x in first.items()}
    counted = torch.arange(TOKENS, device=tokens.device).repeat(rows, 1)
    fresh = {"input_ids": counted + 3, "labels": counted + 3, "position_ids": counted}
    tiny |= {name: x for name, x in (fresh | {"attention_mask": torch.ones_like(counted)}).items() if name in tiny}
    options = {name: x for name, x in arguments.items() if isinstance(x, (bool, str, float))}
    return options | tiny


def run(model: Any, forward: Callable[..., Any], batch: dict[str, Any]) -> Any:
    """Under FSDP2, all ranks must call this together."""
    tokens = tokens_of(batch)
    assert tokens is not None

    def call() -> Any:
        with running(), torch.no_grad(), unrecorded():
            return forward(model, **batch)

    with keeping_random_state(tokens.device), keeping_library_generators():
        return contextvars.Context().run(call)  # Outside the scope of the real call.
