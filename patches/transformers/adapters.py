"""The PEFT methods that treat each token on its own, and so are exact on a packed or sharded batch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.patches.transformers import adalora
from mm_fsdp_ops.patches.transformers.hooks import add_step, scope_of
from mm_fsdp_ops.patches.transformers.names import is_ours
from mm_fsdp_ops.patches.transformers.refusals import refuse
from mm_fsdp_ops.sequence.record import RECORD_KEY
from mm_fsdp_ops.sequence.scope import Scope

_EXACT = """
    ADALORA ADAMSS ADAPTION_PROMPT BEFT BOFT BONE C3A DEFT DELORA FOURIERFT FROD GLORA GRALORA HIRA HRA IA3 LN_TUNING
    LOHA LOKR LORA MISS OFT OSF PACA PEANUT POLY PSOFT PVERA RANDLORA ROAD SHIRA SUPERTUNING TINYLORA TRAINABLE_TOKENS
    UNILORA VBLORA VERA WAVEFT
"""
EXACT = frozenset(_EXACT.split())
_FOR_EACH_ROW = "adapter_names", "task_ids"


def install(editor: Editor) -> None:
    add_step(editor, "adapters", _check_injected)
    try:
        import peft
    except ImportError:
        return
    # Prompt learning drops position_ids before the model sees them, so the wrappers must be asked first.
    for wrapper in peft.PeftModel, peft.PeftMixedModel, *peft.PeftModel.__subclasses__():
        forward = vars(wrapper).get("forward")
        if inspect.isfunction(forward):
            editor.set(wrapper, "forward", _checking_wrapper(forward))
    editor.set(peft.AdaLoraModel, "forward", adalora.counting_once(peft.AdaLoraModel.forward))


def _check_injected(model: Any, scope: Scope, arguments: dict[str, Any]) -> None:
    """For adapters that were added to the model itself, as by `load_adapter`."""
    _check(model, scope, {})


def _checking_wrapper(forward: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def check(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
        ours = is_ours(getattr(getattr(model, "config", None), "_attn_implementation", None))
        if hasattr(model, "config") and (ours or RECORD_KEY in arguments or "shift_labels" in arguments):
            _check(model, scope_of(model, arguments), arguments)

    @functools.wraps(forward)
    def checked_forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        check(model, args, kwargs)
        return forward(model, *args, **kwargs)

    return checked_forward


def _check(model: Any, scope: Scope, arguments: dict[str, Any]) -> None:
    problem = next(_problems(getattr(model, "peft_config", {}), scope, arguments), None)
    if problem and not scope.rows_are_documents():
        refuse(scope, problem, "Use LoRA, or pass one document in each row with no context parallelism.")


def _problems(configs: dict[str, Any], scope: Scope, arguments: dict[str, Any]) -> Iterator[str]:
    for config in configs.values():
        method = getattr(config.peft_type, "value", config.peft_type)
        if config.is_prompt_learning:
            yield f"uses PEFT's {method}, which puts its virtual tokens before a row and not before each document"
        elif getattr(config, "alora_invocation_tokens", None):
            yield "uses activated LoRA, which looks for its invocation once in a row"
        elif method not in EXACT:
            yield f"uses PEFT's {method}, which has not been shown to treat each token on its own"
    for name in _FOR_EACH_ROW:
        if arguments.get(name) is not None and scope.boundaries.shard is not None and len(arguments[name]) > 1:
            yield f"was given {name} for each row, but a shard mixes the rows"
