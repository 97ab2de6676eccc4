"""`emulate_torch_ops` on single operators."""

import inspect

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mm_fsdp_ops as mm
from mm_fsdp_ops.emulator import emulate_torch_ops, npu_fusion_attention
from mm_fsdp_ops.emulator.torch_ops import facts
from mm_fsdp_ops.ops.attention.kernels import npu

NPU = torch.device("cpu")
X, COUNTS = torch.ones(3, 2), torch.tensor([2, 0, 1])
NONE, MASK = COUNTS[:0], COUNTS > 0


def test_the_tables_name_real_operators():
    names = *facts.REFUSED, *facts.UNWRITTEN, *facts.CONTIGUOUS, *facts.WAITS, *facts.AI_CORE
    assert [name for name in names if not hasattr(torch.ops.aten, name)] == []


@pytest.mark.parametrize(
    ("make", "value"),
    [
        (lambda: torch.empty(3, 2, device=NPU), torch.nan),
        (lambda: torch.empty_strided((3, 2), (0, 1), device=NPU), torch.nan),
        (lambda: torch.empty_like(X), torch.nan),
        (lambda: X.new_empty_strided((3, 2), (1, 3)), torch.nan),
        (lambda: COUNTS.new_empty(3), 2**63 - 1),
        (lambda: MASK.new_empty(3), True),
        (lambda: X.index_copy(0, NONE, X[:0]), torch.nan),
        (lambda: X.index_copy(0, COUNTS, X), 1),
        (lambda: X.clone().index_copy_(0, NONE, X[:0]), 1),
        (lambda: X.index_add(0, NONE, X[:0]), 1),
        (lambda: X.cpu().index_copy(0, NONE.cpu(), X[:0].cpu()), 1),
    ],
)
def test_what_the_npu_leaves_unwritten_is_spoiled(make, value):
    with emulate_torch_ops():
        result = make()
    torch.testing.assert_close(result, torch.full_like(result, value), rtol=0, atol=0, equal_nan=True)


def test_addcmul_does_not_round_into_out():
    with emulate_torch_ops():
        torch.addcmul(X, X.bfloat16(), X, out=X.clone())
        with pytest.raises(RuntimeError, match="promoted dtype"):
            torch.addcmul(X, X, X, out=X.bfloat16())


def test_empty_like_drops_strides_until_the_block_ends():
    run_backward = torch.autograd._engine_run_backward
    with emulate_torch_ops():
        assert torch.empty_like(X.T).stride() == (3, 1)
    assert torch.empty_like(X.T).stride() == (1, 2)
    assert torch.autograd._engine_run_backward is run_backward


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda: (X * 2).sum().item(), ["sync _local_scalar_dense"]),
        (lambda: X.tolist(), ["sync tolist"]),
        (lambda: X.cpu().numpy(), ["sync cpu"]),
        (lambda: int(X.to("cpu").sum()), ["sync to"]),
        (lambda: (X.cpu(), X.cpu()), ["sync cpu"] * 2),
        (lambda: torch.zeros(3, 2).copy_(X), ["sync copy_"]),
        (lambda: torch.from_numpy(np.ones(2)).to(NPU).tolist(), ["sync to", "sync tolist"]),
        (lambda: torch.ones(2).to(NPU, non_blocking=True), []),
        (lambda: torch.tensor([1, 2], device=NPU), ["sync tensor"]),
        (lambda: X[torch.tensor([0])], ["sync __getitem__"]),
        (lambda: X[MASK], ["sync index"]),
        (lambda: X[COUNTS].to(NPU, torch.float16) * torch.tensor(2), []),
        (lambda: X.index_fill(0, COUNTS, 0), ["sync index_fill"]),
        (lambda: X.repeat_interleave(COUNTS, 0), ["sync repeat_interleave"]),
        (lambda: X.repeat_interleave(COUNTS, 0, output_size=3), []),
        (lambda: COUNTS.clone().scatter_(0, COUNTS, COUNTS), ["ai_cpu scatter"]),
        (lambda: X[:, 0].scatter(0, COUNTS, X[:, 1]), []),
        (lambda: MASK.cumsum(0), ["ai_cpu cumsum"]),
        (lambda: MASK.cumsum(0, dtype=torch.int32), []),
        (lambda: torch.arange(3).cumsum(0).tolist(), []),
        (lambda: torch.arange(3).to(torch.ones(1).device).cumsum(0), []),
        (lambda: torch.arange(3, device=X.device).cumsum(0), ["ai_cpu cumsum"]),
        (lambda: npu_fusion_attention(*[X[None, None]] * 3, 1, "BNSD")[0].tolist(), ["sync tolist"]),
    ],
)
def test_costs(run, expected):
    with emulate_torch_ops() as costs:
        run()
    assert [f"{cost.kind} {cost.operator}" for cost in costs] == expected
    assert all((cost.module, cost.line) == (__name__, run.__code__.co_firstlineno) for cost in costs)


BACKWARDS = [lambda y, x: y.backward(), lambda y, x: torch.autograd.backward(y), torch.autograd.grad]


@pytest.mark.parametrize("backward", BACKWARDS)
def test_a_backward_costs_the_line_of_its_forward_and_a_recomputation_costs_again(backward):
    def layer(x):
        x.tolist()
        return x.index_copy(0, COUNTS, X).square().sum()

    x, first = X.clone().requires_grad_(), inspect.getsourcelines(layer)[1]
    with emulate_torch_ops() as costs:
        backward(checkpoint(layer, x, use_reentrant=False), x)
    assert [(cost.operator, cost.line - first) for cost in costs] == [("tolist", 1), ("tolist", 1), ("index_fill", 2)]


def test_it_reaches_inside_attention_that_a_checkpoint_keeps(emulated, monkeypatch):
    def attend(q):
        return mm.flash_attention_forward(None, q, q, q, None)[0]

    q = torch.ones(1, 2, 4, 8)
    monkeypatch.setattr(npu, "_joined", lambda parts, dim: torch.empty_like(parts[0]))
    with emulate_torch_ops():
        out = checkpoint(attend, q, use_reentrant=False, context_fn=mm.keep_attention)
    assert out.isnan().all()
