"""verl and VeOmni slice sequences for their own Ulysses, whose exchange this package's attention replaces."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from mm_fsdp_ops.errors import UnsupportedError


def require_unsliced(model: str) -> None:
    """For a forward that takes its input as whole. If a peer sliced it, each rank would attend to its slice alone."""
    for peer, ranks, remedy in _sequence_groups():
        if ranks > 1:
            raise UnsupportedError(
                f"{peer} slices sequences over {ranks} ranks, but the attention of {model} has not been told. Call "
                f"mm_fsdp_ops.init_parallel_state({remedy}, presharded=True), or leave the patch out."
            )


def _sequence_groups() -> Iterator[tuple[str, int, str]]:
    if verl := sys.modules.get("verl.utils.ulysses"):
        group = "ulysses_group=get_ulysses_sequence_parallel_group()"
        yield "verl", verl.get_ulysses_sequence_parallel_world_size(), group
    # get_parallel_state() would warn while there is none.
    if state := getattr(sys.modules.get("veomni.distributed.parallel_state"), "_PARALLEL_STATE", None):
        yield "VeOmni", state.sp_size, "ulysses_group=get_parallel_state().ulysses_group"
