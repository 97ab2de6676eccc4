"""Turns a request into a job: checked, routed, scheduled, and cached for the other layers of the batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.core.registry import choose_kernel
from mm_fsdp_ops.ops.attention.dense_mask import Masked, prepare_dense_mask
from mm_fsdp_ops.ops.attention.engine import Attention, Flattened, LocalAttention
from mm_fsdp_ops.ops.attention.geometry import MAX_HOLES, Geometry
from mm_fsdp_ops.ops.attention.kernel_calls import Step, Tokens, steps_for
from mm_fsdp_ops.ops.attention.kernels.interface import FULL, Call, KernelLayout, Options
from mm_fsdp_ops.ops.attention.routing import Route, choose_layout
from mm_fsdp_ops.ops.attention.validation import (
    Request,
    Sizes,
    check_per_score,
    check_sinks,
    checked_options,
    checked_sizes,
)
from mm_fsdp_ops.sequence.cpu_copies import HostArray, to_host, values_of
from mm_fsdp_ops.sequence.scope import Offsets

T = TypeVar("T")
CACHED_JOBS = 64


class Inputs(NamedTuple):
    """A call's tensors, in the caller's layout."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    mask: Tensor | None
    positions: Tensor | None
    q_offsets: Offsets | None
    k_offsets: Offsets | None

    def signature(self) -> Hashable:
        """All that `checked` reads."""
        q, k, v, bias, sinks = self[:5]
        extras = None if bias is None and sinks is None else tuple(map(_describe, (bias, sinks)))
        return q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device, extras

    def checked(self, request: Request, shard: bool = False) -> Sizes:
        sizes = checked_sizes(self.query, self.key, self.value, request.layout, shard)
        if self.bias is not None:
            check_per_score(self.bias, "position_bias", sizes)
        if self.sinks is not None:
            check_sinks(self.sinks, sizes)
        for offsets in self.q_offsets, self.k_offsets:
            if isinstance(offsets, Tensor) and offsets.is_floating_point():
                raise InputError(f"The offsets are {offsets.dtype}. Pass cu_seq_lens_q and cu_seq_lens_k as integers.")
        return sizes


def _describe(x: Tensor | None) -> Hashable:
    return None if x is None else (x.shape, x.dtype, x.device)


class Job(NamedTuple):
    attention: Attention
    options: Options
    route: Route
    saves_inputs: bool = True
    """False if the tape holds q, k and v in another form."""
    keepable: bool = True
    """False if the tape holds an autograd graph, which selective checkpointing cannot keep."""


def cached(store: dict[Hashable, Any], key: Hashable, build: Callable[[], T]) -> T:
    if (value := store.get(key)) is None:
        with torch.inference_mode(False):
            value = build()
        if len(store) >= CACHED_JOBS:
            store.clear()
        store[key] = value
    return value


def job_cache(arrays: list[HostArray | None], fallback: dict[Hashable, Any]) -> tuple[dict[Hashable, Any], Hashable]:
    """A job holds index tensors, so it is stored with the arrays that it came from and freed with them."""
    store, serials = fallback, []
    for array in arrays:
        serials.append(array and array.serial)
        if array is not None and store is fallback:
            store = array.derived
    return store, tuple(serials)


_plain_jobs: dict[Hashable, Any] = {}


def local_job(request: Request, inputs: Inputs) -> Job:
    mask = inputs.mask
    if mask is not None and mask.dim() == 4:
        return _masked_job(request, inputs, mask)
    arrays = to_host(mask, inputs.positions, inputs.q_offsets, inputs.k_offsets)
    store, serials = job_cache(arrays, _plain_jobs)

    def build() -> Job:
        sizes, first = inputs.checked(request), request.first_key
        padding, positions, q_offsets, k_offsets = values_of(arrays)
        geometry = Geometry.of(
            *sizes[:3],
            causal=request.band.right == 0,
            padding=padding if padding is None or first is None else padding[:, first : first + sizes.k_len],
            positions=positions,
            q_offsets=q_offsets,
            k_offsets=k_offsets,
        )
        return job_for(request, sizes, geometry, biased=inputs.bias is not None)

    return cached(store, (request, inputs.signature(), serials), build)


def job_for(request: Request, sizes: Sizes, geometry: Geometry, biased: bool = False) -> Job:
    options = checked_options(request, sizes)
    unfused = "position bias" if biased else f"over {MAX_HOLES} gaps in the padding" if geometry.scattered else None
    kernel, gap = choose_kernel(request.settings, sizes.problem(request, geometry.longest), unfused)
    layout, reason = choose_layout(
        request.layout,
        kernel,
        packed=geometry.packed,
        padded=geometry.visible is not None,
        in_bnsd=request.ring_in_bnsd,
    )
    attention: Attention
    if unfused:
        layout = KernelLayout.BNSD
        attention = LocalAttention(kernel, [_whole(sizes, Call(layout, FULL, spans=geometry.spans(request.band)))])
        if geometry.visible is not None:
            options = options._replace(mask=torch.from_numpy(geometry.visible).to(sizes.device)[:, None, None])
    else:
        steps = steps_for(geometry.blocks(request.band), request.band, layout)
        rows, dims = 1 if geometry.dense else sizes.batch, (sizes.head_dim, sizes.value_dim)
        whole = [x.queries.are_all(rows * sizes.q_len) and x.keys.are_all(rows * sizes.k_len) for x in steps] == [True]
        attention = LocalAttention(kernel, steps, direct=whole and kernel.head_dims(*dims) == dims)
        if rows > 1:
            attention = Flattened(attention)
    return Job(attention, options, Route.of(kernel, layout, reason, gap))


def _masked_job(request: Request, inputs: Inputs, mask: Tensor) -> Job:
    sizes = inputs.checked(request)
    options = checked_options(request, sizes)
    check_per_score(mask, "attention_mask", sizes)
    dense = prepare_dense_mask(mask)
    problem = sizes.problem(request, max(sizes.q_len, sizes.k_len), dense.mask.dtype)
    kernel, gap = choose_kernel(request.settings, problem, None if inputs.bias is None else "position bias")
    layout, _ = choose_layout(request.layout, kernel, packed=False)
    attention = Masked(LocalAttention(kernel, [_whole(sizes, Call(layout, FULL))]), dense)
    return Job(attention, options, Route.of(kernel, layout, "a 4-D mask", gap))


def _whole(sizes: Sizes, call: Call) -> Step:
    return Step(Tokens([(0, sizes.q_len)]), Tokens([(0, sizes.k_len)]), call)
