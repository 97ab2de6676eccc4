"""Checks a call, routes it and plans its kernel calls. The result is cached for the other layers of the batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops.attention.arguments import HEADS_FIRST, Arguments
from mm_fsdp_ops.ops.attention.blocks import calls_for
from mm_fsdp_ops.ops.attention.dense_mask import Masked, prepare_dense_mask
from mm_fsdp_ops.ops.attention.engine import Attention, Flattened, LocalAttention
from mm_fsdp_ops.ops.attention.geometry import MAX_HOLES, Geometry
from mm_fsdp_ops.ops.attention.kernels.interface import FULL, AttentionSpec, KernelCall, KernelLayout, Scoring, Shortcut
from mm_fsdp_ops.ops.attention.routing import Route, choose_kernel, choose_layout
from mm_fsdp_ops.ops.attention.validation import check_per_score, checked_scoring, checked_spec
from mm_fsdp_ops.sequence.cpu_copies import CpuCopy, checksum_of, cpu_copies, values_of
from mm_fsdp_ops.sequence.selection import Selection

T = TypeVar("T")
Cache = dict[Hashable, Any]
CACHE_ENTRIES = 64


class PreparedAttention(NamedTuple):
    """All that is needed to run a call, but for its tensors."""

    attention: Attention
    scoring: Scoring
    route: Route
    saves_inputs: bool = True
    """False if the tape holds q, k and v in another form."""
    keepable: bool = True
    """False if the tape holds an autograd graph, which selective checkpointing cannot keep."""
    checksum: Tensor | None = None
    """Of the mask, positions and offsets that were read. It is saved for the backward pass, on the CPU."""
    shortcut: Shortcut | None = None
    """Does the same as `attention.forward` on the caller's own tensors, in less Python time."""

    def read_from(self, copies: list[CpuCopy | None]) -> PreparedAttention:
        return self._replace(checksum=torch.tensor(checksum_of(copies), device="cpu"))


def cached(cache: Cache, key: Hashable, build: Callable[[], T]) -> T:
    if (value := cache.get(key)) is None:
        with torch.inference_mode(False):
            value = build()
        if len(cache) >= CACHE_ENTRIES:
            cache.clear()
        cache[key] = value
    return value


def cache_of(copies: list[CpuCopy | None], default: Cache) -> tuple[Cache, Hashable]:
    """Return the cache for what is built from these copies, and a key that stands for them.

    What is built holds index tensors on the device, so it is stored with the first copy and freed with it.
    """
    cache, serials = default, []
    for copy in copies:
        serials.append(copy and copy.serial)
        if copy is not None and cache is default:
            cache = copy.derived
    return cache, tuple(serials)


_without_boundaries: Cache = {}


def prepare_local(arguments: Arguments) -> PreparedAttention:
    """Attention over tensors that this rank holds whole."""
    mask = arguments.mask
    if mask is not None and mask.dim() == 4:
        return _with_dense_mask(arguments, mask)
    copies = cpu_copies(mask, arguments.positions, arguments.q_offsets, arguments.k_offsets)
    cache, serials = cache_of(copies, _without_boundaries)
    key = arguments.cache_key(), serials
    return cache.get(key) or cached(cache, key, lambda: _with_boundaries(arguments, copies))


def _with_boundaries(arguments: Arguments, copies: list[CpuCopy | None]) -> PreparedAttention:
    spec = checked_spec(arguments)
    geometry = _geometry(spec, arguments.first_key, copies)
    scoring, band = checked_scoring(arguments, spec), arguments.band
    unfused = None
    if arguments.bias is not None or geometry.scattered:
        unfused = "position bias" if arguments.bias is not None else f"over {MAX_HOLES} gaps in the padding"
    if arguments.overlay is not None:
        if unfused or spec.q_len != spec.k_len:
            raise UnsupportedError(
                f"Image blocks and chunks cannot be combined with {unfused or 'cached keys'}. Load the model with "
                "attn_implementation='sdpa'."
            )
        geometry = geometry.under(arguments.overlay)
    kernel, gap = choose_kernel(arguments.settings, spec._replace(longest=geometry.longest), unfused)
    padded = geometry.visible is not None
    layout, reason = choose_layout(
        arguments.layout, kernel, packed=geometry.packed, padded=padded, in_bnsd=arguments.ring_in_bnsd
    )
    attention: Attention
    shortcut = None
    if unfused:
        layout = KernelLayout.BNSD
        call = KernelCall(*_all_tokens(spec), layout, FULL, spans=geometry.spans(band))
        attention = LocalAttention(kernel, [call], spec.q_len, spec.k_len)
        if geometry.visible is not None:
            scoring = scoring._replace(mask=torch.from_numpy(geometry.visible).to(spec.device)[:, None, None])
    else:
        calls = calls_for(geometry.blocks(band), band, layout)
        rows, dims = 1 if geometry.dense else spec.batch, (spec.head_dim, spec.value_dim)
        whole = [x.queries.are_all(rows * spec.q_len) and x.keys.are_all(rows * spec.k_len) for x in calls] == [True]
        direct = whole and kernel.head_dims(*dims) == dims
        attention = LocalAttention(kernel, calls, rows * spec.q_len, rows * spec.k_len, direct)
        if rows > 1:
            attention = Flattened(attention)
        elif direct and arguments.sinks is None and arguments.layout in HEADS_FIRST:
            shortcut = kernel.shortcut(calls[0], scoring)
    route = Route.of(kernel, layout, reason, gap)
    return PreparedAttention(attention, scoring, route, shortcut=shortcut).read_from(copies)


def _geometry(spec: AttentionSpec, first_key: int | None, copies: list[CpuCopy | None]) -> Geometry:
    padding, positions, q_offsets, k_offsets = values_of(copies)
    if padding is not None and first_key is not None:
        padding = padding[:, first_key : first_key + spec.k_len]
    return Geometry.of(
        spec.batch,
        spec.q_len,
        spec.k_len,
        causal=spec.band.right == 0,
        padding=padding,
        positions=positions,
        q_offsets=q_offsets,
        k_offsets=k_offsets,
    )


def _with_dense_mask(arguments: Arguments, mask: Tensor) -> PreparedAttention:
    spec = checked_spec(arguments)
    scoring = checked_scoring(arguments, spec)
    check_per_score(mask, "attention_mask", spec)
    dense = prepare_dense_mask(mask)
    unfused = None if arguments.bias is None else "position bias"
    kernel, gap = choose_kernel(arguments.settings, spec._replace(mask=dense.mask.dtype), unfused)
    layout, _ = choose_layout(arguments.layout, kernel, packed=False)
    call = KernelCall(*_all_tokens(spec), layout, FULL)
    attention = Masked(LocalAttention(kernel, [call], spec.q_len, spec.k_len), dense)
    return PreparedAttention(attention, scoring, Route.of(kernel, layout, "a 4-D mask", gap))


def _all_tokens(spec: AttentionSpec) -> tuple[Selection, Selection]:
    return Selection([(0, spec.q_len)]), Selection([(0, spec.k_len)])
