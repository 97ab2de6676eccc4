"""Puts the ranks' per-token results back in the shape of the batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed.collectives import all_to_all
from mm_fsdp_ops.sequence.documents import IGNORED, Documents
from mm_fsdp_ops.sequence.fetch import copies_of
from mm_fsdp_ops.sequence.record import RECORD_KEY, shard_in
from mm_fsdp_ops.sequence.selection import among_zeros
from mm_fsdp_ops.sequence.shard import Shard


def gather_sequence(tensor: Tensor, local_batch: Mapping[str, Any], *, of_targets: bool | None = None) -> Tensor:
    """Bring a per-token result back to the batch's order and shape, on every rank. Differentiable.

    Every rank of a context-parallel group calls this. If all of them then compute the same loss, the gradients
    averaged over the ranks are those of one process.

    Args:
        tensor: This rank's result, shaped like its `input_ids` in the first two dimensions.
        local_batch: The dictionary that `shard_batch` returned.
        of_targets: It matters only if documents share a token, and only some of them have a label for it. True gives
            the others a blank, as is right for a log-probability, a loss, a mask or the labels. A blank is 0, False, or
            for integers -100. False gives all the same value, as is right for logits. By default it is True if the
            result is blank at every token that has no target.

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
    if shard.tree is not None and tensor is local_batch.get("shift_weights"):
        raise InputError(
            "shift_weights are sums over a shared token's copies. Gather, then apply the batch's loss_weights."
        )
    gathered, counts = tensor[0, : shard.count], [len(tokens) for tokens in shard.held]
    if shard.group is not None:
        # Uneven all-gathers exist on no backend but NCCL; uneven all-to-alls exist on all three.
        copies = gathered.expand(len(counts), *gathered.shape).flatten(0, 1)
        gathered = all_to_all(copies, [shard.count] * len(counts), counts, shard.group)
    held = np.concatenate(shard.held)
    places = shard.kept[held]
    if shard.tree is not None:
        places, gathered = shard.real, copies_of(gathered, sent_to(tensor.device, held.argsort()[shard.sources]))
        if of_targets is not False:
            gathered = _only_for_targets(gathered, local_batch[RECORD_KEY].documents, shard, bool(of_targets))
    index = sent_to(tensor.device, places)
    return among_zeros(gathered, index, shard.shape[0] * shard.shape[1]).unflatten(0, shard.shape)


def _only_for_targets(results: Tensor, documents: Documents, shard: Shard, is_certain: bool) -> Tensor:
    """A shared token is scored if any of its copies has a target. The copies that have none get a blank back."""
    if documents.targets is None:
        return results
    has_target = documents.targets.cpu().numpy().ravel()[shard.real] != IGNORED
    was_scored = np.bincount(shard.sources, has_target)[shard.sources] > 0
    if np.array_equal(was_scored, has_target):
        return results
    is_dropped = sent_to(results.device, was_scored & ~has_target).view(-1, *[1] * (results.dim() - 1))
    blank = 0 if results.is_floating_point() or results.dtype in (torch.bool, torch.uint8) else IGNORED
    if not is_certain:
        unscored = results.detach().index_select(0, sent_to(results.device, np.flatnonzero(~was_scored)))
        is_dropped = is_dropped & (unscored == blank).all()
    return torch.where(is_dropped, torch.full_like(results, blank), results)
