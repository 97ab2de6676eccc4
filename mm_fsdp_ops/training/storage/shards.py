"""Moves rows between a lazy tensor and the ranks' shards of a weight."""

from __future__ import annotations

import functools

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from mm_fsdp_ops.training.storage.lazy import Lazy


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward pass leaves weights gathered, and their modules then hold other objects."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _place(weight: DTensor) -> list[slice]:
    """Where this rank's shard lies in the whole."""
    sizes, offsets = compute_local_shape_and_global_offset(weight.shape, weight.device_mesh, weight.placements)
    return [slice(offset, offset + size) for size, offset in zip(sizes, offsets, strict=True)]


@torch.no_grad()
def fill(weight: DTensor, values: Lazy) -> None:
    """Read this rank's rows into its shard."""
    (rows, *others), local = _place(weight), weight.to_local()
    for first, block in values.blocks(rows.start, rows.stop):
        mine = block[(slice(None), *others)]
        if not local.is_cpu:  # The block may lie in the mapped file. On some drivers, a copy from there never ends.
            mine = mine.clone()
        local[first - rows.start :][: len(block)].copy_(mine)


def whole(weight: Tensor) -> Tensor:
    """The weight with all of its shards. Every rank must read the same rows of it, in the same order."""
    if not weight.dim():
        return (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach().cpu()
    return Lazy.of(weight.shape, weight.dtype, functools.partial(_gathered, weight.detach()))


def _gathered(weight: Tensor, start: int, stop: int) -> Tensor:
    if not isinstance(weight, DTensor):
        return weight[start:stop].cpu()
    (rows, *others), mesh = _place(weight), weight.device_mesh
    block = torch.zeros(stop - start, *weight.shape[1:], dtype=weight.dtype, device=mesh.device_type)
    if (low := max(start, rows.start)) < (high := min(stop, rows.stop)):
        block[(slice(low - start, high - start), *others)] = weight.to_local()[low - rows.start : high - rows.start]
    for dim, placement in enumerate(weight.placements):
        if not placement.is_replicate():  # Each byte is 0 on all ranks but one, so their sum is exact.
            dist.all_reduce(block.view(torch.int8), group=mesh.get_group(dim))
    return block.cpu()
