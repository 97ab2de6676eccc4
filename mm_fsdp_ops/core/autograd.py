"""What torch's autograd engine is doing on this thread."""

from collections.abc import Callable

import torch


def in_backward_pass() -> bool:
    """Also while a checkpoint recomputes a forward pass."""
    return torch._C._current_graph_task_id() != -1


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Call this inside a backward pass. Callbacks run in the order in which they were given."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
