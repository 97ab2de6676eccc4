"""verl and VeOmni slice sequences for their own Ulysses, whose exchange this package's attention replaces."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.patches.transformers.hooks import add_step
from mm_fsdp_ops.patches.transformers.names import is_ours, is_presharded
from mm_fsdp_ops.sequence.documents import tokens_of
from mm_fsdp_ops.sequence.scope import Scope


def install(editor: Editor) -> None:
    add_step(editor, "peers", _require_same_slicing)


def _require_same_slicing(model: Any, scope: Scope, arguments: dict[str, Any]) -> None:
    """If attention joins other ranks than those that share a sequence, it is wrong in silence.

    This runs for each forward, because verl changes its group from one engine to the next.
    """
    name, state = model.config._attn_implementation, parallel.current
    if not is_ours(name) or scope.boundaries.shard is not None or tokens_of(arguments) is None:
        return
    if scope.outermost.in_check:  # The checker slices nothing, and its attention joins no ranks.
        return
    ours = state.cp_size if state and is_presharded(name) else 1
    peer, theirs, group = max(_sequence_groups(), key=lambda found: found[1], default=("", ours, ""))
    if theirs != ours:
        raise UnsupportedError(
            f"{peer} slices sequences over {theirs} ranks, but the attention of {scope.model} joins {ours}. Give every "
            f"model one Ulysses size and call mm_fsdp_ops.init_parallel_state(ulysses_group={group}, presharded=True), "
            "or leave the patch out."
        )


def _sequence_groups() -> Iterator[tuple[str, int, str]]:
    if verl := sys.modules.get("verl.utils.ulysses"):
        yield "verl", verl.get_ulysses_sequence_parallel_world_size(), "get_ulysses_sequence_parallel_group()"
    # get_parallel_state() would warn while there is none.
    if state := getattr(sys.modules.get("veomni.distributed.parallel_state"), "_PARALLEL_STATE", None):
        yield "VeOmni", state.sp_size, "get_parallel_state().ulysses_group"
