"""Moves rows between a lazy tensor and the ranks' shards of a weight."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from mm_fsdp_ops.training.storage.lazy import Lazy


def _shard_slices(weight: DTensor) -> list[slice]:
    """Where this rank's shard lies in the whole weight. torch has no public call for it."""
    sizes, offsets = compute_local_shape_and_global_offset(weight.shape, weight.device_mesh, weight.placements)
    return [slice(offset, offset + size) for size, offset in zip(sizes, offsets, strict=True)]


@torch.no_grad()
def fill(weight: DTensor, values: Lazy) -> None:
    """Read this rank's rows into its shard."""
    rows, *others = _shard_slices(weight)
    local = weight.to_local()
    for first, block in values.blocks(rows.start, rows.stop):
        own = block[(slice(None), *others)]
        if not local.is_cpu:  # The block may lie in the mapped file. On some drivers, a copy from there never ends.
            own = own.clone()
        local[first - rows.start :][: len(block)].copy_(own)


def copy_own_rows(weight: Tensor, start: int, block: Tensor) -> None:
    """`block` stands for the rows of the whole weight from `start` on. Fill the part of it that this rank holds."""
    if not isinstance(weight, DTensor) or not weight.dim():
        local = weight.to_local() if isinstance(weight, DTensor) else weight
        block.copy_(torch.atleast_1d(local)[start : start + len(block)])
        return
    rows, *others = _shard_slices(weight)
    low, high = max(start, rows.start), min(start + len(block), rows.stop)
    if low < high:
        block[(slice(low - start, high - start), *others)] = weight.to_local()[low - rows.start : high - rows.start]
