"""Puts the ranks' per-token results back in the shape of the batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed.collectives import all_to_all
from mm_fsdp_ops.sequence.record import shard_in
from mm_fsdp_ops.sequence.selection import among_zeros


def gather_sequence(tensor: Tensor, local_batch: Mapping[str, Any]) -> Tensor:
    """Bring a per-token result back to the batch's order and shape, on every rank. Differentiable.

    Every rank of a context-parallel group calls this. If all of them then compute the same loss, the gradients
    averaged over the ranks are those of one process.

    Args:
        tensor: This rank's result, shaped like its `input_ids` in the first two dimensions.
        local_batch: The dictionary that `shard_batch` returned.

    Returns:
        `[rows, tokens, ...]`, with zeros on padding.

    Raises:
        InputError: If `tensor` does not have this rank's number of tokens.
    """
    shard = shard_in(local_batch)
    if shard is None:
        mask = local_batch.get("attention_mask")
        if mask is None or mask.shape != tensor.shape[:2]:
            return tensor
        return tensor.masked_fill((mask == 0).view(*mask.shape, *[1] * (tensor.dim() - 2)), 0)
    if tensor.shape[:2] != (1, max(shard.count, 1)):
        raise InputError(
            f"The tensor is {tuple(tensor.shape)}, but this rank's shard is 1 x {max(shard.count, 1)} tokens. "
            "Pass a result of this batch, with its tokens in dimension 1."
        )
    assert shard.group is not None
    counts, rest = [len(tokens) for tokens in shard.held], tensor.shape[2:]
    # Uneven all-gathers exist on no backend but NCCL; uneven all-to-alls exist on all three.
    copies = tensor[:, : shard.count].expand(len(counts), -1, *rest).flatten(0, 1)
    gathered = all_to_all(copies, [shard.count] * len(counts), counts, shard.group)
    index = sent_to(tensor.device, shard.kept[np.concatenate(shard.held)])
    return among_zeros(gathered, index, shard.shape[0] * shard.shape[1]).unflatten(0, shard.shape)
