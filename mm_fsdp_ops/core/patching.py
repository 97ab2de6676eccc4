"""Named, reversible changes to other libraries. This module knows none of those libraries."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mm_fsdp_ops.core.errors import PatchError
from mm_fsdp_ops.core.log import logger

ABSENT: Any = object()


def locate(path: str) -> Any:
    """Return the object at `package.module:Name.attribute`, or say which part of it is missing."""
    module, _, attributes = path.partition(":")
    try:
        found = importlib.import_module(module)
        for attribute in filter(None, attributes.split(".")):
            found = getattr(found, attribute)
    except (ImportError, AttributeError) as error:
        raise PatchError(
            f"The patch target {path} is missing ({error}). Install a supported release of {module.split('.')[0]}."
        ) from error
    return found


def subclasses_of(parent: Any) -> list[Any]:
    """Every class that derives from it, however indirectly, each once."""
    found = [each for child in parent.__subclasses__() for each in (child, *subclasses_of(child))]
    return list(dict.fromkeys(found))


def names_used_by(function: Any) -> tuple[str, ...]:
    """The globals and attributes that a function's code names, under any decorators. A built-in function has none."""
    function = inspect.unwrap(function)
    return function.__code__.co_names if inspect.isfunction(function) else ()


@dataclass
class _Edit:
    """One replaced attribute or dictionary entry."""

    owner: Any
    name: str
    label: str
    installed: Any
    watched: bool
    original: Any = field(init=False)

    def __post_init__(self) -> None:
        self.original = self.read()
        self.write(self.installed)

    def read(self) -> Any:
        # vars() and not getattr(): undoing must not copy an inherited attribute into a subclass.
        entries = self.owner if isinstance(self.owner, MutableMapping) else vars(self.owner)
        return entries.get(self.name, ABSENT)

    def in_effect(self) -> bool:
        return inspect.unwrap(self.read(), stop=lambda value: value is self.installed) is self.installed

    def write(self, value: Any) -> None:
        if isinstance(self.owner, MutableMapping):
            if value is ABSENT:
                del self.owner[self.name]
            else:
                self.owner[self.name] = value
        elif value is ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)


class Editor:
    """Makes one patch's changes and remembers them. The patch may keep it to make more changes later."""

    def __init__(self) -> None:
        self._edits: list[_Edit] = []
        self.active = True

    def set(self, owner: Any, name: Any, value: Any, label: str | None = None, watched: bool = True) -> None:
        """Set an attribute or, if `owner` is a dictionary, an entry.

        A target that is not `watched` may be replaced by others, because the patch will set it again.
        """
        label = label or f"{getattr(owner, '__name__', 'entry')}.{name}"
        self._edits.append(_Edit(owner, name, label, value, watched))

    def wrap(self, path: str, wrapper: Callable[[Any], Any]) -> None:
        """Replace `package.module:Class.attribute`, which must exist, with `wrapper(current value)`."""
        current = locate(path)
        module, _, attributes = path.partition(":")
        owner, _, name = attributes.rpartition(".")
        self.set(locate(f"{module}:{owner}"), name, wrapper(current), path)

    def replaced(self) -> tuple[str, ...]:
        """The targets that hold neither what was put there nor a wrapper of it."""
        return tuple(edit.label for edit in self._edits if edit.watched and not edit.in_effect())

    def undo(self) -> None:
        self.active = False
        while self._edits:
            edit = self._edits.pop()
            if edit.read() is edit.installed:
                edit.write(edit.original)
            elif edit.watched:
                logger.warning("Another library replaced %s after mm_fsdp_ops did; its value is kept.", edit.label)


@dataclass(frozen=True)
class Patch:
    """`install` makes every change through the editor. Two patches of one name must have equal `settings`."""

    name: str
    install: Callable[[Editor], None]
    requires: tuple[str, ...] = ()
    """Undoing one of these patches undoes this one too."""
    settings: object = None


class PatchStatus(NamedTuple):
    name: str
    settings: object
    replaced: tuple[str, ...]
    """The targets that another library has overwritten since. Empty while the patch is whole."""


class PatchHandle:
    """Undoes the patches that one call applied. A repeated call applies none, so its handle undoes none."""

    def __init__(self, manager: PatchManager, editors: dict[str, Editor]) -> None:
        self._manager = manager
        self._editors = editors

    def undo(self) -> None:
        """Restore what this call changed. Calling it again does nothing."""
        self._manager.undo(name for name, editor in self._editors.items() if editor.active)

    def __enter__(self) -> PatchHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


class PatchManager:
    def __init__(self) -> None:
        self._applied: dict[str, tuple[Patch, Editor]] = {}

    def apply(self, patches: Iterable[Patch]) -> PatchHandle:
        """Apply every patch that is not active yet, in the order given. If one fails, none stays."""
        pending = [patch for patch in patches if not self._is_active(patch)]
        editors: dict[str, Editor] = {}
        handle = PatchHandle(self, editors)
        try:
            for patch in pending:
                editors[patch.name] = Editor()
                self._applied[patch.name] = patch, editors[patch.name]
                patch.install(editors[patch.name])
        except BaseException:
            handle.undo()
            raise
        return handle

    def undo(self, names: Iterable[str]) -> None:
        """Undo these patches and those that depend on them, last applied first."""
        doomed = set(names)
        for name, (patch, _) in self._applied.items():
            if doomed.intersection(patch.requires):
                doomed.add(name)
        for name in reversed(list(self._applied)):
            if name in doomed:
                self._applied.pop(name)[1].undo()

    def status(self) -> list[PatchStatus]:
        return [PatchStatus(name, patch.settings, editor.replaced()) for name, (patch, editor) in self._applied.items()]

    def _is_active(self, patch: Patch) -> bool:
        if patch.name not in self._applied:
            return False
        active, editor = self._applied[patch.name]
        if active.settings != patch.settings:
            raise PatchError(
                f"The patch '{patch.name}' is active with {active.settings}, and cannot also apply with "
                f"{patch.settings}. Call undo() on the first handle before changing settings."
            )
        if replaced := editor.replaced():
            raise PatchError(
                f"Another library replaced {', '.join(replaced)} after the patch '{patch.name}' was applied. "
                "Call undo() on the first handle, then apply this patch after the other library's."
            )
        return True


MANAGER = PatchManager()


def patch_status() -> list[PatchStatus]:
    """List the active patches, in the order in which they were applied.

    Returns:
        A named tuple for each patch, with its `name`, its `settings`, and under `replaced` the targets that another
        library has overwritten since. `replaced` is empty while the patch is whole. With no patch, the list is empty.
    """
    return MANAGER.status()
