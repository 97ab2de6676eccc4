"""Sparse attention and its indexer, against the formula in float64."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.sparse_attention import cases, entry, formula, indexer
from mm_fsdp_ops.ops.sparse_attention.batch import SparseBatch
from mm_fsdp_ops.ops.sparse_attention.cases import FORMS, LENGTHS, check_layer
from mm_fsdp_ops.ops.tokenwise.suite import Draw
from mm_fsdp_ops.sequence.runs import Runs
from mm_fsdp_ops.sequence.shard import Shard
from ut.ranks import run_ranks

CPU = torch.device("cpu")


@pytest.mark.parametrize("backend", ["torch", "npu-emulated"])
@pytest.mark.parametrize("name", FORMS)
def test_random_batches(name, backend):
    rng = random.Random(0)
    for dtype in torch.float32, torch.bfloat16:
        for lengths in LENGTHS, [rng.choice([1, 2, 4, 5, 17, 40]) for _ in range(6)], [2]:
            check_layer(FORMS[name], lengths, Draw(dtype, CPU), backend, None)


@pytest.mark.parametrize(
    ("length", "kernel", "layout"), [(4, "cpu-flash", "TND"), (9, "cpu-flash", "BNSD"), (90, "gather", "BNSD")]
)
def test_a_documents_length_decides_its_kernel(length, kernel, layout):
    with mm.record_routes() as routes:
        check_layer(FORMS["picked keys"], [3, length], Draw(torch.float32, CPU), "torch", None)
    assert [(route.kernel, route.kernel_layout) for route in routes] == [(kernel, layout)]


def test_ascends_operators_run_within_their_limits(monkeypatch):
    calls = []
    monkeypatch.setattr(indexer, "pick_entries", lambda *_: calls.append("plain indexer"))
    with mm.record_routes() as routes:
        check_layer(cases.ASCEND_FORM, cases.ASCEND_LENGTHS, Draw(torch.bfloat16, CPU), "npu-emulated", None)
    assert calls + [route.kernel for route in routes] == ["npu_fusion_attention", "npu_sparse_flash_attention"]


def _picks_with_ties(lengths, state):
    """Small whole numbers make most scores tie. Every document has the same tokens."""
    generator = torch.Generator().manual_seed(0)
    q, keys, weights = (
        torch.randint(-1, 2, (max(lengths), *shape), generator=generator).float() for shape in ((2, 3), (3,), (2,))
    )
    batch = SparseBatch(Shard.of_row(lengths, state), CPU)
    own = torch.cat([torch.arange(length) for length in lengths])[batch.shard.held[batch.shard.rank]]
    picks = batch.pick_entries(q[own], keys[own], weights[own], 5)[:, 0]
    assert (
        picks.sort().values.tolist()
        == formula.best(formula.index_scores(q, keys, weights, 1), 5)[own].sort().values.tolist()
    )


def test_the_earlier_key_wins_a_tie():
    _picks_with_ties([7, 300, 30], None)


def _on_a_mesh(sizes, backend):
    state = mm.init_parallel_state(*sizes, timeout=60)
    _picks_with_ties([7, 300, 30], state)
    for form in FORMS.values():
        for lengths in LENGTHS, [2], [6] * 8:
            check_layer(form, lengths, Draw(torch.float32, CPU), backend, state)
    with mm.record_routes() as routes:
        check_layer(FORMS["latent keys"], [120], Draw(torch.float32, CPU), backend, state)
    return sum(route.backward_bytes_sent for route in routes)


@pytest.mark.parametrize(
    ("sizes", "backend"), [((1, 3), "torch"), ((2, 1), "npu-emulated"), ((2, 2), "torch")], ids=str
)
def test_meshes(sizes, backend):
    fetched = run_ranks(sizes[0] * sizes[1], _on_a_mesh, sizes, backend)
    latent_bytes = 4 * (FORMS["latent keys"].rank + FORMS["latent keys"].width)
    assert 0 < max(fetched) <= 120 * latent_bytes  # Expanded keys would be 12 times as large.


class _LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


def test_no_tensor_is_square_in_the_tokens(monkeypatch):
    monkeypatch.setattr(indexer, "MOST_ROWS", 32)
    tokens = 2048
    q, k = (torch.randn(tokens, heads, 4, requires_grad=True) for heads in (4, 1))
    batch = SparseBatch(Shard.of_row([tokens], None), CPU)
    with _LargestTensor() as watcher:
        picks = batch.pick_tokens(q, k[:, 0], q[..., 0], 8)
        entry.attend_to_picks(batch, q, k, k, picks, entry.Options(0.5)).sum().backward()
    assert watcher.largest <= 32 * 4 * tokens


def test_the_planner_gives_each_ulysses_rank_an_even_share_of_the_indexers_work():
    def busiest(windows):
        runs = Runs.of_plan(mm.plan_sequence([2**17], 2, 4, windows=windows))
        pairs = torch.from_numpy(runs.length * (runs.position + runs.length / 2))
        by_rank = torch.zeros(8, dtype=pairs.dtype).index_add_(0, torch.from_numpy(runs.rank), pairs)
        return by_rank.max() / by_rank.mean()

    assert busiest([-2048]) < 1.05 < 1.5 < busiest(None)


@pytest.mark.npu
def test_ascends_operators_on_the_device():
    with mm.record_routes() as routes:
        check_layer(cases.ASCEND_FORM, cases.ASCEND_LENGTHS, Draw(torch.bfloat16, torch.device("npu")), "npu", None)
    assert routes[-1].kernel == "npu_sparse_flash_attention"
