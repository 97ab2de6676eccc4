"""Names the parts of a step, for torch's profiler and for `StepMeter`. With neither at work, this costs nothing."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ParamSpec, Protocol, TypeVar

import torch

ATTENTION, RECURRENCE, TOWER, LOSS = "attention", "recurrence", "tower", "loss"
BATCH, EXCHANGE = "shard_batch", "exchange"
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_NOTHING = nullcontext()


class Listener(Protocol):
    def enter(self, name: str) -> None: ...

    def leave(self, name: str) -> None: ...


listeners: list[weakref.ref[Listener]] = []


def named(name: str) -> AbstractContextManager[None]:
    """The profiler shows it as `mm_fsdp_ops::NAME`."""
    if torch.compiler.is_compiling() or not (listeners or torch.autograd._profiler_enabled()):
        return _NOTHING
    return _recorded(name)


def in_range(name: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with named(name):
                return function(*args, **kwargs)

        return run

    return decorate


@contextmanager
def _recorded(name: str) -> Iterator[None]:
    alive = [listener for reference in listeners if (listener := reference()) is not None]
    for listener in alive:
        listener.enter(name)
    try:
        with torch.profiler.record_function(f"mm_fsdp_ops::{name}") if torch.autograd._profiler_enabled() else _NOTHING:
            yield
    finally:
        for listener in alive:
            listener.leave(name)
