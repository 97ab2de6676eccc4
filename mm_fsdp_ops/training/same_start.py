"""Gives all ranks the same weights before they are sharded.

Each rank keeps its own rows of its own copy. If the copies differed, as a new head or an adapter does under different
seeds, a weight would be a mixture, and its replicas under HSDP would never agree.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed.agreement import of_every_rank
from mm_fsdp_ops.distributed.state import ParallelState


def start_from_rank_zero(model: nn.Module, state: ParallelState) -> None:
    """Only the weights that differ are sent. Buffers stay each rank's own. Every rank calls this."""
    weights = [weight.detach() for weight in model.parameters() if type(weight) is nn.Parameter and not weight.is_meta]
    if state.world_group.size() == 1 or dist.get_backend(state.world_group) == "fake":
        return
    if len(set(of_every_rank(tuple(weight.numel() for weight in weights)))) > 1:
        raise InputError("The ranks have built models of different sizes. Give all of them the same files and code.")
    checksums = of_every_rank([_checksum(weight) for weight in weights])
    for weight, *of_each_rank in zip(weights, *checksums, strict=True):
        if len(set(of_each_rank)) > 1:
            take_from_rank_zero(weight, state)


def take_from_rank_zero(values: Tensor, state: ParallelState) -> None:
    first = values.to(state.device).contiguous()
    dist.broadcast(first, 0, state.world_group)
    values.copy_(first)


def _checksum(weight: Tensor) -> int:
    """The sum of its bits as integers, which does not depend on the order of the terms."""
    dtype = torch.int32 if weight.nbytes % 4 == 0 and weight.storage_offset() == 0 else torch.uint8
    if not weight.numel():
        return 0
    pieces = weight.contiguous().view(-1).view(dtype).split(2**22)  # The sum makes an int64 copy of its input.
    return int(sum(piece.sum(dtype=torch.int64) for piece in pieces))
