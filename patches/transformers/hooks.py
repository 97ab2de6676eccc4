"""The one way to hook a model's forward, for this package's own parts and for a model family.

docs/adding-a-family.md walks through it.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import PatchError
from mm_fsdp_ops.core.patching import Editor, Patch, locate, subclasses_of
from mm_fsdp_ops.patches.transformers.names import is_presharded
from mm_fsdp_ops.sequence.documents import Documents, read_documents, tokens_of
from mm_fsdp_ops.sequence.record import record_of, shard_in
from mm_fsdp_ops.sequence.scope import Boundaries, Scope
from mm_fsdp_ops.sequence.shard import Shard

Hook = Callable[[Any, Scope, dict[str, Any]], AbstractContextManager[dict[str, Any] | None]]
"""Runs round a model's forward. Given the model, its scope and its arguments, it yields any arguments to change.

To see or change the output, it adds a function to `scope.after_forward`.
"""

HOOKS: dict[tuple[type, str], Hook] = {}
"""By model class and the hook's name. A class may have several, and they run in the order in which they were added."""
VISION, RECURRENCE = "vision", "recurrence"
"""A model with a hook of such a name may be packed and sharded although it has a tower, or recurrent layers."""
LOAD_CHECK = "transformers.modeling_utils:PreTrainedModel._check_and_adjust_attn_implementation"
"""Every model's constructor calls it."""
CACHE_KEYS = ("past_key_values", "cache")


def add_hook(editor: Editor, name: str, hook: Hook) -> None:
    """Add a hook for every model."""
    editor.set(HOOKS, (locate("transformers.modeling_utils:PreTrainedModel"), name), hook)


def add_step(editor: Editor, name: str, step: Callable[[Any, Scope, dict[str, Any]], None]) -> None:
    """Add a hook for every model that changes no argument and has nothing to undo, such as a check."""

    @torch.compiler.disable
    def hook(model: Any, scope: Scope, arguments: dict[str, Any]) -> AbstractContextManager[None]:
        step(model, scope, arguments)
        return nullcontext()

    add_hook(editor, name, hook)


def on_model_classes(editor: Editor, action: Callable[[type], None]) -> None:
    """Call `action` on each model class that exists, and again on a model's class whenever one is built."""

    def wrap(check: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(check)
        def check_implementation(self: Any, *args: Any, **kwargs: Any) -> Any:
            if editor.active:
                action(type(self))
            return check(self, *args, **kwargs)

        return check_implementation

    for model_class in subclasses_of(locate("transformers.modeling_utils:PreTrainedModel")):
        action(model_class)
    editor.wrap(LOAD_CHECK, wrap)


def on_modelling_files(editor: Editor, skipped_families: Collection[str], action: Callable[[ModuleType], None]) -> None:
    """Call `action` once on each of transformers' files that defines a model, now or when a model is first built."""
    seen: set[str] = set()

    def look_at(model_class: type) -> None:
        for name in {parent.__module__ for parent in model_class.__mro__} - seen:
            seen.add(name)
            if name.startswith("transformers.models.") and name.split(".")[2] not in skipped_families:
                action(sys.modules[name])

    on_model_classes(editor, look_at)


def hooks_of(model: object) -> dict[str, Hook]:
    """The hooks of the model's class and its parents. Of two with one name, the later replaces the earlier."""
    return {name: hook for (model_class, name), hook in HOOKS.items() if isinstance(model, model_class)}


class Family(NamedTuple):
    """One of transformers' model families."""

    name: str
    """Its folder in `transformers.models`."""
    prefix: str
    """What its class names start with."""

    @property
    def module(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"

    def path(self, suffix: str) -> str:
        return f"{self.module}:{self.prefix}{suffix}"

    def patch(self, kind: str, install: Callable[[Editor, Family], None]) -> list[Patch]:
        """A list with the one patch that `install` makes, or an empty list if this transformers lacks the family."""

        def guarded(editor: Editor) -> None:
            with self._naming_the_way_out():
                install(editor, self)

        present = importlib.util.find_spec(f"transformers.models.{self.name}") is not None
        return [Patch(f"{self.name}.{kind}", guarded, requires=("transformers.forward",))] if present else []

    @contextmanager
    def _naming_the_way_out(self) -> Iterator[None]:
        try:
            yield
        except PatchError as error:
            raise PatchError(f"{error} To train other models, pass skip_families=[{self.name!r}].") from error


def require_arguments(function: Callable[..., Any], path: str, names: str) -> None:
    for name in names.split():
        if name not in inspect.signature(function).parameters:
            raise PatchError(f"The patch target {path} has no argument {name}. Install a supported transformers.")


def scope_of(model: Any, arguments: dict[str, Any], outer: Scope | None = None) -> Scope:
    """What these arguments say of the batch. Boundaries that they lack are those of `outer`."""
    inherited = outer.boundaries if outer else Boundaries()

    def given(key: str, default: Any) -> Any:
        return default if arguments.get(key) is None else arguments[key]

    boundaries = Boundaries(
        given("position_ids", inherited.positions),
        given("cu_seq_lens_q", inherited.q_offsets),
        given("cu_seq_lens_k", inherited.k_offsets),
        shard_in(arguments) or inherited.shard,
    )
    mask, tokens = arguments.get("attention_mask"), tokens_of(arguments)
    dims = mask.dim() if isinstance(mask, Tensor) else 0
    return Scope(
        type(model).__name__,
        boundaries,
        mask if dims == 2 else None,
        outer,
        shape=(tokens.shape[0], tokens.shape[1]) if isinstance(tokens, Tensor) and tokens.dim() > 1 else None,
        sliced=boundaries.shard is None and is_presharded(getattr(model.config, "_attn_implementation", None)),
        dense_mask=dims == 4,
        record=record_of(arguments),
    )


def shard_of(scope: Scope, arguments: dict[str, Any]) -> Shard:
    """This rank's part of the batch, which is all of it if the batch is not sharded."""
    return scope.boundaries.shard or Shard.whole(_documents_of(scope, arguments))


def _documents_of(scope: Scope, arguments: dict[str, Any]) -> Documents:
    """The documents of an unsharded batch."""
    batch = {name: arguments.get(name) for name in ("input_ids", "inputs_embeds")}
    boundaries = {"position_ids": scope.boundaries.positions, "cu_seq_lens_q": scope.boundaries.q_offsets}
    return read_documents(batch | boundaries | {"attention_mask": scope.padding})
