"""Builds one rank's job from a placement: Ulysses on the outside, the ring inside it, the kernel inside that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.registry import choose_kernel
from mm_fsdp_ops.distributed.meshes import ParallelState
from mm_fsdp_ops.ops.attention.context.mindspeed_ring import MindSpeedRing
from mm_fsdp_ops.ops.attention.context.ring import RingAttention, Schedule
from mm_fsdp_ops.ops.attention.context.ring_schedule import Placement
from mm_fsdp_ops.ops.attention.context.ulysses import UlyssesAttention, regroup, split_heads
from mm_fsdp_ops.ops.attention.engine import Attention, Flattened
from mm_fsdp_ops.ops.attention.kernels.interface import KernelLayout
from mm_fsdp_ops.ops.attention.prepare import Inputs, Job
from mm_fsdp_ops.ops.attention.routing import Route, choose_layout
from mm_fsdp_ops.ops.attention.validation import Request, Sizes, checked_options


def checked_shard(request: Request, inputs: Inputs) -> Sizes:
    if inputs.bias is not None or (inputs.mask is not None and inputs.mask.dim() == 4):
        what = "position_bias" if inputs.bias is not None else "A 4-D attention_mask"
        raise UnsupportedError(
            f"{what} has a value for every pair of tokens, and cannot be sharded with them. Describe the batch with "
            "positions, offsets or a 2-D mask, or run it without context parallelism."
        )
    sizes = inputs.checked(request, shard=True)
    if sizes.q_len != sizes.k_len:
        raise UnsupportedError(
            f"A shard has {sizes.q_len} queries and {sizes.k_len} keys, but context parallelism serves only "
            "self-attention with no cache. Generate from an unsharded batch, or pass skip_ulysses=True."
        )
    return sizes


def sharded_job(
    request: Request, inputs: Inputs, sizes: Sizes, placement: Placement, tokens: Sequence[int], state: ParallelState
) -> Job:
    """`tokens` counts a row's tokens on each rank of this rank's Ulysses group."""
    options = checked_options(request, sizes)
    ring, ulysses = state.ring_size > 1, state.ulysses_size > 1
    heads = split_heads(sizes.heads, sizes.kv_heads, state.ulysses_size)
    mine = heads[state.ulysses_group.rank()]
    problem = sizes._replace(heads=len(heads[0].query)).problem(request, placement.longest)
    kernel, gap = choose_kernel(request.settings, problem)
    layout, reason = choose_layout(
        request.layout,
        kernel,
        packed=placement.packed,
        padded=placement.padded,
        ring=ring,
        in_bnsd=request.ring_in_bnsd,
    )
    route = Route.of(kernel, layout, reason, gap)

    schedule = Schedule.of(placement, state.ring_group.rank(), request.band, layout)
    attention: Attention = RingAttention(regroup(kernel, sizes, mine), schedule, state.ring_group)
    flat = layout is KernelLayout.TND
    per_key = (1 if flat else sizes.batch) * len(mine.kv) * (sizes.head_dim + sizes.value_dim)
    sent = schedule.keys_sent * per_key, (schedule.keys_sent + schedule.keys_received) * per_key
    if ring and state.ring_engine == "mindspeed":
        attention = MindSpeedRing(request, sizes, placement, heads, kernel, state.ring_group, inputs.sinks is not None)
        route = replace(route, kernel="ringattn_context_parallel")
        circuit = (state.ring_size - 1) * sum(tokens) * per_key
        sent = circuit, 2 * circuit
    if flat and sizes.batch > 1:
        attention = Flattened(attention)
    if ulysses:
        attention = exchange = UlyssesAttention(attention, state.ulysses_group, tokens, sizes)
        forward, backward = exchange.elements_sent()
        sent = sent[0] + forward, sent[1] + backward
    route = replace(
        route,
        parallel="hybrid" if ring and ulysses else "ring" if ring else "ulysses",
        bytes_sent=sent[0] * sizes.dtype.itemsize,
        backward_bytes_sent=sent[1] * sizes.dtype.itemsize,
    )
    return Job(
        attention, options, route, saves_inputs=not ulysses, keepable=not (ring and state.ring_engine == "mindspeed")
    )
