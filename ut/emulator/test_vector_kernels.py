"""The emulated RMS norm, rotary embedding and SwiGLU keep the vendor's contract, traps included."""

import contextlib
import inspect
import os
import re
import zipfile
from functools import partial

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from mm_fsdp_ops import emulator
from mm_fsdp_ops.emulator import emulate_torch_ops
from mm_fsdp_ops.emulator import npu_rms_norm as norm
from mm_fsdp_ops.emulator import npu_rms_norm_backward as norm_backward
from mm_fsdp_ops.emulator import npu_rotary_mul as rotary
from mm_fsdp_ops.emulator import npu_rotary_mul_backward as rotary_backward
from mm_fsdp_ops.emulator import npu_swiglu as swiglu
from mm_fsdp_ops.emulator import npu_swiglu_backward as swiglu_backward

DEVICE = torch.device("cpu")


def randn(*shape, dtype=float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def strided(shape, dtype):
    return randn(*reversed(shape), dtype=dtype).permute(*reversed(range(len(shape))))


def plain_norm(x, gamma, epsilon=1e-6):
    variance = x.pow(2).sum(list(range(x.dim() - gamma.dim(), x.dim())), keepdim=True) / gamma.numel()
    return x / (variance + epsilon).sqrt() * gamma


def turning_matrix(size, mode):
    """Each pair of channels (a, b) becomes (-b, a)."""
    matrix = torch.zeros(size, size, dtype=float64)
    for pair in range(size // 2):
        a, b = (pair, pair + size // 2) if mode == "half" else (2 * pair, 2 * pair + 1)
        matrix[b, a], matrix[a, b] = -1, 1
    return matrix


def plain_rotary(x, cos, sin, rotary_mode="half"):
    return cos * x + sin * (x @ turning_matrix(x.shape[-1], rotary_mode))


def plain_swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return up * gate / (1 + (-gate).exp())


PLAIN = {norm: plain_norm, rotary: plain_rotary, swiglu: plain_swiglu}
SHARED_TABLES = (1, 1, 5, 80), (1, 3, 1, 80), (2, 1, 1, 80)
OWN_TABLES = (2, 1, 5, 80), (2, 3, 1, 80), (2, 3, 5, 80)
CASES = [
    (norm, [(5, 64), (64,)], {}),
    (norm, [(2, 3, 7), (7,)], {"epsilon": 0.5}),
    (norm, [(2, 3, 4, 5), (4, 5)], {}),
    (norm, [(2, 1, 2, 1, 2, 1, 2, 9), (9,)], {"epsilon": 0.0}),
    *((rotary, [(2, 3, 5, 80), table, table], {}) for table in SHARED_TABLES + OWN_TABLES),
    *((rotary, [(2, 3, 5, 80), table, table], {"rotary_mode": "interleave"}) for table in SHARED_TABLES),
    *(
        (rotary, [(*x, size), (*table, size), (*table, size)], {"rotary_mode": mode})
        for x, table, size in [((1, 1, 3), (1, 1, 1), 4), ((1, 7, 1), (1, 7, 1), 24), ((7, 3), (7, 1), 2)]
        for mode in ("half", "interleave")
    ),
    (swiglu, [(14,)], {}),
    (swiglu, [(3, 5, 64)], {}),
    (swiglu, [(3, 6, 5)], {"dim": 1}),
]


def result_and_gradients(function, inputs, dy):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    y = y[0] if isinstance(y, tuple) else y
    return y, *torch.autograd.grad(y, inputs, dy.to(y.dtype))


def assert_rounded_once(actual, exact):
    """Half a step of the dtype, and room for fp32 arithmetic."""
    torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(actual.dtype).eps / 2 + 1e-6, atol=5e-6)


def compare(operator, inputs, keywords):
    plain, wide = partial(PLAIN[operator], **keywords), [x.double() for x in inputs]
    dy = strided(plain(*wide).shape, inputs[0].dtype)
    results = result_and_gradients(partial(operator, **keywords), inputs, dy)
    assert [x.dtype for x in results] == [x.dtype for x in (inputs[0], *inputs)]
    assert all(x.is_contiguous() for x in results)
    for actual, exact in zip(results, result_and_gradients(plain, wide, dy), strict=True):
        assert_rounded_once(actual, exact)


@pytest.mark.parametrize("dtype", [float32, bfloat16, float16], ids=str)
@pytest.mark.parametrize(("operator", "shapes", "keywords"), CASES)
def test_values_and_gradients_are_rounded_once(operator, shapes, keywords, dtype):
    """The rotary tables are random, so they leave [-1, 1] as YaRN's do."""
    compare(operator, [strided(shape, dtype) for shape in shapes], keywords)


@pytest.mark.parametrize("dtype", [float32, bfloat16, float16], ids=str)
@pytest.mark.parametrize(("operator", "shapes", "keywords"), [CASES[0], CASES[5], CASES[11], CASES[-1]])
def test_autocast_and_emulated_torch_ops_change_nothing(operator, shapes, keywords, dtype):
    function, inputs = partial(operator, **keywords), [strided(shape, dtype) for shape in shapes]
    dy = torch.randn_like(PLAIN[operator](*(x.double() for x in inputs), **keywords))
    with emulate_torch_ops() as costs, torch.autocast("cpu"):
        results = result_and_gradients(function, inputs, dy)
    assert costs == []
    torch.testing.assert_close(results, result_and_gradients(function, inputs, dy), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
def test_an_fp32_gamma_is_not_rounded_and_does_not_promote(dtype):
    compare(norm, [randn(5, 64, dtype=dtype), randn(64)], {})


def test_rstd_and_dgamma_are_fp32_and_the_backward_trusts_rstd():
    x, gamma, dy = randn(2, 3, 8, dtype=bfloat16), randn(8, dtype=bfloat16), randn(2, 3, 8, dtype=bfloat16)
    _, rstd = norm(x.requires_grad_(), gamma, 0.1)
    assert (rstd.dtype, rstd.requires_grad) == (float32, False)
    assert_rounded_once(rstd, (x.double().pow(2).mean(-1, keepdim=True) + 0.1) ** -0.5)
    dx, dgamma = norm_backward(dy, x, gamma, torch.full((2, 3), 2.0))
    assert (dx.dtype, dgamma.dtype) == (bfloat16, float32)
    assert_rounded_once(dgamma, 2 * (dy.double() * x).sum((0, 1)))


def test_fp32_tables_and_gradients_are_rounded_to_the_dtype_of_the_input():
    x, dy = randn(1, 5, 3, 16, dtype=bfloat16), randn(1, 5, 3, 16)
    tables = [randn(1, 5, 1, 16).requires_grad_() for _ in range(2)]
    narrow = [table.bfloat16() for table in tables]
    actual = rotary(x, *tables), *rotary_backward(dy, x, *tables)
    assert {result.dtype for result in actual} == {bfloat16}
    expected = rotary(x, *narrow), *rotary_backward(dy.bfloat16(), x, *narrow)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("trained", [(False, False), (True, False), (False, True)])
def test_table_gradients_are_unwritten_unless_a_table_requires_one(trained):
    x, dy = randn(1, 5, 3, 8), randn(1, 5, 3, 8)
    tables = [randn(1, 5, 1, 8).requires_grad_(flag) for flag in trained]
    dx, *dtables = rotary_backward(dy, x, *tables)
    assert all((dtable.isfinite() if any(trained) else dtable.isnan()).all() for dtable in dtables)
    assert torch.equal(dx, rotary_backward(dy, dy, *tables)[0])


def test_rotary_keeps_its_input_even_for_constant_tables():
    x, table = randn(1, 5, 3, 8).requires_grad_(), randn(1, 5, 1, 8)
    y = rotary(x, table, table)
    assert y.grad_fn.saved_tensors[0] is x


def test_the_derivative_ignores_rotate():
    inputs, dy = [randn(1, 5, 3, 8), randn(1, 5, 1, 8), randn(1, 5, 1, 8)], randn(1, 5, 3, 8)
    with torch.autocast("cpu"):
        y, *grads = result_and_gradients(partial(rotary, rotate=turning_matrix(8, "interleave").float()), inputs, dy)
    torch.testing.assert_close(y, rotary(*inputs, "interleave"))
    torch.testing.assert_close(grads, result_and_gradients(rotary, inputs, dy)[1:])


def refusal(message):
    return pytest.raises(RuntimeError, match=re.escape(message)) if message else contextlib.nullcontext()


@pytest.mark.parametrize(
    ("mode", "shape", "table", "dtype", "forward", "backward"),
    [
        ("quarter", (1, 5, 3, 8), (1, 5, 1, 8), float32, "rotary_mode", "rotary_mode"),
        ("half", (1, 5, 3, 8), (1, 5, 1, 8), float64, "fp16, bf16 or fp32", "fp16, bf16 or fp32"),
        ("half", (1, 5, 3, 8), (1, 5, 1, 4), float32, "layout", "layout"),
        ("half", (1, 5, 3, 8), (5, 1, 8), float32, "layout", "layout"),
        ("half", (5, 8), (5, 8), float32, "layout", "layout"),
        ("half", (2, 5, 3, 8), (1, 5, 3, 8), float32, "layout", "layout"),
        ("half", (2, 5, 3, 8), (1, 1, 1, 8), float32, "layout", "layout"),
        ("half", (5, 3, 8), (5, 3, 8), float32, "", ""),
        ("interleave", (5, 3, 8), (5, 3, 8), float32, "layout", "layout"),
        ("interleave", (2, 5, 3, 8), (2, 5, 1, 8), float32, "layout", "layout"),
        ("half", (1, 5, 3, 7), (1, 5, 1, 7), float32, "even", "even"),
        ("half", (1, 2, 2, 894), (1, 2, 1, 894), float32, "", ""),
        ("half", (1, 2, 2, 896), (1, 2, 1, 896), float32, "below 896", "below 896"),
        ("half", (1, 2, 999, 2), (1, 2, 1, 2), float32, "", ""),
        ("half", (1, 2, 1000, 2), (1, 2, 1, 2), float32, "B and N", "B and N"),
        ("half", (1000, 2, 2, 2), (1, 2, 1, 2), float32, "B and N", "B and N"),
        ("half", (1, 100_001, 2, 2), (1, 100_001, 1, 2), float32, "", ""),
        ("interleave", (1, 100_001, 1, 2), (1, 100_001, 1, 2), float32, "", ""),
        ("half", (40, 2, 40, 2), (1, 2, 1, 2), float32, "", ""),
        ("interleave", (27, 2, 37, 2), (1, 2, 1, 2), float32, "", ""),
        ("interleave", (25, 2, 40, 2), (1, 2, 1, 2), float32, "B * N", "B * N"),
        # BNSD with 11SD tables, where half a head is a multiple of 32 bytes.
        ("half", (2, 8, 2, 32), (1, 1, 2, 32), bfloat16, "", ""),
        ("half", (2, 9, 2, 32), (1, 1, 2, 32), bfloat16, "too short", ""),
        ("half", (1, 99, 2, 32), (1, 1, 2, 32), bfloat16, "", ""),
        ("half", (2, 9, 1, 32), (1, 1, 1, 32), bfloat16, "", ""),
        ("interleave", (2, 9, 2, 32), (1, 1, 2, 32), bfloat16, "", ""),
        ("half", (2, 2, 336, 16), (1, 1, 336, 16), float32, "", ""),
        # And where it is not.
        ("half", (2, 2, 336, 16), (1, 1, 336, 16), bfloat16, "too short", ""),
        ("half", (2, 2, 337, 16), (1, 1, 337, 16), bfloat16, "", ""),
        ("half", (2, 9, 2, 78), (1, 1, 2, 78), bfloat16, "too short", ""),
        ("half", (2, 9, 2, 80), (1, 1, 2, 80), bfloat16, "", ""),
        # BNSD with B1SD tables.
        ("half", (3, 2, 4, 8), (3, 1, 4, 8), float32, "", ""),
        ("half", (4, 2, 4, 8), (4, 1, 4, 8), float32, "", "B < S"),
        ("half", (4, 1, 4, 8), (4, 1, 4, 8), float32, "", ""),
        ("half", (4, 2, 1, 8), (4, 1, 1, 8), float32, "", ""),
        ("half", (4, 4, 2, 8), (4, 4, 1, 8), float32, "", ""),
    ],
)
def test_the_limits_of_rotary(mode, shape, table, dtype, forward, backward):
    x, table = torch.ones(shape, dtype=dtype), torch.ones(table, dtype=dtype)
    with refusal(forward):
        rotary(x, table, table, mode)
    with refusal(backward):
        rotary_backward(x, x, table, table, mode)


@pytest.mark.parametrize(("heads", "message"), [(32, ""), (33, "at most 1024")])
def test_trained_tables_limit_the_batch_times_the_heads(heads, message):
    table = randn(1, 2, 1, 2).requires_grad_()
    with refusal(message):
        rotary(randn(32, 2, heads, 2), table, table).sum().backward()


X, GAMMA, RSTD, HEADS, TABLE = randn(3, 8), randn(8), randn(3, 1), randn(1, 5, 3, 8), randn(1, 5, 1, 8)


@pytest.mark.parametrize(
    ("operator", "arguments", "message"),
    [
        (norm, (X.double(), GAMMA.double()), "fp16, bf16 or fp32"),
        (norm, (X, GAMMA.bfloat16()), "dtype of input"),
        (norm, (X.half(), GAMMA.bfloat16()), "dtype of input"),
        (norm, (GAMMA, GAMMA), "2 to 8"),
        (norm, (X.view(*[1] * 7, 3, 8), GAMMA), "2 to 8"),
        (norm, (X, GAMMA[:1]), "last dimensions"),
        (norm, (X, GAMMA[0]), "last dimensions"),
        (norm, (X, X[None]), "last dimensions"),
        (norm, (X[:, :0], GAMMA[:0]), "gamma must not be empty"),
        (norm, (X, GAMMA, -1e-6), "negative"),
        (norm_backward, (X, X, GAMMA.bfloat16(), RSTD), "dtype of input"),
        (norm_backward, (X, X.bfloat16(), GAMMA, RSTD), "dy must be"),
        (norm_backward, (X[:1], X, GAMMA, RSTD), "dy must be"),
        (norm_backward, (X, X, GAMMA, RSTD.bfloat16()), "rstd must be"),
        (norm_backward, (X, X, GAMMA, RSTD.T), "rstd must be"),
        (norm_backward, (X, X, GAMMA, X), "rstd must be"),
        (rotary, (HEADS, TABLE, HEADS), "one shape"),
        (rotary, (HEADS, TABLE, TABLE, "half", X), "rotate must be"),
        (rotary_backward, (HEADS, TABLE, TABLE.clone().requires_grad_(), TABLE), "shaped like grad"),
        (swiglu, (X.double(),), "fp16, bf16 or fp32"),
        (swiglu, (X[0, 0],), "1 to 8"),
        (swiglu, (X.view(*[1] * 7, 3, 8),), "1 to 8"),
        (swiglu, (X, 2), "out of range"),
        (swiglu, (X, -3), "out of range"),
        (swiglu, (X, 0), "even"),
        (swiglu_backward, (X[:1], X, 0), "even"),
        (swiglu_backward, (X, X), "grad_output must be"),
        (swiglu_backward, (X[:, :4].bfloat16(), X), "grad_output must be"),
    ],
)
def test_what_the_vendor_rejects(operator, arguments, message):
    with refusal(message):
        operator(*arguments)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: norm(x, GAMMA)[0], (0, 8)),
        (lambda x: rotary(x, TABLE[:, :0], TABLE[:, :0]), (1, 0, 3, 8)),
        (lambda x: rotary(x, TABLE[:, :0], TABLE[:, :0], "interleave"), (1, 0, 3, 8)),
        (swiglu, (0, 8)),
    ],
)
def test_an_empty_input_passes_the_forward_and_not_the_backward(function, shape):
    y = function(randn(*shape).requires_grad_())
    assert y.shape[:-1] == shape[:-1]
    with refusal("must not be empty"):
        y.sum().backward()


@pytest.mark.parametrize(("operator", "shapes", "keywords"), [CASES[0], CASES[5], CASES[-1]])
def test_a_backward_operator_has_no_derivative(operator, shapes, keywords):
    x, *rest = (randn(*shape).requires_grad_() for shape in shapes)
    y = operator(x, *rest, **keywords)
    (dx,) = torch.autograd.grad((y[0] if operator is norm else y).sum(), x, create_graph=True)
    with refusal("no derivative"):
        dx.sum().backward()


NEWER_ARGUMENTS = {"rotate", "x_dtype", "weight_dtype", "scale_dtype", "per_token_scale_dtype"}


@pytest.mark.parametrize(
    ("variable", "release", "lacks"),
    [("TORCH_NPU_WHEEL", "2.14", ()), ("OLDEST_TORCH_NPU_WHEEL", "2.7.1", NEWER_ARGUMENTS)],
)
def test_signatures_are_those_of_the_wheel(variable, release, lacks):
    if variable not in os.environ:
        pytest.skip(f"set {variable} to a torch_npu {release} wheel")
    with zipfile.ZipFile(os.environ[variable]) as wheel:
        declarations = wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    for_experts = [getattr(emulator, x) for x in emulator.__all__ if x.startswith(("npu_grouped", "npu_moe"))]
    for operator in norm, norm_backward, rotary, rotary_backward, swiglu, swiglu_backward, *for_experts:
        # The operators are registered with `input` where the declarations have `self`.
        declaration = re.search(rf"func: ({operator.__name__}\(.*)", declarations)[1]
        schema = torch._C.parse_schema(declaration.replace("Tensor self", "Tensor input"))
        empty, signature = inspect.Parameter.empty, inspect.signature(operator, eval_str=True)
        theirs = [(x.name, x.default_value if x.has_default_value() else empty, x.kwarg_only) for x in schema.arguments]
        ours = [x for x in signature.parameters.values() if x.name not in lacks]
        assert [(x.name, x.default, x.kind is x.KEYWORD_ONLY) for x in ours] == theirs
        assert len(getattr(signature.return_annotation, "__args__", [torch.Tensor])) == len(schema.returns)
