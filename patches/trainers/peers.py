"""verl and VeOmni slice sequences for their own Ulysses, whose exchange this package's attention replaces."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.distributed.meshes import current_state


def require_same_slicing(model: str, presharded: bool) -> None:
    """If attention joins other ranks than those that share a sequence, it is wrong in silence.

    This runs for each forward, because verl changes its group from one engine to the next.
    """
    state = current_state()
    ours = state.cp_size if state and presharded else 1
    peer, theirs, group = max(_sequence_groups(), key=lambda found: found[1], default=("", ours, ""))
    if theirs != ours:
        raise UnsupportedError(
            f"{peer} slices sequences over {theirs} ranks, but the attention of {model} joins {ours}. Give every model "
            f"one Ulysses size and call mm_fsdp_ops.init_parallel_state(ulysses_group={group}, presharded=True), or "
            "leave the patch out."
        )


def _sequence_groups() -> Iterator[tuple[str, int, str]]:
    if verl := sys.modules.get("verl.utils.ulysses"):
        yield "verl", verl.get_ulysses_sequence_parallel_world_size(), "get_ulysses_sequence_parallel_group()"
    # get_parallel_state() would warn while there is none.
    if state := getattr(sys.modules.get("veomni.distributed.parallel_state"), "_PARALLEL_STATE", None):
        yield "VeOmni", state.sp_size, "get_parallel_state().ulysses_group"
