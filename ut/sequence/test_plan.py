import random
import tracemalloc

import numpy as np
import pytest
import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.workloads import MIXES, sample_lengths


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


@pytest.mark.parametrize(("mix", "traffic"), [("short", 0.05), ("mixed", 0.35), ("long", 0.65)])
def test_balance_and_traffic(mix, traffic):
    tokens, shares = 131072, []
    for seed in range(72):
        plan = mm.plan_sequence(sample_lengths(*MIXES[mix], tokens, seed), ring_size=8)
        assert max(plan.pairs) <= 1.05 * np.mean(plan.pairs)
        assert max(plan.token_counts) <= 1.02 * tokens / 8
        shares.append(sum(plan.keys_received) / (tokens * 7))
    assert np.reshape(shares, (3, 24)).mean(1).max() <= traffic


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
