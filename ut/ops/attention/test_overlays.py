"""Groups of tokens that see each other, and chunks, against the oracle with a mask that is drawn pair by pair."""

import random

import numpy as np
import pytest
import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.kernels.interface import Band
from mm_fsdp_ops.ops.attention.layer_mask import LayerMask
from mm_fsdp_ops.ops.attention.overlay import Overlay
from mm_fsdp_ops.ops.attention.verify import oracle
from mm_fsdp_ops.ops.verification import TOLERANCE, assert_close
from mm_fsdp_ops.sequence.record import shard_in
from mm_fsdp_ops.sequence.scope import Boundaries
from ut.ranks import run_ranks


def drawn(positions, left, overlay):
    document, group = (positions == 0).cumsum(0), torch.full_like(positions, -1)
    for number, (start, stop) in enumerate(overlay.groups):
        group[start:stop] = number
    behind = positions[:, None] - positions
    in_window = behind <= (len(positions) if left is None else left)
    together = (group[:, None] == group) & (group >= 0)
    seen = ((behind >= 0) & in_window) | (together & (in_window | overlay.passes_window))
    if overlay.chunk:
        seen &= positions[:, None] // overlay.chunk == positions // overlay.chunk
    return seen & (document[:, None] == document)


def check_cases(cases, device="cpu", dtype=torch.float32):
    rng = random.Random(0)
    for case in range(cases):
        positions = torch.cat([torch.arange(rng.randint(1, 30)) for _ in range(rng.randint(1, 3))])
        edges = sorted(rng.choices(range(len(positions) + 1), k=6))
        groups = np.array([pair for pair in zip(edges[::2], edges[1::2], strict=True) if pair[0] < pair[1]])
        overlay = Overlay(groups.reshape(-1, 2), rng.random() < 0.5) if case % 4 else Overlay(chunk=rng.randint(1, 9))
        left = rng.choice([None, 0, 3])
        torch.manual_seed(case)
        *inputs, d_out = torch.randn(4, 1, 2, len(positions), 16).to(dtype)
        exact = [tensor.double().requires_grad_() for tensor in inputs]
        expected = oracle.attention(*exact, drawn(positions, left, overlay)).transpose(1, 2)
        expected = [expected, *torch.autograd.grad(expected, exact, d_out.double())]

        local = mm.shard_batch({"input_ids": positions[None], "position_ids": positions[None]})
        shard = shard_in(local)
        own = torch.from_numpy(shard.own_tokens) if shard else slice(None)
        mask = LayerMask(Band(left, 0), None, 0, None, Boundaries(local["position_ids"], shard=shard), overlay)
        leaves = [tensor[:, :, own].to(device, copy=True).requires_grad_() for tensor in inputs]
        out = mm.flash_attention_forward(None, *leaves, mask)[0].transpose(1, 2)
        actual = [out, *torch.autograd.grad(out, leaves, d_out[:, :, own].to(device))]
        for ours, right in zip(actual, expected, strict=True):
            if shard is None or shard.count:
                assert_close(ours, right[:, :, own], TOLERANCE[dtype], f"case {case}", floor=1.0)


def test_on_one_rank(backend):
    check_cases(40)


@pytest.mark.parametrize("device", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "npu")])
def test_on_a_device(patched, device):
    check_cases(12, device, torch.bfloat16)


def _across_ranks(sizes, backend):
    mm.apply_transformers_attention_patch(backend)
    mm.init_parallel_state(*sizes, timeout=60)
    check_cases(24)


@pytest.mark.parametrize(
    ("sizes", "backend"),
    [
        ((1, 2), "torch"),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [((1, 3), "npu-emulated"), ((2, 2), "torch")]),
    ],
    ids=str,
)
def test_across_ranks(sizes, backend):
    run_ranks(sizes[0] * sizes[1], _across_ranks, sizes, backend)
