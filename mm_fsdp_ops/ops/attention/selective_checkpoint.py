"""Keeps attention's results under activation checkpointing, through torch's selective checkpointing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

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
        mode.keeps_attention = True
    return modes


def is_keeping() -> bool:
    if not torch._C._len_torch_dispatch_stack():
        return False
    return any(getattr(mode, "keeps_attention", False) for mode in _get_current_dispatch_mode_stack())


def run_once(attend: Callable[[], tuple[Tensor, Tape]], query: Tensor) -> tuple[Tensor, Tape]:
    """Run `attend` in the first pass, and return its kept tensors in the recomputation.

    The recomputed tape has no states. The autograd node of the first pass still holds those.
    """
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
    if torch._C._current_graph_task_id() != -1 and not is_keeping():
        warn_once(
            "skip_flash_attn_recompute cannot reach this checkpoint, so attention is recomputed. Use "
            "parallelize_model's checkpointing, or pass context_fn=mm_fsdp_ops.keep_attention to checkpoint()."
        )
