"""Sums and merges of several terms: how exact they are, and how much they move."""

import random

import pytest
import torch

from benchmarks.moved_bytes import ByteCounter
from mm_fsdp_ops.emulator import emulate_torch_ops
from mm_fsdp_ops.ops.attention.accumulators import GradientSum, OutputMerge, Overlaps
from mm_fsdp_ops.ops.attention.engine import LocalAttention
from mm_fsdp_ops.ops.attention.kernels.interface import FULL, Gradients, KernelCall, KernelLayout, Partial, Scoring
from mm_fsdp_ops.ops.attention.kernels.torch_cpu import CpuFlash
from mm_fsdp_ops.sequence.selection import Selection

ROWS = 24


def random_terms(rng):
    def ranges():
        edges = sorted(rng.sample(range(ROWS + 1), rng.choice([2, 2, 4])))
        return list(zip(edges[::2], edges[1::2], strict=True))

    return [Selection([(0, ROWS)])] * rng.randint(0, 1) + [Selection(ranges()) for _ in range(rng.choice([1, 2, 40]))]


def assert_rounded_once(actual, exact):
    assert ((actual.double() - exact).abs() <= 2**-8 * exact.abs() + 1e-5).all()


def test_a_sum_in_bf16_is_rounded_once():
    for seed in range(100):
        terms, exact = random_terms(random.Random(seed)), torch.zeros(1, ROWS, 2, 4, dtype=torch.float64)
        total = GradientSum(exact.bfloat16(), Overlaps(terms, ROWS))
        for rows in terms:
            term = torch.randn(1, rows.count, 2, 4).bfloat16()
            rows.add(exact, term.double())
            total.add(rows, term)
        assert_rounded_once(total.total(), exact)


def test_a_merge_in_bf16_is_rounded_once():
    for seed in range(100):
        terms, sums = random_terms(random.Random(seed)), torch.zeros(1, ROWS, 2, 5, dtype=torch.float64)
        merge = OutputMerge(sums.bfloat16(), 4, Overlaps(terms, ROWS))
        for rows in terms:
            out, lse = torch.randn(1, rows.count, 2, 4).bfloat16(), torch.randn(1, 2, rows.count) * 3
            rows.add(sums, torch.nn.functional.pad(out.double(), (0, 1), value=1) * lse.double().mT[..., None].exp())
            with emulate_torch_ops():
                merge.add(rows, out, lse)
        out, lse = merge.total()
        assert_rounded_once(out.bfloat16(), (sums[..., :4] / sums[..., 4:]).nan_to_num())
        torch.testing.assert_close(lse.mT, sums[..., 4].log().float())


@pytest.mark.parametrize(("terms", "rows_moved"), [(1, 3 * 10), (2, (3 + 5 + 5 + 3) * 10)])
def test_rows_with_no_further_term_are_not_touched(terms, rows_moved):
    own, few, x = Selection([(0, 1000)]), [Selection([(5, 15)])] * terms, torch.ones(1, 1000, 1, 1).bfloat16()
    total, term = GradientSum(x, Overlaps([own, *few], 1000)), x[:, :10].clone()
    with ByteCounter() as counter:
        total.add(own, x)
        for rows in few:
            total.add(rows, term)
        assert total.total() is x
    assert counter.bytes == rows_moved * x.itemsize


def test_sinks_take_one_pass_over_the_output_forward_and_two_backward():
    class Free(CpuFlash):
        def forward(self, q, k, v, call, scoring):
            return Partial(torch.empty_like(q), torch.empty(1, 2, 64))

        def backward(self, dout, q, k, v, merged, call, scoring):
            return Gradients(*map(torch.empty_like, (q, k, v)))

    every, x = Selection([(0, 64)]), torch.ones(1, 64, 2, 1024).bfloat16()
    attention = LocalAttention(Free(), [KernelCall(every, every, KernelLayout.BNSD, FULL)], 64, 64)
    scoring = Scoring(1.0, sinks=torch.ones(2))
    with ByteCounter() as counter:
        attention.backward(x, x, x, x, attention.forward(x, x, x, scoring)[1], scoring)
    assert round(counter.bytes / x.nbytes) == 2 + 3 + 1
