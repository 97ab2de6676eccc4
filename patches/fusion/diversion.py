"""Reaches a function that a layer calls by its global name, for some layers alone.

A wrapper takes the function's place while any fused model needs it. The wrapper passes every call on, except those that
a fused layer makes, so other models and other threads run the stock function.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from mm_fsdp_ops.core.patching import Editor

Handlers = dict["Diversion", Callable[..., Any]]
_handlers: ContextVar[Handlers | None] = ContextVar("mm_fsdp_ops.handlers", default=None)
_diversions: dict[tuple[int, object], Diversion] = {}


class Diversion:
    """A context in which the wrapper is installed. Several models may enter it, and leave in any order."""

    def __init__(self, namespace: dict[str, Any], name: str, stock: Callable[..., Any]) -> None:
        @functools.wraps(stock, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            handlers = None if torch.compiler.is_compiling() else _handlers.get()
            function = handlers.get(self, stock) if handlers else stock
            return function(*args, **kwargs)

        self.stock, self.wrapper = stock, wrapper
        self._namespace, self._name, self._editor, self._users = namespace, name, Editor(), 0

    def __enter__(self) -> None:
        self._users += 1
        if self._namespace.get(self._name) is not self.wrapper:
            self._editor.set(self._namespace, self._name, self.wrapper, watched=False)

    def __exit__(self, *exception: object) -> None:
        self._users -= 1
        if not self._users:
            self._editor.undo()


def diversion_of(namespace: dict[str, Any], name: str) -> Diversion:
    """The one diversion for the function that has this name now."""
    function = namespace[name]
    if isinstance(function, nn.Module):
        # The `kernels` package turns the function into a module, and needs that under its name to unpickle a model.
        namespace, name, function = vars(function), "forward", function.forward
    place = id(namespace)
    if (place, function) not in _diversions:
        diversion = Diversion(namespace, name, function)
        _diversions[place, function] = _diversions[place, diversion.wrapper] = diversion
    return _diversions[place, function]


def run_diverted(handlers: Handlers, module: nn.Module, stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a module's stock forward, and give its calls of the diverted functions to `handlers`."""
    token = _handlers.set(handlers)
    try:
        return stock(*args, **kwargs)
    finally:
        _handlers.reset(token)
