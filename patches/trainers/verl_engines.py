"""Lets attention join the ranks over which one of verl's own engines slices its sequences.

Each engine has its own Ulysses group, which counts only inside that engine's `train_mode()` and `eval_mode()`.
"""

from __future__ import annotations

import functools
import sys
from contextlib import ExitStack
from typing import Any

from mm_fsdp_ops.core.errors import PatchError, UnsupportedError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.meshes import make_state
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.patches.trainers.peers import VERL_RELEASE, refuse_rewritten_media
from mm_fsdp_ops.patches.transformers.hooks import on_model_classes
from mm_fsdp_ops.patches.transformers.names import is_ours
from mm_fsdp_ops.patches.transformers.structure import is_stock_tower, submodels

ENGINES = "verl.workers.engine.base"
_CHANGE_LOGITS = "final_logit_softcapping", "logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier"
_STATE, _OPEN = "_mm_fsdp_ops_state", "_mm_fsdp_ops_open"


def install(editor: Editor) -> None:
    """verl may be imported after the patch is applied, but not after an engine has built its model."""
    attached = False

    def attach_if_imported(model_class: type | None = None) -> None:
        nonlocal attached
        if editor.active and not attached and ENGINES in sys.modules:
            _wrap_modes(editor)
            attached = True

    attach_if_imported()
    on_model_classes(editor, attach_if_imported)


def _wrap_modes(editor: Editor) -> None:
    mode_class = getattr(sys.modules[ENGINES], "BaseEngineCtx", None)
    if mode_class is None:
        raise PatchError(f"The patch target {ENGINES}:BaseEngineCtx is missing. We have run {VERL_RELEASE}.")
    stock_enter, stock_exit = mode_class.__enter__, mode_class.__exit__

    @functools.wraps(stock_enter)
    def enter_mode(mode: Any) -> Any:
        state = _state_of(mode.engine)
        result = stock_enter(mode)
        if state is not None:
            stack = vars(mode)[_OPEN] = ExitStack()
            stack.enter_context(parallel.using(state))
        return result

    @functools.wraps(stock_exit)
    def exit_mode(mode: Any, *exception: Any) -> Any:
        if _OPEN in vars(mode):
            vars(mode).pop(_OPEN).close()
        return stock_exit(mode, *exception)

    editor.set(mode_class, "__enter__", enter_mode)
    editor.set(mode_class, "__exit__", exit_mode)


def _state_of(engine: Any) -> ParallelState | None:
    """None if the engine slices nothing, or runs other attention. All ranks enter a mode, so this may make groups."""
    if not hasattr(engine, "ulysses_parallel_group"):  # Megatron's engine, for one, holds no transformers model.
        return None
    if _STATE not in vars(engine):
        model, group, state = next(submodels(engine.module), None), engine.ulysses_parallel_group, None
        if model is not None and is_ours(model.config._attn_implementation):
            refuse_rewritten_media(model, sliced=group is not None)
            if engine.model_config.use_fused_kernels:
                _refuse_changed_logits(model)
            if group is not None:
                state = make_state(ulysses_group=group, presharded=True, is_replicated=is_stock_tower)
        vars(engine)[_STATE] = state
    return vars(engine)[_STATE]


def _refuse_changed_logits(model: Any) -> None:
    """verl's fused head multiplies by the head's weight, and leaves out whatever the model does after that."""
    for name in _CHANGE_LOGITS:
        if getattr(model.config.get_text_config(), name, None) not in (None, 1):
            raise UnsupportedError(
                f"verl's fused kernels ignore the {name} of {type(model).__name__}, and so train on other logits. Set "
                "model.use_fused_kernels=false, or use our engine, whose fused head is exact: docs/guides/verl.md."
            )
