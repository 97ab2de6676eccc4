"""verl and VeOmni slice sequences for their own Ulysses, whose exchange this package's attention replaces."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.patches.transformers.hooks import add_step
from mm_fsdp_ops.patches.transformers.names import is_ours, is_presharded
from mm_fsdp_ops.patches.transformers.structure import submodels
from mm_fsdp_ops.sequence.documents import tokens_of
from mm_fsdp_ops.sequence.scope import Scope

VERL_RELEASE = "verl 0.9.1"
_VERL_REMEDY = (
    "Under verl's engines, leave init_parallel_state out: the patch follows each engine's group in its train_mode() "
    f"and eval_mode(). We have run {VERL_RELEASE}. With no engine, wait until verl has set its group, and call "
    "mm_fsdp_ops.init_parallel_state(ulysses_group=get_ulysses_sequence_parallel_group(), presharded=True)."
)
_VEOMNI_REMEDY = (
    "Give every model one Ulysses size, and after VeOmni's own init_parallel_state call "
    "mm_fsdp_ops.init_parallel_state(mesh=get_parallel_state().device_mesh, presharded=True)."
)


def install(editor: Editor) -> None:
    add_step(editor, "peers", _check_forward)


def refuse_rewritten_media(model: Any, sliced: bool = False) -> None:
    """Both trainers give a model with a tower new forwards, which call flash-attn, or slice after the embedding."""
    if model.config.get_text_config() is model.config:
        return
    packages = {inspect.unwrap(type(part).forward).__module__.partition(".")[0] for part in submodels(model)}
    if sliced or packages & {"verl", "veomni"}:
        raise UnsupportedError(
            f"{type(model).__name__} takes images or audio, and verl and VeOmni run such models through code of their "
            "own, on which this package's attention is not shown exact. Leave the patch out for this model."
        )


def _check_forward(model: Any, scope: Scope, arguments: dict[str, Any]) -> None:
    name = model.config._attn_implementation
    if not is_ours(name):
        return
    if scope.outer is None and "veomni" in sys.modules:
        refuse_rewritten_media(model)
    # The checker slices nothing, and its attention joins no ranks.
    if scope.boundaries.shard is None and tokens_of(arguments) is not None and not scope.outermost.in_check:
        _require_same_slicing(name, scope)


def _require_same_slicing(name: str, scope: Scope) -> None:
    """If attention joins other ranks than those that share a sequence, it is wrong in silence.

    This runs for each forward, because verl changes its group from one engine to the next.
    """
    state = parallel.current
    ours = state.cp_size if state and is_presharded(name) else 1
    peer, theirs, remedy = max(_sequence_groups(), key=lambda found: found[1], default=("", ours, ""))
    if theirs != ours:
        raise UnsupportedError(
            f"{peer} slices sequences over {theirs} ranks, but the attention of {scope.model} joins {ours}. {remedy}"
        )


def _sequence_groups() -> Iterator[tuple[str, int, str]]:
    if verl := sys.modules.get("verl.utils.ulysses"):
        yield "verl", verl.get_ulysses_sequence_parallel_world_size(), _VERL_REMEDY
    # get_parallel_state() would warn while there is none.
    if state := getattr(sys.modules.get("veomni.distributed.parallel_state"), "_PARALLEL_STATE", None):
        yield "VeOmni", state.sp_size, _VEOMNI_REMEDY
