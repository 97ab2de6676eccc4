"""torch's collectives, in the one form that serves every supported release."""

from __future__ import annotations

import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor

reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor  # Renamed in torch 2.13.


def all_to_all(x: Tensor, outgoing: list[int], incoming: list[int], group: dist.ProcessGroup) -> Tensor:
    """Send `outgoing[r]` rows of `x` to each rank `r`, and return the `incoming[r]` rows of each. Differentiable."""
    received = all_to_all_single_autograd(x.contiguous(), incoming, outgoing, group)
    return received.wait() if hasattr(received, "wait") else wait_tensor(received)
