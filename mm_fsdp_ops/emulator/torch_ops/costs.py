"""What the emulation reports, and the line of code that it holds responsible."""

import sys
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

_KEY = "mm_fsdp_ops.place"
_PASSED_OVER = "torch.", f"{__package__}."


class Place(NamedTuple):
    module: str
    line: int

    @property
    def is_emulator(self) -> bool:
        """The emulator's code stands for the inside of one device operator, so its own calls cost nothing."""
        return self.module.startswith("mm_fsdp_ops.emulator.")


class Cost(NamedTuple):
    """One call that would be slow on an NPU."""

    kind: Literal["sync", "ai_cpu"]
    operator: str
    dtype: torch.dtype
    module: str
    line: int
    source: str


def caller() -> Place:
    """The nearest line outside torch and this folder."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_PASSED_OVER):
        frame = frame.f_back
    return Place(frame.f_globals.get("__name__", ""), frame.f_lineno)


def sign_graph(result: Tensor, place: Place) -> None:
    """Note the place on the autograd nodes that are new, since no line of Python calls their operators."""
    nodes: list[Any] = [result.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and _KEY not in node.metadata:
            node.metadata[_KEY] = place
            nodes.extend(earlier for earlier, _ in node.next_functions)


def place_in_forward() -> Place | None:
    """The place that made the autograd node which is now running."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else node.metadata.get(_KEY)
