import random
import tracemalloc

import numpy as np
import pytest
import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.cost import cost_of
from mm_fsdp_ops.bench.prices import Machine
from mm_fsdp_ops.bench.recurrent_cost import State, recurrent_cost
from mm_fsdp_ops.ops.workloads import MIXES, Heads, sample_lengths
from mm_fsdp_ops.sequence import balance
from mm_fsdp_ops.sequence import plan as planner


@pytest.mark.parametrize("causal", [True, False])
def test_ranks_partition_the_tokens_and_the_counts_are_true(causal):
    rng = random.Random(0)
    for _ in range(200):
        lengths = [rng.choice([0, 1, 2, rng.randint(1, 60)]) for _ in range(rng.randint(0, 9))] + [rng.randint(1, 30)]
        ring, ulysses = rng.randint(1, 6), rng.randint(1, 3)
        plan = mm.plan_sequence(lengths, ring, ulysses, causal)
        held = [plan.token_indices(rank) for rank in range(ring * ulysses)]
        assert sorted(torch.cat(held).tolist()) == list(range(sum(lengths)))
        assert all((plan.ranks_of(tokens.numpy()) == rank).all() for rank, tokens in enumerate(held))
        assert max(map(len, held)) <= 1.02 * sum(lengths) / len(held) + 2
        seen = torch.block_diag(*(torch.ones(n, n).tril() if causal else torch.ones(n, n) for n in lengths))
        for rank in range(ring):
            mine = torch.cat(held[rank * ulysses : (rank + 1) * ulysses])
            assert plan.pairs[rank] == seen[mine].sum()
            assert plan.keys_received[rank] == seen[mine].any(0).sum() - len(mine)


def test_one_document_gets_the_classic_zigzag():
    plan = mm.plan_sequence([12], ring_size=3)
    assert [plan.token_indices(rank).tolist() for rank in range(3)] == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]


def test_hybrid_ranks_are_ring_major():
    plan = mm.plan_sequence([8], ring_size=2, ulysses_size=2)
    assert [plan.token_indices(rank).tolist() for rank in range(4)] == [[0, 1], [6, 7], [2, 3], [4, 5]]


@pytest.mark.parametrize("lengths", [[100] * 8, [50, 30, 20] * 4, [1] * 64])
def test_documents_that_balance_whole_send_nothing(lengths):
    assert sum(mm.plan_sequence(lengths, ring_size=4).keys_received) == 0


def test_uneven_documents_balance_without_padding():
    pairs = mm.plan_sequence([137, 2041, 89], ring_size=8).pairs
    assert max(pairs) <= 1.02 * np.mean(pairs)


def tile_spread(plan, windows=(None,)):
    """The busiest rank's share of the 128 x 128 tiles that have a visible pair, over the mean."""

    def work(length, window):
        firsts = torch.arange(0, length, 128)
        tiles = firsts // 128 - (firsts - (window or length) + 1).clamp(min=0) // 128 + 1
        rows = (length - firsts).clamp(max=128)
        return (tiles / rows).repeat_interleave(rows)

    tiles = sum(torch.cat([work(length, window) for length in plan.lengths]) for window in windows)
    return max(tiles[plan.token_indices(rank)].sum() for rank in range(plan.ring_size)) * plan.ring_size / tiles.sum()


@pytest.mark.parametrize(("mix", "traffic"), [("short", 0.05), ("mixed", 0.35), ("long", 0.65)])
def test_balance_and_traffic(mix, traffic):
    tokens, shares = 131072, []
    for seed in range(72):
        plan = mm.plan_sequence(sample_lengths(*MIXES[mix], tokens, seed), ring_size=8)
        # A kernel computes whole tiles. Among short documents, those differ from the pairs.
        assert tile_spread(plan) <= 1.05
        assert mix == "short" or max(plan.pairs) <= 1.05 * np.mean(plan.pairs)
        assert max(plan.token_counts) <= 1.02 * tokens / 8
        shares.append(sum(plan.keys_received) / (tokens * 7))
    assert np.reshape(shares, (3, 24)).mean(1).max() <= traffic


def test_counting_tiles_and_cuts_is_faster_than_counting_pairs(monkeypatch):
    def seconds():
        plans = (mm.plan_sequence(sample_lengths(*MIXES["short"], 131072, seed), 8) for seed in range(12))
        return sum(cost_of(plan, Heads(32, 8, 128), Machine())[0].seconds for plan in plans)

    in_full = seconds()
    monkeypatch.setattr(balance, "ATTEMPTS", 1)
    without_cuts = seconds()
    monkeypatch.setattr(planner, "token_costs", lambda lengths, *_: lengths + 1)
    assert in_full < 0.99 * without_cuts < 0.99 * seconds()


def test_a_tiny_document_costs_a_whole_tile():
    plan = mm.plan_sequence([4] * 512 + [512] * 4, ring_size=4)
    assert all(120 <= len(pieces) <= 138 for pieces in plan.pieces)
    assert tile_spread(mm.plan_sequence([4] * 1024 + [1024] * 4 + [256] * 32, ring_size=2)) <= 1.05


@pytest.mark.parametrize("windows", [[512], [512] * 23 + [None]], ids=["all", "most"])
def test_windowed_layers_are_balanced_too(windows):
    batches = [sample_lengths(*MIXES["mixed"], 131072, seed) for seed in range(8)]
    told, untold = (
        max(tile_spread(mm.plan_sequence(x, 8, windows=given), windows) for x in batches) for given in (windows, None)
    )
    assert told <= 1.05 < untold


def test_recurrent_layers_get_fewer_cuts_where_that_pays():
    def seconds(plan):
        attention = cost_of(plan, Heads(32, 8, 128), Machine())[0].seconds
        return attention + 3 * recurrent_cost(plan, State(), Machine()).seconds

    lengths = sample_lengths(*MIXES["short"], 65536, seed=0)
    told, untold = (mm.plan_sequence(lengths, 8, windows=windows) for windows in ([0, 0, 0, None], None))
    assert seconds(told) < 0.97 * seconds(untold)
    assert sum(told.keys_received) < sum(untold.keys_received)
    assert max(mm.plan_sequence([900, 50, 50], 4, windows=[0]).token_counts) == 250


@pytest.mark.parametrize("windows", [[], 512, [1.5], "full", [(3, 0)]], ids=str)
def test_bad_windows(windows):
    with pytest.raises(mm.InputError, match="each layer's window"):
        mm.plan_sequence([8], 2, windows=windows)


@pytest.mark.parametrize(
    "arguments", [([],), ([0],), ([3, -1],), ([1.5],), ([[1]],), ([2**31],), ([3], 0), ([3], 2, 1.0)], ids=str
)
def test_bad_arguments(arguments):
    with pytest.raises(mm.InputError, match="Pass a"):
        mm.plan_sequence(*arguments)


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        (([2**62] * 4 + [5],), r"2\*\*31 - 1"),
        ((range(10**12),), "at most 1048576"),
        ((torch.ones(1, dtype=torch.long).expand(10**12),), "at most 1048576"),
        (([3], 10**9), "at most 65536"),
        (([3], 2, 10**9), "at most 65536"),
    ],
)
def test_sizes_past_the_limits(arguments, limit):
    with pytest.raises(mm.InputError, match=limit):
        mm.plan_sequence(*arguments)


def test_a_rank_takes_memory_for_its_own_tokens_alone():
    plan = mm.plan_sequence([2**20], ulysses_size=1024)
    tracemalloc.start()
    tokens = plan.token_indices(5)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert tokens.tolist() == list(range(5120, 6144))
    assert peak < 2**20
