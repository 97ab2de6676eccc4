"""Puts one rank's attention together from a plan: Ulysses on the outside, the ring inside it, then the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.distributed.splits import split_heads
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.ops.attention.arguments import Arguments
from mm_fsdp_ops.ops.attention.context.mindspeed_ring import MindSpeedRing
from mm_fsdp_ops.ops.attention.context.ring import RingAttention
from mm_fsdp_ops.ops.attention.context.ring_schedule import RingSchedule, longest_share
from mm_fsdp_ops.ops.attention.context.ulysses import UlyssesAttention, regroup
from mm_fsdp_ops.ops.attention.engine import Attention, Flattened
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, KernelLayout
from mm_fsdp_ops.ops.attention.prepare import PreparedAttention
from mm_fsdp_ops.ops.attention.routing import Route, choose_kernel, choose_layout
from mm_fsdp_ops.ops.attention.validation import checked_scoring, checked_spec
from mm_fsdp_ops.sequence.plan import Plan


def checked_shard(arguments: Arguments) -> AttentionSpec:
    if arguments.bias is not None or arguments.has_dense_mask:
        what = "position_bias" if arguments.bias is not None else "A 4-D attention_mask"
        raise UnsupportedError(
            f"{what} has a value for every pair of tokens, and cannot be sharded with them. Describe the batch with "
            "positions, offsets or a 2-D mask, or run it without context parallelism."
        )
    spec = checked_spec(arguments, shard=True)
    if spec.q_len != spec.k_len:
        raise UnsupportedError(
            f"A shard has {spec.q_len} queries and {spec.k_len} keys, but context parallelism serves only "
            "self-attention with no cache. Generate from an unsharded batch, or pass skip_ulysses=True."
        )
    return spec


def compose(
    arguments: Arguments, spec: AttentionSpec, plan: Plan, packed: bool, tokens: Sequence[int], state: ParallelState
) -> PreparedAttention:
    """`tokens` has the length of a row on each rank of this rank's Ulysses group."""
    scoring = checked_scoring(arguments, spec)
    ring, ulysses = state.ring_size > 1, state.ulysses_size > 1
    heads = split_heads(spec.heads, spec.kv_heads, state.ulysses_size)
    mine = heads[state.ulysses_group.rank()]
    on_the_fullest_rank = spec._replace(heads=len(heads[0].query), longest=longest_share(plan))
    kernel, gap = choose_kernel(arguments.settings, on_the_fullest_rank)
    layout, reason = choose_layout(
        arguments.layout,
        kernel,
        packed=packed,
        padded=plan.visible is not None,
        ring=ring,
        in_bnsd=arguments.ring_in_bnsd,
    )
    route = Route.of(kernel, layout, reason, gap)

    schedule = RingSchedule.of(plan, state.ring_group.rank(), arguments.band, layout)
    attention: Attention = RingAttention(regroup(kernel, spec, mine), schedule, state.ring_group)
    flat = layout is KernelLayout.TND
    per_key = (1 if flat else spec.batch) * len(mine.kv) * (spec.head_dim + spec.value_dim)
    sent = schedule.keys_sent * per_key, (schedule.keys_sent + schedule.keys_received) * per_key
    if ring and state.ring_engine == "mindspeed":
        attention = MindSpeedRing(arguments, spec, plan, packed, heads, kernel, state.ring_group)
        route = replace(route, kernel="ringattn_context_parallel")
        circuit = (state.ring_size - 1) * sum(tokens) * per_key
        sent = circuit, 2 * circuit
    if flat and spec.batch > 1:
        attention = Flattened(attention)
    if ulysses:
        attention = exchange = UlyssesAttention(attention, state.ulysses_group, tokens, spec)
        forward, backward = exchange.elements_sent()
        sent = sent[0] + forward, sent[1] + backward
    route = replace(
        route,
        parallel="hybrid" if ring and ulysses else "ring" if ring else "ulysses",
        bytes_sent=sent[0] * spec.dtype.itemsize,
        backward_bytes_sent=sent[1] * spec.dtype.itemsize,
    )
    return PreparedAttention(
        attention, scoring, route, saves_inputs=not ulysses, keepable=not (ring and state.ring_engine == "mindspeed")
    )
