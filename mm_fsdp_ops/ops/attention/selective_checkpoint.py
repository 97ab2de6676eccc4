"""Keeps attention's results under activation checkpointing, through torch's selective checkpointing."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import CheckpointPolicy, _is_compiling, create_selective_checkpoint_contexts

from mm_fsdp_ops.core.autograd import in_backward_pass
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.ops.attention.engine import Tape

# A policy can only keep what an operator returns, and prepared attention, with its process groups, cannot be an
# operator's argument. So this operator takes a ticket, under which it finds the work.
_work: dict[int, Callable[[], list[Tensor]]] = {}
_library = torch.library.Library("mm_fsdp_ops", "FRAGMENT")
_library.define("attend_once(Tensor query, int ticket) -> Tensor[]")
_library.impl("attend_once", lambda query, ticket: _work[ticket](), "CompositeExplicitAutograd")
_KEPT = ("mm_fsdp_ops::attend_once", "mm_fsdp_ops::attention")  # The second is attention under torch.compile.


def _policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_attention = getattr(operator, "_name", None) in _KEPT
    return CheckpointPolicy.MUST_SAVE if is_attention else CheckpointPolicy.PREFER_RECOMPUTE


def keep_attention() -> tuple[Any, Any]:
    """Make a checkpoint keep attention's results, and recompute everything else.

    Pass the function itself, as in `checkpoint(layer, x, use_reentrant=False, context_fn=keep_attention)`. For each
    layer this keeps the output, which is as large as the queries, and one fp32 number for each head and token.

    Returns:
        The two contexts that `torch.utils.checkpoint.checkpoint` asks its `context_fn` for.
    """
    modes = create_selective_checkpoint_contexts(_policy)
    for mode in modes:
        stock: type = type(mode)
        mode.__class__ = _for_attention_alone(stock)
    return modes


@functools.cache
def _for_attention_alone(stock: Any) -> type:
    """torch's modes require the recomputation to repeat every operator. FSDP2 gathers weights in one pass or both."""

    class ForAttentionAlone(stock):
        keeps_attention = True

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(operator, "_name", None) in _KEPT or _is_compiling(operator, args, kwargs):
                return super().__torch_dispatch__(operator, types, args, kwargs)
            return operator(*args, **kwargs or {})

    return ForAttentionAlone


Store = Callable[[Tensor], Callable[[], Tensor]]
"""Takes a tensor to keep, and gives a function that returns it."""
Attend = Callable[[], tuple[Tensor, Tape]]
_keeper: ContextVar[Callable[[Attend], tuple[Tensor, Tape]] | None] = ContextVar("mm_fsdp_ops.keeper", default=None)


def keep_attention_in(store: Store) -> tuple[Any, Any]:
    """`keep_attention`, with the results in a store of the caller's. torch's own can only hold them where they are."""
    calls: list[list[Callable[[], Tensor]]] = []

    def first(number: int, attend: Attend) -> tuple[Tensor, Tape]:
        out, tape = attend()
        calls.append([store(x) for x in (out, *tape.tensors)])
        return out, tape

    def again(number: int, attend: Attend) -> tuple[Tensor, Tape]:
        out, *tensors = (fetch() for fetch in calls[number])
        return out.detach(), Tape(tensors, [])

    return _Keeping(first), _Keeping(again)


class _Keeping:
    """A context in which `run` gets each attention call, with its number."""

    def __init__(self, run: Callable[[int, Attend], tuple[Tensor, Tape]]) -> None:
        self._run = run

    def __enter__(self) -> None:
        numbers = itertools.count()
        self._token = _keeper.set(lambda attend: self._run(next(numbers), attend))

    def __exit__(self, *exception: object) -> None:
        _keeper.reset(self._token)


def is_keeping() -> bool:
    if _keeper.get() is not None:
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    return any(getattr(mode, "keeps_attention", False) for mode in _get_current_dispatch_mode_stack())


def run_once(attend: Attend, query: Tensor) -> tuple[Tensor, Tape]:
    """Run `attend` in the first pass, and return its kept tensors in the recomputation.

    The recomputed tape has no states. The autograd node of the first pass still holds those.
    """
    if (keeper := _keeper.get()) is not None:
        return keeper(attend)
    states: list[Any] = []

    def work() -> list[Tensor]:
        out, tape = attend()
        states.extend(tape.states)
        return [out, *tape.tensors]

    _work[id(work)] = work
    try:
        out, *tensors = torch.ops.mm_fsdp_ops.attend_once(query, id(work))
    finally:
        del _work[id(work)]
    return out, Tape(tensors, states)


def warn_if_recomputing() -> None:
    if in_backward_pass() and not is_keeping():
        warn_once(
            "skip_flash_attn_recompute cannot reach this checkpoint, so attention is recomputed. Use "
            "parallelize_model's checkpointing, or pass context_fn=mm_fsdp_ops.keep_attention to checkpoint()."
        )
