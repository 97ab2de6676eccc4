"""The mask function: reads what transformers would have drawn as a dense mask, and builds none."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.ops.attention.kernels.interface import Band
from mm_fsdp_ops.ops.attention.layer_mask import LayerMask
from mm_fsdp_ops.patches.transformers.names import VEOMNI_NAMES, is_ours, is_presharded
from mm_fsdp_ops.sequence.cpu_copies import queue_for_copy
from mm_fsdp_ops.sequence.scope import SCOPE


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
    band = _band_of(kwargs.get("mask_function", masking_utils.causal_mask_function), reach)
    if band is None:
        if scope and (shard or sliced or scope.is_packed(batch_size)):
            raise UnsupportedError(
                f"{scope.model} lays a pattern of its own over the attention mask (image blocks or chunks, say), which "
                "cannot be combined with packing or context parallelism. Pass one unsharded document in each row."
            )
        kwargs.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return masking_utils.sdpa_mask(
            batch_size=batch_size, kv_length=kv_length, kv_offset=kv_offset, attention_mask=attention_mask, **kwargs
        )
    filled = _filled(kv_length, kv_offset, kwargs) if band.right == 0 else None
    queue_for_copy(attention_mask)
    return LayerMask(band, attention_mask, kv_offset, filled, scope.boundaries if scope else None)


def _filled(kv_length: int, kv_offset: int, arguments: dict[str, Any]) -> int | None:
    """How many keys are written, if not all. The rest of a static cache is zeros that no mask need mention."""
    positions = arguments.get("cache_position")  # transformers 4 has this in place of q_length and q_offset.
    q_length = arguments["q_length"] if "q_length" in arguments else len(arguments["cache_position"])
    if q_length == kv_length:
        return None
    q_offset = arguments.get("q_offset", 0) if positions is None else positions[0]
    filled = int(q_offset) + q_length - kv_offset
    return filled if filled < kv_length else None


def _band_of(mask_function: Callable[..., Any], reach: float) -> Band | None:
    """The band that the function draws over `reach` tokens, or None if it draws anything else."""
    lefts, rights = [], []
    for name, closure in _factors(mask_function):
        if name == "causal_mask_function":
            rights.append(0)
        elif name == "sliding_window_overlay":
            lefts.append(closure["sliding_window"] - 1)
        elif name == "sliding_window_bidirectional_overlay":
            lefts.append(closure["sliding_window"])
            rights.append(closure["sliding_window"])
        elif name in ("chunked_overlay", "_legacy_chunked_overlay") and reach <= closure["chunk_size"]:
            continue
        # The packing overlay comes from local positions, so it would cut a shard. Our own boundaries replace it.
        elif name not in ("bidirectional_mask_function", "packed_sequence_mask_function"):
            return None
    return Band(min(lefts, default=None), min(rights, default=None))


def has_overlay(mask_function: Callable[..., Any]) -> bool:
    """Whether the function draws more than a band or chunks, as the blocks of an image's tokens are."""
    return _band_of(mask_function, reach=0) is None


def _factors(function: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The functions that are AND-ed together, each as its maker's name and the variables that it closed over."""
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        yield "foreign", {}
        return
    name = function.__qualname__.partition(".")[0]
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    closure = dict(zip(function.__code__.co_freevars, cells, strict=True))
    if name == "and_masks":
        for factor in closure["mask_functions"]:
            yield from _factors(factor)
    elif name == "remap_positions_for_packed_sequence":
        yield from _factors(closure["mask_function"])
    else:
        yield name, closure
