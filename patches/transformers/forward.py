"""Wraps every model's forward: it opens a scope for the batch, runs the hooks, and calls the model."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.patching import Editor, locate
from mm_fsdp_ops.patches.transformers import balancing, checkpointing, keywords, loss, refusals, router_replay
from mm_fsdp_ops.patches.transformers.hooks import CACHE_KEYS, hooks_of, on_model_classes, scope_of
from mm_fsdp_ops.patches.transformers.names import is_ours, is_presharded
from mm_fsdp_ops.patches.transformers.structure import is_stock
from mm_fsdp_ops.sequence.boundaries import OFFSET_KEYS, mark_length_dynamic
from mm_fsdp_ops.sequence.cpu_copies import one_forward_pass
from mm_fsdp_ops.sequence.documents import read_documents, tokens_of
from mm_fsdp_ops.sequence.record import RECORD_KEY, record_of
from mm_fsdp_ops.sequence.scope import SCOPE, Boundaries, Scope

DELIVERED_BY_SCOPE = {RECORD_KEY, *OFFSET_KEYS, *loss.KEYS, *loss.WEIGHT_KEYS, checkpointing.KEY, "use_cache"}
"""Keywords that a forward need not take."""
_READ_AGAIN_IN_BACKWARD = "attention_mask", "labels", "position_ids", *loss.WEIGHT_KEYS


def install(editor: Editor) -> None:
    """Wraps `forward` and not `__call__`, because PEFT and others call `model.forward` directly."""
    base = locate("transformers.modeling_utils:PreTrainedModel")
    wrappers: set[Callable[..., Any]] = set()

    def wrap_forward(model_class: type) -> None:
        # The owner may be a mixin, as transformers' generic heads are.
        owner = next(parent for parent in model_class.__mro__ if "forward" in vars(parent))
        forward = vars(owner)["forward"]
        if owner is not torch.nn.Module and inspect.isfunction(forward) and forward not in wrappers:
            wrapper = _scoped(forward, editor, base)
            wrappers.add(wrapper)
            editor.set(owner, "forward", wrapper, watched=False)
            balancing.replace_function_of(editor, forward)

    on_model_classes(editor, wrap_forward)


@functools.cache
def _parameters_of(forward: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(forward).parameters.items())[1:])


def _scoped(forward: Callable[..., Any], editor: Editor, base: type) -> Callable[..., Any]:
    parameters = _parameters_of(forward)
    positional = [name for name, item in parameters.items() if item.kind is item.POSITIONAL_OR_KEYWORD]
    takes_any_keyword = any(item.kind is item.VAR_KEYWORD for item in parameters.values())

    @functools.wraps(forward)
    def scoped_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = _by_name(positional, args, kwargs)
        if not (editor.active and isinstance(self, base) and _needs_scope(self, arguments)):
            return forward(self, *args, **kwargs)
        with ExitStack() as stack:
            stack.enter_context(one_forward_pass())
            scope, arguments = _open_scope(self, arguments, forward, parameters)
            stack.enter_context(scope.entered())
            for hook in hooks_of(self).values():
                arguments = arguments | (stack.enter_context(hook(self, scope, arguments)) or {})

            if scope.instead_of_forward is not None:
                output = scope.instead_of_forward(arguments)
            else:
                by_position = positional[: len(args)]
                args = (*(arguments[name] for name in by_position), *args[len(positional) :])
                output = forward(self, *args, **_keywords(scope, arguments, by_position, takes_any_keyword))

            for finish in reversed(scope.after_forward):
                output = finish(output)
        return output

    return scoped_forward


@torch.compiler.disable
def _by_name(positional: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(positional, args, strict=False)) | kwargs


@torch.compiler.disable
def _needs_scope(model: Any, arguments: dict[str, Any]) -> bool:
    if SCOPE.get() is not None or is_ours(model.config._attn_implementation):
        return True
    return not arguments.keys().isdisjoint([RECORD_KEY, "shift_labels", "loss_weights", router_replay.KEY])


@torch.compiler.disable
def _open_scope(
    model: Any, arguments: dict[str, Any], forward: Callable[..., Any], parameters: dict[str, inspect.Parameter]
) -> tuple[Scope, dict[str, Any]]:
    """The scope, and the arguments to run with."""
    outer = SCOPE.get()
    if outer is None:
        arguments = _on_entry(model, arguments)
    if outer is not None and not _reads_text(arguments, parameters):  # A tower. The text's boundaries are not its own.
        scope = Scope(type(model).__name__, Boundaries(), outer=outer)
    else:
        if "position_ids" in parameters and not is_presharded(model.config._attn_implementation):
            arguments = _with_positions(arguments, outer)
        scope = scope_of(model, arguments, outer)
        if not _reads_text(arguments, parameters) or _has_rotary_axes_of_rows(scope):
            scope.boundaries.positions = None
        mark_length_dynamic(scope.boundaries.q_offsets)
        mark_length_dynamic(scope.boundaries.k_offsets)
        if scope.shape is not None:
            scope.outermost.innermost = scope
    scope.forward, scope.parameters = forward, parameters
    return scope, arguments


def _has_rotary_axes_of_rows(scope: Scope) -> bool:
    """Whether a stock model has worked these positions out for whole rows. In an image, they can seem to restart."""
    positions, outer = scope.boundaries.positions, scope.outer
    if outer is None or outer.boundaries.positions is not None or outer.is_sharded or not is_stock(outer.forward):
        return False
    return isinstance(positions, Tensor) and positions.dim() == 3


def _on_entry(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """What only the outermost model does with its arguments."""
    refusals.require_whole_batch(model, arguments)
    record, given = record_of(arguments), arguments
    arguments = keywords.without_plain_cache_position(arguments)
    if torch.is_grad_enabled():
        arguments = _with_private_copies(arguments)
    if record is not None:
        record.require_unedited_labels(given)
        record.provide_copies(given, stand_ins=arguments)
    return arguments


@torch.compiler.disable
def _keywords(
    scope: Scope, arguments: dict[str, Any], by_position: list[str], takes_any_keyword: bool
) -> dict[str, Any]:
    left_out = set(by_position)
    is_tower = scope.outer is not None and not _reads_text(arguments, scope.parameters)
    if is_tower or not takes_any_keyword:
        left_out |= DELIVERED_BY_SCOPE - scope.parameters.keys()
    return {name: value for name, value in arguments.items() if name not in left_out}


def _reads_text(arguments: dict[str, Any], parameters: dict[str, inspect.Parameter]) -> bool:
    return "input_ids" in parameters or arguments.get("input_ids") is not None


def _with_private_copies(arguments: dict[str, Any]) -> dict[str, Any]:
    """The backward pass reads tokens, labels and boundaries again, by when the caller may have refilled its buffers."""
    copies: dict[int, Any] = {}  # By identity, so that one tensor under two names stays one.
    for name, value in arguments.items():
        if isinstance(value, list) and name in OFFSET_KEYS:
            copies[id(value)] = value.copy()
        if not isinstance(value, Tensor) or value.requires_grad:
            continue
        if name in _READ_AGAIN_IN_BACKWARD or not value.is_floating_point():
            copies[id(value)] = value.clone()
            vars(copies[id(value)]).update(vars(value))  # Such as torch.compile's marks for dynamic shapes.
    return {name: copies.get(id(value), value) for name, value in arguments.items()}


def _with_positions(arguments: dict[str, Any], outer: Scope | None) -> dict[str, Any]:
    """A model that is given no positions would count them on from one document into the next."""
    tokens = tokens_of(arguments)
    if tokens is None or arguments.get("position_ids") is not None:
        return arguments

    offsets = arguments.get("cu_seq_lens_q")
    if outer is not None and outer.shape == tokens.shape[:2]:  # A head may have dropped the boundaries.
        if outer.boundaries.positions is not None:
            needs_them = outer.outermost.in_check or not outer.rows_are_documents()
            return arguments | {"position_ids": outer.boundaries.positions} if needs_them else arguments
        if offsets is None:
            offsets = outer.boundaries.q_offsets
    caches = [arguments[name] for name in CACHE_KEYS if arguments.get(name) is not None]
    if offsets is None or any(cache.get_seq_length() for cache in caches):
        return arguments

    batch = {name: arguments.get(name) for name in ("input_ids", "inputs_embeds", "cu_seq_lens_k")}
    mask = arguments.get("attention_mask")
    documents = read_documents(
        batch | {"cu_seq_lens_q": offsets, "attention_mask": mask if isinstance(mask, Tensor) else None}
    )
    return arguments | {"position_ids": documents.positions} if documents.is_packed else arguments
