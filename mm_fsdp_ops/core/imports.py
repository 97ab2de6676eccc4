"""Runs code once another module has been imported, without importing that module."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OWN_PACKAGE = __name__.partition(".")[0]


def after_import(name: str, action: Callable[[], object]) -> None:
    """Call `action` once the module `name` is whole: now, or before the statement that imports it returns."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """A finder that finds nothing by itself.

    The action imports from this package. So if a module of this package is the importer, the action waits for that
    module too.
    """

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action
        self._being_found: set[str] = set()
        self._open_imports = 0

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_watched = name == self._name or name.startswith(f"{_OWN_PACKAGE}.")
        if not is_watched or name in self._being_found:
            return None
        self._being_found.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._being_found.remove(name)
        if spec is not None and spec.loader is not None:
            self._watch(spec.loader)
        return spec

    def _watch(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            self._open_imports += 1
            try:
                execute(module)
            finally:
                self._open_imports -= 1
            if not self._open_imports and self._name in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action()

        loader.exec_module = exec_module
