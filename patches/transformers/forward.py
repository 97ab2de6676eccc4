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
from mm_fsdp_ops.patches.transformers import balancing, checkpointing, heads, keywords, loss, stock_attention
from mm_fsdp_ops.patches.transformers.hooks import CACHE_KEYS, hooks_of, scope_of, tokens_of
from mm_fsdp_ops.patches.transformers.names import is_ours, is_presharded
from mm_fsdp_ops.patches.transformers.outputs import check_outputs
from mm_fsdp_ops.patches.transformers.refusals import check_batch, check_result, require_whole_result
from mm_fsdp_ops.patches.transformers.registration import LOAD_CHECK
from mm_fsdp_ops.patches.transformers.structure import is_stock
from mm_fsdp_ops.sequence import labels, origin
from mm_fsdp_ops.sequence.boundaries import OFFSET_KEYS, mark_length_dynamic
from mm_fsdp_ops.sequence.cpu_copies import one_forward_pass
from mm_fsdp_ops.sequence.documents import read_documents
from mm_fsdp_ops.sequence.scope import SCOPE, Boundaries, Scope
from mm_fsdp_ops.sequence.shard import SHARD_KEY

_OURS = {SHARD_KEY, *OFFSET_KEYS, *loss.KEYS, checkpointing.KEY, "use_cache"}
_READ_AGAIN = "attention_mask", "labels", "position_ids"


def install(editor: Editor) -> None:
    """Wraps `forward` and not `__call__`, because PEFT and others call `model.forward` directly."""
    base = locate("transformers.modeling_utils:PreTrainedModel")
    wrappers: set[Callable[..., Any]] = set()

    def guard(model_class: type) -> None:
        owner = next(parent for parent in model_class.__mro__ if "forward" in vars(parent))
        forward = vars(owner)["forward"]
        # The owner may be a mixin, as transformers' generic heads are.
        if owner is not torch.nn.Module and inspect.isfunction(forward) and forward not in wrappers:
            wrappers.add(wrapper := _scoped(forward, editor, base))
            editor.set(owner, "forward", wrapper, watched=False)
            balancing.serve(editor, forward)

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
    loss.install(editor)
    balancing.install(editor)
    stock_attention.install(editor)


def _subclasses(parent: Any) -> Iterator[type]:
    for child in parent.__subclasses__():
        yield child
        yield from _subclasses(child)


def _scoped(forward: Callable[..., Any], editor: Editor, base: type) -> Callable[..., Any]:
    parameters = dict(list(inspect.signature(forward).parameters.items())[1:])
    positional = [name for name, item in parameters.items() if item.kind is item.POSITIONAL_OR_KEYWORD]
    names = set(parameters)
    takes_any = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
    pools, is_stock_code = heads.pools_last_token(forward), is_stock(forward)

    @functools.wraps(forward)
    def scoped_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = _by_name(positional, args, kwargs)
        if not (editor.active and isinstance(self, base) and _is_our_business(self, arguments)):
            return forward(self, *args, **kwargs)
        with ExitStack() as stack:
            stack.enter_context(one_forward_pass())
            scope, arguments = _open(self, arguments, names)
            stack.enter_context(scope.entered())
            check_batch(self, scope, arguments, parameters)
            stack.enter_context(checkpointing.keeping_attention(self, arguments))
            targets = stack.enter_context(loss.supplied(self, scope, arguments))
            for hook in hooks_of(self).values():
                arguments = arguments | stack.enter_context(hook(self, scope, arguments))
            if pools and heads.wants_document_scores(self, scope, arguments):
                output = heads.score_documents(self, scope, arguments)
            else:
                # The scope delivers these. A tower must not see the text's, and some forwards have no **kwargs.
                hidden = _OURS - names if not takes_any or (scope.outer and not _reads_text(arguments, names)) else ()
                args = (*(arguments[name] for name in positional[: len(args)]), *args[len(positional) :])
                by_name = {x: arguments[x] for x in arguments if x not in hidden and x not in positional[: len(args)]}
                output = forward(self, *args, **(_for_layers(self, by_name) if is_stock_code else by_name))
            output, balanced = balancing.after_forward(self, scope, arguments, output)
            if scope.outer is None:
                check_result(self, scope, arguments)
                check_outputs(self, scope, arguments, output, scoped_forward)
            if targets is not None:
                output = targets.made_exact(output, self, scope, arguments, scoped_forward, balanced)
        return output

    return scoped_forward


@torch.compiler.disable
def _by_name(positional: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(positional, args, strict=False)) | kwargs


@torch.compiler.disable
def _for_layers(model: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """A backbone hands the divisor to its layers. If compiled, they would be so again for each value of a subclass."""
    divisor = keywords.get("num_items_in_batch")
    is_backbone = model.base_model is model and keywords.get("labels") is None
    return keywords | {"num_items_in_batch": float(divisor)} if is_backbone and isinstance(divisor, float) else keywords


def _reads_text(arguments: dict[str, Any], names: set[str]) -> bool:
    return "input_ids" in names or arguments.get("input_ids") is not None


@torch.compiler.disable
def _is_our_business(model: Any, arguments: dict[str, Any]) -> bool:
    return SCOPE.get() is not None or is_ours(model.config._attn_implementation) or origin.from_shard_batch(arguments)


@torch.compiler.disable
def _open(model: Any, arguments: dict[str, Any], names: set[str]) -> tuple[Scope, dict[str, Any]]:
    """The scope, and the arguments to run with."""
    outer, implementation = SCOPE.get(), model.config._attn_implementation
    if outer is None:
        require_whole_result(model, arguments)
        labels.require_unedited(arguments)
        arguments = keywords.without_plain_cache_position(arguments)
        arguments = _with_private_copies(arguments) if torch.is_grad_enabled() else arguments
    elif not _reads_text(arguments, names):
        return Scope(type(model).__name__, Boundaries(), outer=outer), arguments
    if "position_ids" in names and not is_presharded(implementation):
        arguments = _with_positions(arguments, outer)
    scope = scope_of(model, arguments, outer)
    scope.on_all_ranks = outer is None and origin.is_marked(arguments)
    if not _reads_text(arguments, names):
        scope.boundaries.positions = None
    mark_length_dynamic(scope.boundaries.q_offsets)
    mark_length_dynamic(scope.boundaries.k_offsets)
    if scope.shape is not None:
        scope.outermost.innermost = scope
    return scope, arguments


def _with_private_copies(arguments: dict[str, Any]) -> dict[str, Any]:
    """The backward pass reads tokens, labels and boundaries again, by when the caller may have refilled its buffers."""
    copies: dict[int, Any] = {}
    for name, x in arguments.items():
        if isinstance(x, list) and name in OFFSET_KEYS:
            copies[id(x)] = x.copy()
        elif isinstance(x, Tensor) and not x.requires_grad and (name in _READ_AGAIN or not x.is_floating_point()):
            copies[id(x)] = x.clone()
            vars(copies[id(x)]).update(vars(x))  # Such as torch.compile's marks for dynamic shapes.
    return {name: copies.get(id(x), x) for name, x in arguments.items()}


def _with_positions(arguments: dict[str, Any], outer: Scope | None) -> dict[str, Any]:
    """A model that is given no positions would count them on from one document into the next."""
    tokens = tokens_of(arguments)
    if tokens is None or arguments.get("position_ids") is not None:
        return arguments
    inherited = outer.boundaries if outer and outer.shape == tokens.shape[:2] else Boundaries()  # A head may drop them.
    if outer and inherited.positions is not None:
        return arguments if outer.rows_are_documents() else arguments | {"position_ids": inherited.positions}
    offsets = inherited.q_offsets if arguments.get("cu_seq_lens_q") is None else arguments["cu_seq_lens_q"]
    if offsets is None:
        return arguments
    if any(cache is not None and cache.get_seq_length() for cache in map(arguments.get, CACHE_KEYS)):
        return arguments
    keys = "input_ids", "inputs_embeds", "cu_seq_lens_k"
    mask = arguments.get("attention_mask")
    given = {"cu_seq_lens_q": offsets, "attention_mask": mask if isinstance(mask, Tensor) else None}
    documents = read_documents({name: arguments.get(name) for name in keys} | given)
    return arguments | {"position_ids": documents.positions} if len(documents.offsets) > len(tokens) + 1 else arguments
