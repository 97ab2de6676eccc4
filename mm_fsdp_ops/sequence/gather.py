"""Differentiable exchanges of per-token tensors within a context-parallel group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.sequence.scope import SHARD_KEY
from mm_fsdp_ops.sequence.shard import Shard


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, outgoing: list[int], incoming: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.reverse = incoming, outgoing, group
        received = x.new_empty(sum(incoming), *x.shape[1:])
        dist.all_to_all_single(received, x.contiguous(), incoming, outgoing, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _AllToAll.apply(grad, *ctx.reverse), None, None, None


def all_to_all(x: Tensor, outgoing: list[int], incoming: list[int], group: dist.ProcessGroup) -> Tensor:
    """Splits count along dimension 0."""
    return _AllToAll.apply(x, outgoing, incoming, group)


def gather_sequence(tensor: Tensor, local_batch: Mapping[str, Any]) -> Tensor:
    """Bring per-token results, `[1, shard tokens, ...]`, back to `[rows, tokens, ...]` in the original order.

    Every rank of the group calls this, with the dictionary that `shard_batch` returned. Padding comes back as zeros.
    If all of them then compute the same loss, the gradients averaged over the ranks are the one-process gradients.
    """
    shard: Shard | None = local_batch.get(SHARD_KEY)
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
    state, rest = shard.state, tensor.shape[2:]
    counts = [shard.plan.token_counts[rank] for rank in state.cp_order]
    # Uneven all-gathers exist on no backend but NCCL; uneven all-to-alls exist on all three.
    copies = tensor[:, : shard.count].expand(state.cp_size, -1, *rest).flatten(0, 1)
    gathered = all_to_all(copies, [shard.count] * state.cp_size, counts, state.cp_group)
    index = torch.cat([shard.tokens_of(rank) for rank in state.cp_order]).to(tensor.device)
    whole = tensor.new_zeros(shard.shape[0] * shard.shape[1], *rest).index_copy(0, index, gathered)
    return whole.unflatten(0, shard.shape)
