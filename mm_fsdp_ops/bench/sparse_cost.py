"""Estimates the time of one sparse layer under a plan, at assumed speeds. Nothing here is measured."""

from typing import NamedTuple

import numpy as np

from mm_fsdp_ops.bench.prices import BACKWARD, ELEMENT_BYTES, FORWARD, Machine
from mm_fsdp_ops.ops.workloads import Heads
from mm_fsdp_ops.sequence.plan import Plan
from mm_fsdp_ops.sequence.runs import Runs
from mm_fsdp_ops.sequence.work import INDEXER_SHARE, visible_pairs


class Sparse(NamedTuple):
    """The sizes of a sparse layer."""

    picks: int
    """The most keys that a query reads."""
    pair_flops: float
    """Attention's, forward and backward, for a query and a key that it reads."""
    index_flops: float
    """The indexer's, for a query and any earlier token."""
    token_bytes: int
    """What another rank must fetch of a token."""

    @classmethod
    def like(cls, picks: int, heads: Heads) -> "Sparse":
        """With an indexer of the usual size."""
        pair_flops = (FORWARD.flops + BACKWARD.flops) * heads.query * heads.dim
        return cls(picks, pair_flops, INDEXER_SHARE * pair_flops, 2 * heads.kv * heads.dim * ELEMENT_BYTES)

    def flops(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """For the queries at these positions of a document."""
        read, scored = (visible_pairs(start, stop, 0, stop, left, 0) for left in (self.picks - 1, None))
        return read * self.pair_flops + scored * self.index_flops


class SparseCost(NamedTuple):
    """One sparse layer, forward and backward."""

    seconds: float
    of_ideal: float
    fetched_bytes: int
    """For the rank that fetches most. As many go back as gradients."""


def sparse_cost(plan: Plan, layer: Sparse, machine: Machine) -> SparseCost:
    """All ranks fetch their documents' earlier keys, then compute, and then return the gradients. Nothing overlaps."""
    runs, ranks = Runs.of_plan(plan), len(plan.token_counts)
    stops = runs.position + runs.length
    computing = np.bincount(runs.rank, layer.flops(runs.position, stops), ranks) / (machine.tflops * 1e12)

    furthest = dict(zip(zip(runs.rank, runs.document, strict=True), stops, strict=True))  # Runs come in order.
    read = np.bincount([rank for rank, _ in furthest], list(furthest.values()), ranks)
    fetched = int((read - plan.token_counts).max()) * layer.token_bytes
    bandwidth = 1e9 * (machine.ulysses_gbs if ranks <= machine.node_size else machine.ring_gbs)
    seconds = computing.max() + (2 * fetched / bandwidth + 3e-6 * machine.latency_us if fetched else 0)
    return SparseCost(float(seconds), float(computing.mean() / seconds), fetched)
