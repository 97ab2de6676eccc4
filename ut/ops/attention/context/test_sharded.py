"""Attention across ranks against the float64 oracle."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import mm_fsdp_ops as mm
from mm_fsdp_ops.distributed import link
from mm_fsdp_ops.ops.attention.verify.case import TOLERANCE, Case, compare, positions_of
from mm_fsdp_ops.ops.attention.verify.cases import SHARDED
from ut.meshes import with_backends
from ut.ops.attention.random_cases import random_lengths
from ut.ranks import run_ranks

MESHES = [(2, 1), (1, 2), (1, 3), (4, 1), (2, 2), (1, 4)]


def random_case(seed):
    rng = random.Random(seed)
    batch, length, kv_heads = rng.choice([1, 1, 2]), rng.choice([2, 5, 16, 33, 70]), rng.randint(1, 3)
    return Case(
        batch=batch,
        q_len=length,
        heads=(kv_heads * rng.randint(1, 4), kv_heads),
        dims=rng.choice([(8, 8), (6, 4)]),
        causal=rng.random() < 0.7,
        window=rng.choice([None, rng.randint(1, 30), (rng.randint(-1, 9), rng.randint(-1, 9))]),
        lengths=sum((random_lengths(rng, length, rng.choice([1, 3, 8])) for _ in range(batch)), ()),
        softcap=rng.choice([None, None, None, 2.0]),
        sinks=rng.random() < 0.4,
    )


def _matches(ulysses, ring, backend):
    mm.apply_transformers_attention_patch(backend)
    mm.init_parallel_state(ulysses, ring, timeout=60)
    drawn = (random_case(seed + 100 * ulysses + 1000 * ring) for seed in range(25))
    for number, case in enumerate([*SHARDED.values(), *drawn]):
        actual = case.sharded()
        if number % dist.get_world_size() == dist.get_rank():  # All ranks have the whole result, so they take turns.
            compare(actual, case.expected(only=case.real_tokens()), TOLERANCE[torch.float32], case)


@with_backends(MESHES)
def test_cases_and_random_cases(mesh, backend):
    ulysses, ring = mesh
    run_ranks(ulysses * ring, _matches, ulysses, ring, backend)


def _bf16_errors(ring):
    mm.init_parallel_state(ring_size=ring)
    for backend, scale in itertools.product(["torch", "npu-emulated"], [None, 4.0]):  # 4.0 puts scores near 100.
        case = Case(q_len=256, dims=(64, 64), scale=scale)
        with mm.apply_transformers_attention_patch(backend):
            exact, alone = case.expected(torch.bfloat16), case.actual(torch.bfloat16)
            spread = case.sharded(torch.bfloat16)
        for name in "qkv":
            errors = [(grads[name].double() - exact[name]).norm() for grads in (spread, alone)]
            assert errors[0] <= 2 * errors[1], (backend, scale, name, errors)
    if ring == 8:
        case = Case(q_len=2267, heads=(1, 1), lengths=(137, 2041, 89))
        with mm.apply_transformers_attention_patch():
            compare(case.sharded(), case.actual(), TOLERANCE[torch.float32])


@pytest.mark.parametrize("ring", [2, 4, 8])
@pytest.mark.slow
def test_bf16_error_does_not_grow_with_the_ring(ring):
    run_ranks(ring, _bf16_errors, ring)


def _dropout(ulysses, ring, backend):
    mm.apply_transformers_attention_patch(backend)
    mm.init_parallel_state(ulysses, ring)
    case = Case(q_len=16, heads=(32, 32), dims=(16, 16), causal=False, identity=True)
    torch.manual_seed(0)  # On every rank alike, as training scripts do.
    actual = case.sharded(dropout=0.5)
    kept = (actual["out"] != 0).transpose(1, 2)
    compare(actual, case.expected(kept=kept * 2.0), TOLERANCE[torch.float32])
    assert abs(kept.double().mean() - 0.5) < 0.03
    plan = mm.plan_sequence([16], ring, ulysses)
    tokens = [plan.token_indices(rank) for rank in range(2)]
    first, second = kept.chunk(2, 1) if ulysses == 2 else (kept[:, :, own][..., own] for own in tokens)
    assert abs((first == second).double().mean() - 0.5) < 0.05, "the ranks drop the same weights"


@pytest.mark.parametrize("backend", ["torch", "npu-emulated"])
@pytest.mark.parametrize(("ulysses", "ring"), [(2, 1), (1, 2)])
def test_dropout_is_exact_and_independent_across_ranks(ulysses, ring, backend):
    run_ranks(2, _dropout, ulysses, ring, backend)


def _traffic(ulysses, ring, cases):
    """For each case: the bytes that really left this rank, which must be those that its route reports."""
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ulysses, ring)
    sent, p2p, all_to_all = [], dist.batch_isend_irecv, dist.all_to_all_single

    def count_p2p(operations):
        sent.extend(operation.tensor.nbytes for operation in operations if operation.op is dist.isend)
        return p2p(operations)

    def count_all_to_all(received, x, incoming, outgoing, group, **options):
        sent.append((sum(outgoing) - outgoing[group.rank()]) * x.itemsize)
        return all_to_all(received, x, incoming, outgoing, group=group, **options)

    dist.batch_isend_irecv, dist.all_to_all_single = count_p2p, count_all_to_all
    results = []
    for case in cases:
        local = mm.shard_batch({"input_ids": (ids := positions_of(case.lengths)[None]), "position_ids": ids})
        x = replace(case, q_len=local["input_ids"].shape[1]).leaves(torch.float32)
        sent.clear()
        with mm.record_routes() as routes:
            out, _ = mm.flash_attention_forward(None, x["q"], x["k"], x["v"], None, sliding_window=case.window, **local)
        assert sum(sent) == routes[0].bytes_sent
        out.sum().backward()
        assert sum(sent) == routes[0].bytes_sent + routes[0].backward_bytes_sent
        results.append(routes[0].bytes_sent)
    return results


def test_the_ring_sends_only_keys_that_are_read():
    grouped = Case(heads=(8, 2), lengths=(64,))
    cases = [grouped, replace(grouped, lengths=(32, 32)), replace(grouped, window=4)]
    key = 2 * (8 + 8) * 4  # Two KV heads of k and v, in fp32.
    # Rank 0 holds tokens 0-15 and 48-63, and rank 1 holds 16-47. A window of 4 needs 3 keys across each cut.
    assert run_ranks(2, _traffic, 1, 2, cases, fresh=True) == [[16 * key, 0, 3 * key], [32 * key, 0, 3 * key]]
    assert sum(mm.plan_sequence([64], 2).keys_received) == 16 + 32


def test_ulysses_sends_only_the_kv_heads_that_are_read():
    # Of 9:3 heads, rank 0 gets five query heads and rank 1 four, and each reads two KV heads.
    head = 5 * 8 * 4
    expected = [[(4 + 2 * 2 + 5) * head], [(5 + 2 * 2 + 4) * head]]
    assert run_ranks(2, _traffic, 2, 1, [Case(heads=(9, 3), lengths=(10,))], fresh=True) == expected


def _posted(batches, block):
    """For each batch, this rank's groups of point-to-point calls in the order of posting."""
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=4, max_fetched_keys=16)
    link.BLOCKS["cpu"] = block
    posted, post = [], dist.batch_isend_irecv

    def noted(ops):
        posted[-1].append(calls := {(x.op is dist.isend, x.peer) for x in ops})
        assert len(calls) == len(ops), "HCCL takes one message to a peer in a batch"
        assert len({(sends, peer // block) for sends, peer in calls}) == len({sends for sends, _ in calls})
        return post(ops)

    dist.batch_isend_irecv = noted
    for lengths in batches:
        posted.append([])
        Case(q_len=sum(lengths), lengths=lengths).check_sharded()
    return posted


@pytest.mark.parametrize("block", [4, 2])
@pytest.mark.slow
def test_the_ring_cannot_deadlock_where_each_call_blocks(block):
    """gloo posts every call at once. NCCL and HCCL finish one group of calls before they start the next."""
    batches = [(8, 24, 24, 16), *(random_lengths(random.Random(seed), 64, 6) for seed in range(30))]
    by_rank = run_ranks(4, _posted, batches, block, fresh=True)
    for lengths, queues in zip(batches, zip(*by_rank, strict=True), strict=True):
        while any(queues):
            heads = [queue[0] if queue else set() for queue in queues]
            ready = [(a, b) for a in range(4) for b in range(4) if (True, b) in heads[a] and (False, a) in heads[b]]
            assert ready, f"{lengths} waits on {heads}"
            for sender, receiver in ready:
                heads[sender].remove((True, receiver))
                heads[receiver].remove((False, sender))
            queues = [[calls for calls in queue if calls] for queue in queues]
