"""Gives one module another forward. Its class, its names, its weights and its hooks stay as they are."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from mm_fsdp_ops.core.errors import UnsupportedError

Fused = Callable[..., Any]
"""Takes the module, its stock forward, and the arguments of the call."""
UNITS = FSDPModule, FullyShardedDataParallel
"""Modules that gather their weights for each call, and may free them as soon as they return."""
REPLICATE = "_replicate_for_data_parallel"
"""The method by which `nn.DataParallel` copies each module. torch has no public hook there."""
_MARK = "mm_fsdp_ops_swap"


class Finding(NamedTuple):
    """What can be done with one module."""

    text: str
    """Its form, or why it is left alone."""
    fused: Fused | None = None
    when_compiling: bool = False
    """False leaves the stock code to `torch.compile`, which fuses it itself."""
    contexts: tuple[AbstractContextManager[Any], ...] = ()
    """What has to be entered for as long as the module is fused."""


BY_LIGER = Finding("Liger has fused it")


class Swap:
    """The new forward is a bound method, as accelerate and TRL expect, so a deep copy of the module keeps it."""

    def __init__(
        self, module: nn.Module, fused: Fused, when_compiling: bool = False, ops: Collection[str] = ()
    ) -> None:
        self._module = weakref.ref(module)  # A deep copy shares this object, and must not keep the original alive.
        self.active = True
        self.ops = ops
        """The names in `fuse_model` of what this swap fuses."""
        self.fused: Any = fused
        self.earlier = earlier = vars(module).get("forward")
        is_method = isinstance(earlier, MethodType) and earlier.__self__ is module
        unbound = earlier.__func__ if earlier and is_method else None
        swap = self

        @functools.wraps(unbound or type(module).forward)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            # No bound method, since after a graph break torch.compile would look it up by name, and find this one.
            stock = earlier if earlier and not unbound else functools.partial(unbound or type(self).forward, self)
            if not swap.active or (torch.compiler.is_compiling() and not when_compiling):
                return stock(*args, **kwargs)
            return swap.fused(self, stock, *args, **kwargs)

        self.function = forward
        setattr(forward, _MARK, self)  # A wrapper that is made with functools.wraps carries it on.
        vars(module)["forward"] = MethodType(forward, module)
        vars(module)[REPLICATE] = functools.partial(_refusing_replica, module)
        _hide_from_hub_kernels(type(module))

    def undo(self) -> None:
        """If another library has wrapped the forward since, ours stays inside it and only passes calls on."""
        self.active = False
        self.fused = None  # It may hold activations, which this object's cycle would keep until a collection.
        module = self._module()
        if module is None:
            return
        attributes = vars(module)
        if getattr(attributes.get("forward"), "__func__", None) is self.function:
            del attributes["forward"]
            if self.earlier is not None:
                attributes["forward"] = self.earlier
        if not is_fused(module):
            attributes.pop(REPLICATE, None)


def _hide_from_hub_kernels(cls: Any) -> None:
    """transformers has the `kernels` package choose forwards anew at each change between `train()` and `eval()`.

    That would drop ours. The package skips a module that fails its class's condition, so a swapped one is made to.
    """
    condition = getattr(cls, "kernel_condition", None)
    if condition is not None and getattr(condition, "func", None) is not _unless_fused:
        cls.kernel_condition = staticmethod(functools.partial(_unless_fused, condition))


def _unless_fused(condition: Callable[[nn.Module], bool], module: nn.Module) -> bool:
    return not is_fused(module) and condition(module)


@contextmanager
def swapped(module: nn.Module, fused: Fused) -> Iterator[None]:
    swap = Swap(module, fused, when_compiling=True)
    try:
        yield
    finally:
        swap.undo()


def is_fused(module: nn.Module) -> bool:
    swap = getattr(vars(module).get("forward"), _MARK, None)
    return swap is not None and swap.active


def fused_ops(model: nn.Module) -> set[str]:
    """What is fused anywhere in the model."""
    return {op for module in model.modules() if is_fused(module) for op in getattr(module.forward, _MARK).ops}


def refuse_shallow_copy(model: nn.Module, args: Any) -> None:
    """A forward pre-hook. The fused forwards of a copy by `copy.copy` are still bound to the original's modules."""
    if torch.compiler.is_compiling():
        return
    for module in model.modules():
        forward = vars(module).get("forward")
        if forward is _refuse_copy or (is_fused(module) and getattr(forward, "__self__", module) is not module):
            _refuse_copy()
        if is_fused(module):  # One tells for all.
            return


def _refusing_replica(module: nn.Module) -> nn.Module:
    """The model's hook would miss a replica of one part, and a replica whose `forward` PEFT calls directly."""
    replica = getattr(type(module), REPLICATE)(module)
    replica.forward = _refuse_copy
    return replica


def _refuse_copy(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        "This is a shallow copy of a fused model, as nn.DataParallel makes, and would run the original's weights. "
        "Use copy.deepcopy, or DistributedDataParallel."
    )


def has_foreign_forward(module: nn.Module) -> bool:
    return foreign_forward(module) is not None


def foreign_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The forward that someone else has given this one module, if any."""
    forward = vars(module).get("forward")
    while (swap := getattr(forward, _MARK, None)) and swap.function is getattr(forward, "__func__", None):
        forward = swap.earlier
    # Unpickling turns a swapped forward into the class's own.
    return None if forward == MethodType(type(module).forward, module) else forward
