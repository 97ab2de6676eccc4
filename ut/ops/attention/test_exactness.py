"""Outputs and gradients against the float64 oracle, on every backend and device."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.verify.case import TOLERANCE, Case, compare
from mm_fsdp_ops.ops.attention.verify.cases import CASES, DROPOUT, LARGE
from ut.ops.attention.random_cases import random_case

TARGETS = [
    pytest.param(("torch", "cpu", torch.float32), id="torch-fp32"),
    pytest.param(("torch", "cpu", torch.bfloat16), id="torch-bf16"),
    pytest.param(("torch", "cpu", torch.float64), id="torch-fp64"),
    pytest.param(("npu-emulated", "cpu", torch.float32), id="emulated-fp32"),
    pytest.param(("npu-emulated", "cpu", torch.float16), id="emulated-fp16"),
    pytest.param(("npu", "npu", torch.bfloat16), id="npu-bf16", marks=pytest.mark.npu),
    pytest.param(("torch", "cuda", torch.bfloat16), id="cuda-bf16", marks=pytest.mark.cuda),
    pytest.param(("torch", "cuda", torch.float32), id="cuda-fp32", marks=pytest.mark.cuda),
    pytest.param(("auto", "cuda", torch.float16), id="cuda-auto-fp16", marks=pytest.mark.cuda),
]


@pytest.fixture(params=TARGETS)
def target(request):
    backend, device, dtype = request.param
    with mm.apply_transformers_attention_patch(backend):
        yield dtype, device


@pytest.mark.parametrize("name", CASES)
def test_case(name, target):
    CASES[name].check(*target)


def test_random_cases(target):
    for seed in range(250):
        print(case := random_case(seed))
        case.check(*target)


@pytest.mark.parametrize("name", LARGE)
def test_large_case(name, target):
    LARGE[name].check(*target)


@pytest.mark.parametrize("name", DROPOUT)
def test_dropout_drops_weights_and_differentiates_what_it_kept(name, target):
    DROPOUT[name].check_dropout(*target)


def test_dropout_follows_the_seed_and_survives_recomputation(target):
    case = Case(lengths=(5, 7))

    def checkpointed(*args, **kwargs):
        return checkpoint(mm.flash_attention_forward, *args, use_reentrant=False, **kwargs)

    runs = []
    for seed, attend in (1, None), (1, checkpointed), (2, None):
        torch.manual_seed(seed)
        runs.append(case.actual(*target, attend=attend, dropout=0.5))
    compare(runs[1], runs[0], TOLERANCE[target[0]])
    assert not torch.equal(runs[0]["out"], runs[2]["out"])


def test_a_last_stride_other_than_one(target):
    def strided(module, *tensors, **kwargs):
        return mm.flash_attention_forward(module, *(x.mT.contiguous().mT for x in tensors), **kwargs)

    CASES["packed by offsets"].check(*target, attend=strided)


def test_autocast_takes_mixed_dtypes(backend):
    def mixed(module, q, k, v, **kwargs):
        with torch.autocast("cpu", torch.bfloat16):
            return mm.flash_attention_forward(module, q.float(), k.float(), v, **kwargs)

    CASES["softcap"].check(torch.bfloat16, attend=mixed)
    CASES["causal"].check(torch.bfloat16, attend=mixed)


def test_a_short_mask_cuts_off_the_unwritten_tail_of_a_cache(backend):
    def with_tail(module, q, k, v, **kwargs):
        k, v = (torch.cat([x, torch.full_like(x, torch.nan)], 2) for x in (k, v))
        return mm.flash_attention_forward(module, q, k, v, **kwargs)

    Case(batch=2, q_len=2, k_len=5, padding=("11111", "01111")).check(attend=with_tail)
