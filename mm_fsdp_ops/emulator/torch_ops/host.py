"""Tells the host's tensors from the device's, though all are on the CPU, and reports the copies between them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils.weak import WeakIdKeyDictionary

from mm_fsdp_ops.emulator.torch_ops.costs import Cost, Place, caller, sign_graph
from mm_fsdp_ops.emulator.torch_ops.facts import COPY

HOST = torch.device("cpu")
"""The `device` of a host tensor. It equals the emulated device, and is told from it by identity."""
_READS = {"tolist", "numpy", "__array__"}
_MOVES = {"to", "cpu"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Call(NamedTuple):
    """The call of a torch function that is now running."""

    place: Place
    on_host: bool


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    flat = (x for value in values for x in (value if isinstance(value, (list, tuple)) else [value]))
    return [x for x in flat if isinstance(x, Tensor)]


class HostTracker(TorchFunctionMode):
    """Only Python's functions show this: for the dispatcher, a move from the CPU to the CPU is no call at all."""

    def __init__(self, costs: list[Cost]) -> None:
        super().__init__()
        self._costs, self._on_host = costs, WeakIdKeyDictionary()
        self.call: Call | None = None

    def put_on_host(self, tensor: Tensor) -> None:
        self._on_host[tensor] = True

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """torch turns a mode off inside each function that it handles. Some of those call back into Python."""
        outer, self.call = self.call, None
        with ExitStack() as stack:
            stack.callback(setattr, self, "call", outer)
            if self not in _get_current_function_mode_stack():
                stack.enter_context(self)
            yield

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" and getattr(func, "__self__", None) is Tensor.device:
            return HOST if args[0] in self._on_host else func(*args)
        place, inputs = caller(), tensors_in((*args, *kwargs.values()))
        on_host = not place.is_emulator and self._ends_on_host(name, args, kwargs, inputs)
        outer, self.call = self.call, Call(place, on_host)
        try:
            result = func(*args, **kwargs)
            strays = [x for x in inputs if (x in self._on_host) != on_host]
            if name in _MOVES and strays and result is strays[0] and not place.is_emulator:
                result = result.clone()
        finally:
            self.call = outer
        results = tensors_in([result])
        for x in results:
            if on_host and not any(x is given for given in inputs):
                self.put_on_host(x)
            sign_graph(x, place)
        if not place.is_emulator and COPY.applies(**kwargs):
            # An operator takes a host scalar as a number, with no copy.
            copied = [x for x in strays if x.dim() or on_host or name in _MOVES]
            copied += results if name in _FROM_DATA and not on_host and not tensors_in(args[-1:]) else []
            self._costs.extend(Cost("sync", name, x.dtype, *place, COPY.source) for x in copied)
        return result

    def _ends_on_host(self, name: str, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> bool:
        if name in _READS or name == "cpu":
            return True
        device = kwargs.get("device")
        if name == "to" and len(args) > 1 and not isinstance(args[1], torch.dtype):
            device = args[1]
        if name in ("copy_", "__setitem__"):
            device = args[0]
        if isinstance(device, Tensor):
            return device in self._on_host
        if device is not None:
            return device is HOST or device == "cpu"
        return all(x in self._on_host for x in inputs)
