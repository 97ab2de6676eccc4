"""Where a model family plugs in. docs/adding-a-family.md walks through it."""

from __future__ import annotations

import importlib.util
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from mm_fsdp_ops.core.errors import PatchError
from mm_fsdp_ops.core.patching import Editor, Patch
from mm_fsdp_ops.sequence.documents import Documents, read_documents
from mm_fsdp_ops.sequence.scope import Scope

Hook = Callable[[Any, Scope, dict[str, Any]], AbstractContextManager[dict[str, Any]]]
"""Runs round a model's forward. Given the model, its scope and its arguments, it yields the arguments to change."""

CACHE_KEYS = ("past_key_values", "cache")
VISION_HOOKS: dict[type, Hook] = {}
RECURRENT_HOOKS: dict[type, Hook] = {}
"""By model class. A model with one may be packed and sharded although it has a tower, or recurrent layers."""


def hook_of(model: object, hooks: Mapping[type, Hook]) -> Hook | None:
    return next((hooks[parent] for parent in type(model).__mro__ if parent in hooks), None)


class Family(NamedTuple):
    name: str
    """Its folder in `transformers.models`."""
    prefix: str
    """Of its class names."""

    @property
    def module(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"

    def path(self, suffix: str) -> str:
        return f"{self.module}:{self.prefix}{suffix}"

    def patch(self, kind: str, install: Callable[[Editor, Family], None]) -> list[Patch]:
        """No patch if this transformers has no such family."""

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
    if missing := [name for name in names.split() if name not in inspect.signature(function).parameters]:
        raise PatchError(f"The patch target {path} has no argument {missing[0]}. Install a supported transformers.")


def documents_of(scope: Scope, arguments: dict[str, Any]) -> Documents:
    """Of an unsharded batch."""
    batch = {name: arguments.get(name) for name in ("input_ids", "inputs_embeds")}
    facts = {"position_ids": scope.facts.positions, "cu_seq_lens_q": scope.facts.q_offsets}
    return read_documents(batch | facts | {"attention_mask": scope.padding})


def tokens_of(arguments: dict[str, Any]) -> Tensor | None:
    return arguments["input_ids"] if arguments.get("input_ids") is not None else arguments.get("inputs_embeds")
