"""What torch's autograd engine is doing on this thread."""

import torch


def in_backward_pass() -> bool:
    """Also while a checkpoint recomputes a forward pass."""
    return torch._C._current_graph_task_id() != -1
