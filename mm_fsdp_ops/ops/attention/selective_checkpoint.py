"""Keeps attention's results under activation checkpointing, which recomputes everything else.

torch's selective checkpointing requires the recomputation to repeat every operator, but FSDP2 gathers weights in one
pass or in both. So it serves only inside a compiled graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from mm_fsdp_ops.core.autograd import in_backward_pass
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.ops.attention.engine import Tape

Store = Callable[[Tensor], Callable[[], Tensor]]
"""Takes a tensor to keep, and gives a function that returns it."""
Attend = Callable[[], tuple[Tensor, Tape]]
KEEPER: ContextVar[Callable[[Attend], tuple[Tensor, Tape]] | None] = ContextVar("mm_fsdp_ops.keeper", default=None)
"""Inside such a checkpoint: runs an attention call in the first pass, and returns its results in the recomputation."""


def keep_attention() -> tuple[Any, Any]:
    """Make a checkpoint keep attention's results, and recompute everything else.

    Pass the function itself, as in `checkpoint(layer, x, use_reentrant=False, context_fn=keep_attention)`. For each
    layer this keeps the output, which is as large as the queries, and one fp32 number for each head and token.

    Returns:
        The two contexts that `torch.utils.checkpoint.checkpoint` asks its `context_fn` for.

    Raises:
        UnsupportedError: In the backward pass, if the layer has edited attention's output in place.
    """
    return _contexts()


@torch.compiler.disable
def _contexts() -> tuple[Any, Any]:
    # The compiler asks for them after its tracing, when the public `is_compiling` is False in older releases.
    if TracingContext.try_get() is not None:
        return create_selective_checkpoint_contexts(_policy)
    return keep_attention_in(_on_its_device)


def _policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_attention = str(operator) == "mm_fsdp_ops.attention.default"
    return CheckpointPolicy.MUST_SAVE if is_attention else CheckpointPolicy.PREFER_RECOMPUTE


def _on_its_device(tensor: Tensor) -> Callable[[], Tensor]:
    kept, version = tensor.detach(), tensor._version

    def fetch() -> Tensor:
        if kept._version != version:
            raise UnsupportedError(
                "Attention's output was edited in place, so it cannot be kept. Turn skip_flash_attn_recompute off, or "
                "leave keep_attention out."
            )
        return kept

    return fetch


def keep_attention_in(store: Store) -> tuple[Any, Any]:
    """`keep_attention`, with the results in a store of the caller's."""
    calls: list[list[Callable[[], Tensor]]] = []

    def first(number: int, attend: Attend) -> tuple[Tensor, Tape]:
        out, tape = attend()
        calls.append([store(tensor) for tensor in (out, *tape.tensors)])
        return out, tape

    def again(number: int, attend: Attend) -> tuple[Tensor, Tape]:
        """The tape has no states. The autograd node of the first pass still holds those."""
        out, *tensors = (fetch() for fetch in calls[number])
        return out.detach(), Tape(tensors, [])

    return _Keeping(first), _Keeping(again)


class _Keeping:
    """A context in which `run` gets each attention call, with its number."""

    def __init__(self, run: Callable[[int, Attend], tuple[Tensor, Tape]]) -> None:
        self._run = run

    def __enter__(self) -> None:
        numbers = itertools.count()
        self._token = KEEPER.set(lambda attend: self._run(next(numbers), attend))

    def __exit__(self, *exception: object) -> None:
        KEEPER.reset(self._token)


def warn_if_recomputing() -> None:
    if in_backward_pass() and KEEPER.get() is None:
        warn_once(
            "skip_flash_attn_recompute cannot reach this checkpoint, so attention is recomputed. Use "
            "parallelize_model's checkpointing, or pass context_fn=mm_fsdp_ops.keep_attention to checkpoint()."
        )


def kept_or_computed(compute: Callable[[], Tensor]) -> Tensor:
    """Under `keep_attention`, a recomputation gets the tensor that the forward pass computed."""
    keeper = KEEPER.get()
    return compute() if keeper is None else keeper(lambda: (compute(), Tape([], [])))[0]
