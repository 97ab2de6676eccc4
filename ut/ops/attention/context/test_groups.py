"""The ring under a small budget, and Ulysses in groups of heads, on real ranks against the float64 oracle."""

import itertools
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.context import ulysses
from mm_fsdp_ops.ops.attention.context.ring import RingAttention
from mm_fsdp_ops.ops.attention.verify.case import TOLERANCE, Case, compare
from ut.meshes import with_backends
from ut.ops.attention.context.test_sharded import random_case
from ut.ranks import run_ranks

HEADS = (8, 8), (16, 4), (8, 1), (9, 3), (10, 5), (3, 1), (12, 6)


def _matches(mesh, backend):
    mm.apply_transformers_attention_patch(backend)
    mm.init_parallel_state(*mesh, max_fetched_keys=5, timeout=60)
    with mock.patch.object(ulysses, "LEAST_GROUP_VALUES", 1):
        for number, heads in enumerate(HEADS * 2):
            case = replace(random_case(number + 50 * mesh[0]), heads=heads)
            actual = case.sharded()
            if number % dist.get_world_size() == dist.get_rank():
                compare(actual, case.expected(only=case.real_tokens()), TOLERANCE[torch.float32], case)
        case = Case(q_len=32, heads=(8, 4), dims=(32, 32), causal=False, identity=True)
        actual = case.sharded(dropout=0.5)
        kept = (actual["out"] != 0).transpose(1, 2)
        compare(actual, case.expected(kept=kept * 2.0), TOLERANCE[torch.float32])
        for first, second in itertools.combinations(kept[0], 2):
            assert (first == second).double().mean() < 0.6, "two heads drop the same weights"


@with_backends([(1, 3), (2, 2), (3, 1), (2, 1), (1, 2)])
@pytest.mark.slow
def test_cases(mesh, backend):
    run_ranks(mesh[0] * mesh[1], _matches, mesh, backend)


def _bf16(mesh):
    mm.init_parallel_state(*mesh, max_fetched_keys=4)
    case = Case(q_len=128, heads=(8, 1), dims=(32, 32))
    with mm.apply_transformers_attention_patch(), mock.patch.object(ulysses, "LEAST_GROUP_VALUES", 1):
        exact, alone, spread = (run(torch.bfloat16) for run in (case.expected, case.actual, case.sharded))
    for name in "out", *"qkv":
        assert (spread[name].double() - exact[name]).norm() <= 2 * (alone[name].double() - exact[name]).norm(), name


@pytest.mark.parametrize("mesh", [(1, 2), (2, 1)], ids=str)
def test_bf16_error_does_not_grow_with_the_rounds(mesh):
    run_ranks(2, _bf16, mesh)


def _order():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ulysses_size=2)
    events, exchange, forward = [], dist.all_to_all_single, RingAttention.forward

    def noted(received, sent, *args, **options):
        events.append(sent.numel())
        assert options["async_op"]
        return exchange(received, sent, *args, **options)

    dist.all_to_all_single = noted
    RingAttention.forward = lambda *args: events.append("compute") or forward(*args)
    local = mm.shard_batch({"input_ids": torch.zeros(1, 10, dtype=torch.long)})
    x = Case(q_len=5, heads=(6, 1), dims=(1, 1)).leaves(torch.float32)

    def attend(*qkv):
        return mm.flash_attention_forward(None, *qkv, None, **local)[0]

    with mock.patch.object(ulysses, "LEAST_GROUP_VALUES", 1):
        out = checkpoint(attend, x["q"], x["k"], x["v"], use_reentrant=False, context_fn=mm.keep_attention)
        forward_events = events.copy()
        (kept,) = torch.autograd.grad(out.sum(), x["k"])
        assert events.count("compute") == 3
        assert torch.equal(kept, torch.autograd.grad(attend(x["q"], x["k"], x["v"]).sum(), x["k"])[0])
    return forward_events


def test_the_next_group_travels_while_one_computes_and_its_kv_head_only_once():
    # One head of all tokens is 10 values. The first group brings k and v too.
    assert run_ranks(2, _order, fresh=True)[0] == [30, 10, "compute", 10, 10, "compute", 10, "compute", 10]


def _budgets_differ():
    with pytest.raises(mm.InputError, match="same value on all"):
        mm.init_parallel_state(ring_size=2, max_fetched_keys=[None, 64][int(os.environ["RANK"])])


def _windows_differ():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2)
    with pytest.raises(mm.InputError, match="same options"):
        mm.shard_batch({"input_ids": torch.zeros(1, 9, dtype=torch.long)}, windows=[dist.get_rank() + 1])


@pytest.mark.parametrize("function", [_budgets_differ, _windows_differ])
def test_ranks_that_would_schedule_differently_are_refused(function):
    run_ranks(2, function)


@pytest.mark.parametrize("keys", [0, 1, -4, 2.5, "64", True])
def test_a_bad_budget(keys):
    with pytest.raises(mm.InputError, match="at least 2"):
        mm.init_parallel_state(max_fetched_keys=keys)
