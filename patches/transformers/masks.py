"""The mask function: reads what transformers would have drawn as a dense mask, and builds none."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.distributed.agreement import of_every_rank
from mm_fsdp_ops.ops.attention.layer_mask import LayerMask
from mm_fsdp_ops.ops.attention.overlay import Overlay
from mm_fsdp_ops.patches.transformers.mask_patterns import Pattern, pattern_of, ranges_of
from mm_fsdp_ops.patches.transformers.names import VEOMNI_NAMES, is_ours, is_presharded
from mm_fsdp_ops.sequence.cpu_copies import queue_for_copy, values_on_cpu
from mm_fsdp_ops.sequence.scope import SCOPE, Scope


@torch.compiler.disable
def layer_mask(
    *, batch_size: int, kv_length: int, kv_offset: int = 0, attention_mask: Any = None, **kwargs: Any
) -> LayerMask | Tensor | None:
    name = getattr(kwargs.get("config"), "_attn_implementation", None)
    if name is not None and not is_ours(name):
        if name in VEOMNI_NAMES:  # VeOmni registers no mask function.
            return None
        warn_once(f"Another library has taken over {name}, and gets transformers' own masks. See patch_status().")
        return masking_utils.flash_attention_mask(
            batch_size=batch_size, kv_length=kv_length, kv_offset=kv_offset, attention_mask=attention_mask, **kwargs
        )
    if isinstance(attention_mask, LayerMask):  # generate() prepared it, for a static cache.
        return attention_mask
    scope = SCOPE.get()
    shard = scope and scope.boundaries.shard
    sliced = is_presharded(name)  # Then the whole sequence may be of any length.
    reach = shard.shape[1] if shard else math.inf if sliced else kv_length + kv_offset
    pattern = pattern_of(kwargs.get("mask_function", masking_utils.causal_mask_function))
    if pattern is not None and pattern.chunk is not None and reach <= pattern.chunk:
        pattern = pattern._replace(chunk=None)

    overlay = None
    if pattern is not None and (pattern.groups is not None or pattern.chunk):
        has_cached_keys = bool(kv_offset) or _q_length(kwargs) != kv_length
        overlay = None if has_cached_keys or sliced else _overlay_of(pattern, attention_mask, scope)
        if overlay is None:
            pattern = None
        elif not overlay.chunk and not len(overlay.groups):
            overlay = None
    if pattern is None:
        if scope and (shard or sliced or scope.is_packed(batch_size)):
            raise UnsupportedError(
                f"{scope.model} lays a pattern of its own over the attention mask, which cannot be combined with "
                "packing or context parallelism. Pass one unsharded document in each row."
            )
        kwargs.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return masking_utils.sdpa_mask(
            batch_size=batch_size, kv_length=kv_length, kv_offset=kv_offset, attention_mask=attention_mask, **kwargs
        )
    filled = _filled(kv_length, kv_offset, kwargs) if pattern.band.right == 0 else None
    queue_for_copy(attention_mask)
    return LayerMask(pattern.band, attention_mask, kv_offset, filled, scope.boundaries if scope else None, overlay)


def _overlay_of(pattern: Pattern, padding: Tensor | None, scope: Scope | None) -> Overlay | None:
    """None if the groups are no ranges of tokens, or if those of the whole batch are not known."""
    if pattern.groups is None:
        return Overlay(chunk=pattern.chunk)
    groups = values_on_cpu(pattern.groups)
    if padding is not None and padding.shape == groups.shape:
        groups = np.where(values_on_cpu(padding), groups, -1)
    if scope is not None and scope.encodes_media:
        scope.groups = groups.ravel()
        return Overlay()  # No layer will run.

    # The model has numbered the tokens that it got, which may join two samples, or cut an image at the shard's edge.
    shard = scope.boundaries.shard if scope else None
    by_sample = next((each.groups for each in scope.and_outer() if each.groups is not None), None) if scope else None
    if shard is not None:
        whole = np.full(shard.shape[0] * shard.shape[1], -1) if by_sample is None else by_sample
        agrees = np.array_equal(groups.ravel() < 0, whole[shard.own_tokens] < 0)
        if not all(of_every_rank(agrees, shard.group) if shard.group else [agrees]):
            return None
        groups = whole.reshape(shard.shape)
    elif by_sample is not None:
        if not np.array_equal(groups.ravel() < 0, by_sample < 0):
            return None
        groups = by_sample.reshape(groups.shape)
    ranges = ranges_of(groups)
    return None if ranges is None else Overlay(ranges, pattern.passes_window)


def _q_length(arguments: dict[str, Any]) -> int:
    """transformers 4 has `cache_position` in place of `q_length` and `q_offset`."""
    return arguments["q_length"] if "q_length" in arguments else len(arguments["cache_position"])


def _filled(kv_length: int, kv_offset: int, arguments: dict[str, Any]) -> int | None:
    """How many keys are written, if not all. The rest of a static cache is zeros that no mask need mention."""
    positions, q_length = arguments.get("cache_position"), _q_length(arguments)
    if q_length == kv_length:
        return None
    q_offset = arguments.get("q_offset", 0) if positions is None else positions[0]
    filled = int(q_offset) + q_length - kv_offset
    return filled if filled < kv_length else None
