"""RMSNorm, rotary embedding and SwiGLU against float64, on each backend's kernels."""

import pkgutil
import random
from functools import partial

import pytest
import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops import REGISTRY, experts, rms_norm, rope, swiglu
from mm_fsdp_ops.ops.rms_norm import cases as norm_cases
from mm_fsdp_ops.ops.rms_norm import kernels as norm_kernels
from mm_fsdp_ops.ops.rope import cases as rope_cases
from mm_fsdp_ops.ops.rope.entry import rotate
from mm_fsdp_ops.ops.swiglu import cases as swiglu_cases
from mm_fsdp_ops.ops.tokenwise.kernel import liger_kernel, run
from mm_fsdp_ops.ops.tokenwise.suite import Draw, compare

CPU = torch.device("cpu")
TARGETS = [
    ("torch", "cpu"),
    ("npu-emulated", "cpu"),
    pytest.param("auto", "cuda", marks=pytest.mark.cuda),
    pytest.param("torch", "cuda", marks=pytest.mark.cuda),
    pytest.param("npu", "npu", marks=pytest.mark.npu),
]


@pytest.mark.parametrize(("name", "device"), TARGETS)
@pytest.mark.parametrize("operator", REGISTRY.operators[1:], ids=lambda x: x.name)
def test_the_cases_of_verify(operator, name, device):
    for feature in pkgutil.resolve_name(operator.features)(name, torch.device(device)):
        # A recurrence's fast kernels are another package's.
        known_gap = {"recurrence": "flash-linear-attention", "sparse_attention": "It is slower"}.get(operator.name)
        assert feature.available or (known_gap and known_gap in feature.note)
    errors = [check.run() for check in pkgutil.resolve_name(operator.checks)(name, torch.device(device), [])]
    assert len(errors) >= 4
    assert all(errors), "a case compares the formula with itself"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cuda_form_of_the_norm_on_cpu_tensors(dtype):
    for case in norm_cases.SUITE.cases.values():
        compare(norm_kernels.load_cuda()[0].run, norm_cases.formula, case(Draw(dtype, CPU)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_norm_in_blocks_of_rows(dtype, monkeypatch):
    monkeypatch.setattr(norm_kernels, "BLOCK_ELEMENTS", 40)
    draw = Draw(dtype, CPU)
    for x in draw(7, 3, 8).transpose(0, 1), draw(64), draw(3, 64):
        compare(norm_kernels.load_cpu()[0].run, norm_cases.formula, (x, draw(x.shape[-1]), 1e-5))


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_layouts(backend, seed):
    rng, draw = random.Random(seed), Draw(random.Random(seed).choice([torch.float32, torch.bfloat16]), CPU)
    shape = [rng.choice([1, 2, 5]) for _ in range(rng.randint(1, 4))]
    width, interleaved = 2 * rng.randint(2, 9), rng.random() < 0.5
    x = draw(*shape, width + 2 * rng.randint(0, 2)).transpose(0, -2)
    compare(partial(run, rms_norm.OPERATOR), norm_cases.formula, (x, draw(x.shape[-1]), 1e-5))
    compare(partial(run, swiglu.OPERATOR), swiglu_cases.formula, (x, draw(*x.shape)))

    def formula(x, cos, sin):
        return torch.cat([rope_cases.formula(x[..., :width], cos, sin, interleaved), x[..., width:]], -1)

    angles = draw(*[rng.choice([1, size]) for size in x.shape[rng.randint(0, 1) : -1]], width).detach()
    compare(
        partial(rotate, partial(run, rope.OPERATOR), interleaved=interleaved), formula, (x, angles.cos(), angles.sin())
    )


def test_fp32_tables_are_not_rounded(emulated):
    x, angles = torch.randn(2, 5, 3, 8).bfloat16(), torch.randn(2, 5, 1, 8)
    y = rotate(partial(run, rope.OPERATOR), x, angles.cos(), angles.sin(), False)
    torch.testing.assert_close(y, rope_cases.formula(x, angles.cos(), angles.sin(), False))


@pytest.mark.parametrize("shape", [(1, 2, 1000, 2), (1, 2, 1, 896)])
def test_a_shape_past_ascends_limit_is_left_to_stock_or_refused(shape, caplog):
    arguments = torch.ones(shape), *[torch.ones(1, 2, 1, shape[-1])] * 2, False
    with mm.apply_transformers_attention_patch("npu-emulated"):
        assert run(rope.OPERATOR, *arguments) is None
    assert "fewer than 1000 heads" in caplog.text
    with mm.apply_transformers_attention_patch("npu-emulated", strict=True), pytest.raises(mm.UnsupportedError):
        run(rope.OPERATOR, *arguments)


@pytest.mark.parametrize(
    "operator", [module.OPERATOR for module in (rms_norm, rope, swiglu, experts)], ids=lambda operator: operator.name
)
def test_no_kernel_gives_a_second_derivative(operator, backend):
    suite = pkgutil.resolve_name(operator.checks).__self__
    x, *others = next(iter(suite.cases.values()))(Draw(torch.float32, CPU))
    y = operator.kernels_for(backend, "cpu")[-1].run(x, *others).sum() + x.pow(3).sum()
    with pytest.raises((mm.UnsupportedError, RuntimeError), match=r"no (second )?derivative"):
        torch.autograd.grad(y, x, create_graph=True)[0].sum().backward()


def test_nor_does_a_function_of_ligers():
    x = torch.ones(3, requires_grad=True)
    y = liger_kernel(torch.sin, None).run(x)
    with pytest.raises(mm.UnsupportedError, match="no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_rotation_keeps_no_queries_for_the_backward_pass(backend):
    saved, x, table = [], torch.randn(1, 5, 3, 8, requires_grad=True), torch.ones(1, 5, 1, 8)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        run(rope.OPERATOR, x, table, table, False)
    assert saved == [table.shape] * 2
