"""torch's collectives, in the one form that serves every supported release."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.core import ranges

# torch 2.13 has renamed these two.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class _AllToAll(torch.autograd.Function):
    """torch 2.7's own differentiable form fails under inference mode, and gives a wrong second derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, outgoing: list[int], incoming: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.reverse = incoming, outgoing, group
        received = x.new_empty(sum(incoming), *x.shape[1:])
        with ranges.named(ranges.EXCHANGE):
            dist.all_to_all_single(received, x.contiguous(), incoming, outgoing, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _AllToAll.apply(grad, *ctx.reverse), None, None, None


def all_to_all(x: Tensor, outgoing: list[int], incoming: list[int], group: dist.ProcessGroup) -> Tensor:
    """Send `outgoing[r]` rows of `x` to each rank `r`, and return the `incoming[r]` rows of each. Differentiable."""
    return _AllToAll.apply(x, outgoing, incoming, group)
