"""Opens a scope around every model's forward, so that boundaries and plan reach each layer or the batch is refused."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.patching import Editor, locate
from mm_fsdp_ops.patches.transformers import checkpointing, loss
from mm_fsdp_ops.patches.transformers.hooks import hooks_of
from mm_fsdp_ops.patches.transformers.names import is_ours
from mm_fsdp_ops.patches.transformers.refusals import check_batch, check_result
from mm_fsdp_ops.patches.transformers.registration import LOAD_CHECK
from mm_fsdp_ops.sequence.boundaries import OFFSET_KEYS, mark_length_dynamic
from mm_fsdp_ops.sequence.scope import SCOPE, Boundaries, Scope
from mm_fsdp_ops.sequence.shard import SHARD_KEY


def install(editor: Editor) -> None:
    """Wraps `forward` and not `__call__`, because PEFT and others call `model.forward` directly."""
    base = locate("transformers.modeling_utils:PreTrainedModel")
    wrappers: set[Callable[..., Any]] = set()

    def guard(model_class: type) -> None:
        owner = next(parent for parent in model_class.__mro__ if "forward" in vars(parent))
        forward = vars(owner)["forward"]
        if issubclass(owner, base) and inspect.isfunction(forward) and forward not in wrappers:
            wrappers.add(wrapper := _scoped(forward, editor))
            editor.set(owner, "forward", wrapper, watched=False)

    def guard_new_models(check: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(check)
        def check_implementation(self: Any, *args: Any, **kwargs: Any) -> Any:
            if editor.active:
                guard(type(self))
            return check(self, *args, **kwargs)

        return check_implementation

    for model_class in _subclasses(base):
        guard(model_class)
    editor.wrap(LOAD_CHECK, guard_new_models)  # Every model's constructor calls it.


def _subclasses(parent: Any) -> Iterator[type]:
    for child in parent.__subclasses__():
        yield child
        yield from _subclasses(child)


def _scoped(forward: Callable[..., Any], editor: Editor) -> Callable[..., Any]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    positional = [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]
    names = {item.name for item in parameters}
    takes_any = any(item.kind is item.VAR_KEYWORD for item in parameters)

    @functools.wraps(forward)
    def scoped_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = _by_name(positional, args, kwargs)
        scope = _open(self, arguments, names) if editor.active else None
        if scope is None:
            return forward(self, *args, **kwargs)
        outer = scope.outer
        # The scope delivers these. A tower must not see the text's, and some forwards have no **kwargs.
        if (outer is not None and not _reads_text(arguments, names)) or not takes_any:
            ours = SHARD_KEY, *OFFSET_KEYS, *loss.KEYS, checkpointing.KEY
            kwargs = {name: value for name, value in kwargs.items() if name in names or name not in ours}
        with ExitStack() as stack:
            stack.enter_context(scope.entered())
            check_batch(self, scope, arguments, names)
            stack.enter_context(checkpointing.keeping_attention(self, arguments))
            with_exact_loss = stack.enter_context(loss.supplied(self, arguments))
            for hook in hooks_of(self).values():
                if changes := stack.enter_context(hook(self, scope, arguments)):
                    args, kwargs, arguments = (), _by_name(positional, args, kwargs | changes), arguments | changes
            output = with_exact_loss(forward(self, *args, **kwargs))
        if outer is None:
            check_result(scope)
        return output

    return scoped_forward


@torch.compiler.disable
def _by_name(positional: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(positional, args, strict=False)) | kwargs


def _reads_text(arguments: dict[str, Any], names: set[str]) -> bool:
    return "input_ids" in names or arguments.get("input_ids") is not None


@torch.compiler.disable
def _open(model: Any, arguments: dict[str, Any], names: set[str]) -> Scope | None:
    outer = SCOPE.get()
    name = type(model).__name__
    if outer is None:
        from_shard_batch = SHARD_KEY in arguments or "shift_labels" in arguments
        if not (from_shard_batch or is_ours(model.config._attn_implementation)):
            return None
    elif not _reads_text(arguments, names):
        return Scope(name, Boundaries(), outer=outer)
    inherited = outer.boundaries if outer else Boundaries()

    def given(key: str, default: Any) -> Any:
        return default if arguments.get(key) is None else arguments[key]

    boundaries = Boundaries(
        given("position_ids", inherited.positions) if _reads_text(arguments, names) else None,
        given("cu_seq_lens_q", inherited.q_offsets),
        given("cu_seq_lens_k", inherited.k_offsets),
        given(SHARD_KEY, inherited.shard),
    )
    mark_length_dynamic(boundaries.q_offsets)
    mark_length_dynamic(boundaries.k_offsets)
    mask = arguments.get("attention_mask")
    padding = mask if isinstance(mask, Tensor) and mask.dim() == 2 else None
    return Scope(name, boundaries, padding, outer)
