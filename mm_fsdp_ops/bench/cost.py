"""Counts a plan's work and bytes, and turns them into an estimated time. Nothing here is measured."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mm_fsdp_ops.distributed.splits import factor_pairs, split_heads
from mm_fsdp_ops.ops.workloads import Heads
from mm_fsdp_ops.sequence.plan import Plan, plan_sequence

FLOPS_PER_PAIR_AND_CHANNEL = 4 * 3.5
"""Two products forward and five backward, each a multiplication and an addition."""
ELEMENT_BYTES = 2


class Machine(NamedTuple):
    """What one rank is assumed to do in a second."""

    tflops: float = 150.0
    ring_gbs: float = 25.0
    ulysses_gbs: float = 100.0
    node_size: int = 8


class Cost(NamedTuple):
    """One attention layer, forward and backward, in bf16."""

    ulysses: int
    ring: int
    work_balance: float
    """The busiest rank's query-key pairs over the mean."""
    token_balance: float
    keys_share: float
    """Keys sent, over those that a classic ring of this size sends."""
    ring_bytes: int
    """For the rank that fetches most: keys twice, and their gradients back."""
    ulysses_bytes: int
    seconds: float
    of_ideal: float


def plans(lengths: Sequence[int], ranks: int, causal: bool = True) -> Iterator[Plan]:
    return (plan_sequence(lengths, ring, ulysses, causal) for ulysses, ring in factor_pairs(ranks))


def cost_of(plan: Plan, heads: Heads, machine: Machine, every_key: bool = False) -> Cost:
    """The ring's bytes hide behind compute, and Ulysses' do not.

    With `every_key`, each rank receives all the others' keys, as in a classic ring.
    """
    ulysses, ring, tokens = plan.ulysses_size, plan.ring_size, sum(plan.lengths)
    ring_rate = machine.ring_gbs * 1e9
    ulysses_rate = machine.ulysses_gbs * 1e9 if ulysses <= machine.node_size else ring_rate
    shares = split_heads(heads.query, heads.kv, ulysses)
    held = np.array(plan.token_counts).reshape(ring, ulysses).sum(1)
    received = tokens - held if every_key else np.array(plan.keys_received)
    head_bytes = heads.dim * ELEMENT_BYTES
    ring_bytes = 3 * received * 2 * max(len(share.kv) for share in shares) * head_bytes
    exchanged = 2 * sum(len(share.query) + len(share.kv) for share in shares) * head_bytes
    ulysses_bytes = 2 * held / ulysses * exchanged * (ulysses - 1) / ulysses
    pair_seconds = FLOPS_PER_PAIR_AND_CHANNEL * heads.dim / (machine.tflops * 1e12)
    compute = np.array(plan.pairs, float) * len(shares[0].query) * pair_seconds
    ideal = sum(plan.pairs) * heads.query * pair_seconds / (ulysses * ring)
    seconds = float((np.maximum(compute, ring_bytes / ring_rate) + ulysses_bytes / ulysses_rate).max())
    return Cost(
        ulysses,
        ring,
        float(compute.max() / ideal),
        max(plan.token_counts) * ulysses * ring / tokens,
        float(received.sum() / max(tokens * (ring - 1), 1)),
        int(ring_bytes.max()),
        int(ulysses_bytes.max()),
        seconds,
        ideal / seconds,
    )
