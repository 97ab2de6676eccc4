"""Reads what a mask function of transformers would draw, from the way in which it was put together."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import masking_utils

from mm_fsdp_ops.ops.attention.kernels.interface import Band


class Pattern(NamedTuple):
    band: Band
    groups: Tensor | None = None
    """`[rows, tokens]`: each token's group, or -1. The tokens of a group see each other."""
    passes_window: bool = False
    chunk: int | None = None


def pattern_of(mask_function: Callable[..., Any]) -> Pattern | None:
    """None if it draws anything but a band, or a causal band with groups or with chunks."""
    lefts, rights, chunk, grouped = [], [], None, None
    for name, closure in _factors(mask_function):
        if name == "causal_mask_function":
            rights.append(0)
        elif name == "sliding_window_overlay":
            lefts.append(closure["sliding_window"] - 1)
        elif name == "sliding_window_bidirectional_overlay":
            lefts.append(closure["sliding_window"])
            rights.append(closure["sliding_window"])
        elif name in ("chunked_overlay", "_legacy_chunked_overlay") and chunk is None:
            chunk = closure["chunk_size"]
        elif name == "or_masks" and grouped is None and (grouped := _with_groups(*closure["mask_functions"])):
            continue
        # The packing overlay comes from local positions, so it would cut a shard. Our own boundaries replace it.
        elif name not in ("bidirectional_mask_function", "packed_sequence_mask_function"):
            return None

    band = Band(min(lefts, default=None), min(rights, default=None))
    if grouped is None:
        return Pattern(band, chunk=chunk) if chunk is None or band.right == 0 else None
    if rights or chunk or (lefts and grouped.passes_window):
        return None
    return grouped._replace(band=Band(band.left, 0)) if lefts else grouped


def _with_groups(base: Callable[..., Any], *others: Callable[..., Any]) -> Pattern | None:
    added, plain = [factor for other in others for factor in _factors(other)], pattern_of(base)
    if [name for name, _ in added] != ["blockwise_overlay"] or plain is None:
        return None
    if plain.groups is not None or plain.chunk or plain.band.right != 0:
        return None
    return Pattern(plain.band, added[0][1]["block_sequence_ids"], passes_window=plain.band.left is not None)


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


def ranges_of(groups: np.ndarray) -> np.ndarray | None:
    """From `[rows, tokens]` to each group's start and stop in the flattened batch. None if a group has gaps."""
    flat = np.where(groups < 0, -1, groups + np.arange(len(groups))[:, None] * (groups.max() + 1)).ravel()
    edges = np.flatnonzero(np.diff(flat, prepend=-1, append=-1))
    ranges = np.stack([edges[:-1], edges[1:]], 1)[flat[edges[:-1]] >= 0]
    return ranges if len(np.unique(flat[ranges[:, 0]])) == len(ranges) else None
