"""The arithmetic behind the figures that `bench` and `plan` print."""

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.cost import cost_of
from mm_fsdp_ops.bench.prices import Machine
from mm_fsdp_ops.bench.suite import compared
from mm_fsdp_ops.ops.race import IDEAL, OURS
from mm_fsdp_ops.ops.workloads import Heads


def test_a_ring_fetches_keys_for_each_pass_and_returns_their_gradients():
    # Rank 0 holds tokens 0-1 and 6-7, and reads all four of rank 1's. Rank 1 reads two of rank 0's.
    cost, _ = cost_of(mm.plan_sequence([8], ring_size=2), Heads(6, 2, 16), Machine())
    one_key_and_value = 2 * 2 * 16 * 2  # Two heads of 16 channels each, in bf16.
    assert cost.ring_bytes == 3 * 4 * one_key_and_value
    assert cost.keys_share == (4 + 2) / 8


def test_a_slower_contender_is_more_times_ours_and_less_of_the_ideal():
    samples = {IDEAL: [1.0, 2.0, 1.0], OURS: [2.0, 4.0, 2.0], "peer": [8.0, 16.0, 800.0]}
    rows = compared([{"contender": name, "samples": times} for name, times in samples.items()])
    assert [(row["over_ours"], row["of_ideal"]) for row in rows] == [(0.5, 1.0), (1.0, 0.5), (4.0, 0.125)]
