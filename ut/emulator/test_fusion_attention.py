"""The emulator keeps the vendor's contract, traps included."""

import inspect
import os
import re
import zipfile

import pytest
import torch

from mm_fsdp_ops import emulator
from mm_fsdp_ops.emulator import npu_fusion_attention as forward
from mm_fsdp_ops.emulator import npu_fusion_attention_grad as grad
from mm_fsdp_ops.ops.attention.verify import oracle
from mm_fsdp_ops.ops.verification import assert_close

C = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
I, J = torch.arange(5)[:, None], torch.arange(7)  # noqa: E741
ALL = torch.ones(5, 7, dtype=torch.bool)


def tensors(q_len=5, k_len=7):
    return torch.randn(2, 4, q_len, 8), torch.randn(2, 2, k_len, 8), torch.randn(2, 2, k_len, 8)


def tnd(tokens=5):
    return [x[0].transpose(0, 1) for x in tensors(tokens, tokens)]


def lengths(ends, k_ends=None):
    return {"actual_seq_qlen": ends, "actual_seq_kvlen": k_ends or ends}


@pytest.mark.parametrize(
    ("keywords", "seen"),
    [
        ({}, ALL),
        ({"sparse_mode": 3, "pre_tockens": 0}, ALL),
        ({"atten_mask": J > I + 1}, J <= I + 1),
        ({"atten_mask": (J == I).byte(), "sparse_mode": 1, "next_tockens": 0}, J != I),
        ({"atten_mask": C, "sparse_mode": 2}, J <= I),
        ({"atten_mask": C, "sparse_mode": 3}, J <= I + 2),
        ({"atten_mask": C, "sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0}, (J <= I + 2) & (J >= I + 1)),
        ({"atten_mask": C, "sparse_mode": 4, "pre_tockens": -1}, J >= I + 3),
        (
            {
                "atten_mask": torch.cat([C, (torch.arange(2048) > 1023).expand(1024, -1)]),
                "sparse_mode": 6,
                "prefix": [4, 4],
            },
            (J <= I + 2) | (J < 4),
        ),
    ],
)
def test_modes_with_a_scale_of_one(keywords, seen):
    leaves = [x.requires_grad_() for x in tensors()]
    out = forward(*leaves, 4, "BNSD", **keywords)[0]
    expected = oracle.attention(*(x.double() for x in leaves), seen, scale=1.0).transpose(1, 2)
    assert_close(out, expected, 1e-5)
    for pair in zip(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (out, expected)), strict=True):
        assert_close(*pair, 1e-5)


def test_layouts_agree():
    q, k, v = tensors()
    expected = forward(q, k, v, 4, "BNSD")
    for layout, convert in {
        "BSND": lambda x: x.transpose(1, 2),
        "bsh": lambda x: x.transpose(1, 2).flatten(2),
        "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    }.items():
        out, maxima, *_ = forward(*map(convert, (q, k, v)), 4, layout)
        assert_close(out, convert(expected[0]), 1e-6)
        assert_close(maxima, expected[1], 1e-6)


def test_bias_comes_before_the_scale_and_sinks_count_in_the_statistics():
    (q, k, v), pse, sink = tensors(), torch.randn(1, 4, 5, 7), torch.randn(4)
    out, maxima, sums, *_ = forward(q, k, v, 4, "BNSD", pse, scale=0.5, sink=sink)
    assert_close(
        out.transpose(1, 2),
        oracle.attention(q.double(), k.double(), v.double(), ALL, scale=0.5, bias=pse / 2, sinks=sink),
        1e-5,
    )
    scores = torch.cat([(q @ k.repeat_interleave(2, 1).mT + pse) / 2, sink.view(4, 1, 1).expand(2, 4, 5, 1)], -1)
    assert_close(maxima + sums.log(), scores.logsumexp(-1, keepdim=True).expand(2, 4, 5, 8), 1e-5)


def test_tnd_statistics_are_stored_segment_by_segment():
    q, k, v = (x[:, :2] for x in tnd())
    stored = forward(q, k, v, 2, "TND", **lengths([2, 5]))[1].view(-1, 8)
    by_token = forward(q, k, v, 2, "TND", **lengths([0, 2, 5]), softmax_layout="TND")[1]
    assert torch.equal(stored[torch.tensor([[0, 2], [1, 3], [4, 7], [5, 8], [6, 9]])], by_token)
    assert_close(by_token[0, :, 0], torch.einsum("nd,tnd->tn", q[0], k[:2]).amax(0), 1e-5)


def test_the_grad_operator_uses_the_statistics_that_it_is_handed():
    q, k, v = (x.requires_grad_() for x in tensors())
    out, maxima, sums, *_ = forward(q, k, v, 4, "BNSD")
    dy = torch.randn_like(out)
    merged = {"softmax_max": maxima, "softmax_sum": sums, "attention_in": out}
    parts = [grad(q, k[:, :, keys], v[:, :, keys], dy, 4, "BNSD", **merged) for keys in (slice(3), slice(3, None))]
    dq, dk = torch.autograd.grad(out, (q, k), dy)
    assert_close(parts[0][0] + parts[1][0], dq, 1e-5)
    assert_close(torch.cat([parts[0][1], parts[1][1]], 2), dk, 1e-5)
    assert parts[0][3] is None
    assert parts[0][4].shape == (0,)
    assert_close(grad(q, k, v, dy, 4, "BNSD", **merged | {"softmax_sum": sums * 2})[0], dq / 2, 1e-5)


def test_a_loss_on_the_statistics_gets_no_gradient_and_no_error():
    q, k, v = (x.requires_grad_() for x in tensors())
    forward(q, k, v, 4, "BNSD")[1].sum().backward()
    assert not q.grad.any()


def test_what_the_vendor_leaves_undefined_is_poison():
    hidden_row = (I == 2).expand(5, 7)
    assert forward(*tensors(), 4, "BNSD", atten_mask=hidden_row)[0].isnan().any(-1)[0, 0].tolist() == [0, 0, 1, 0, 0]
    assert forward(*tensors(), 4, "BNSD", atten_mask=~ALL, next_tockens=0)[0].isnan().all()
    assert forward(*tnd(), 4, "TND", **lengths([3, 0]))[0].isnan().any(-1)[:, 0].tolist() == [0, 0, 0, 1, 1]
    assert forward(*tnd(), 4, "TND", **lengths([2, 5], [5, 5]))[0][2:].isnan().all()


def test_rows_that_see_nothing_are_zeroed_when_the_operator_knows_of_them():
    for keywords, shapes in [
        ({"atten_mask": (I == 0).expand(5, 7), "inner_precise": 2}, (5, 7)),
        ({"atten_mask": C, "sparse_mode": 3}, (7, 5)),
    ]:
        out, maxima, sums, *_ = forward(*tensors(*shapes), 4, "BNSD", **keywords)
        assert not out[:, :, 0].any()
        assert (-maxima[:, :, 0] == torch.finfo().max).all()
        assert (sums[:, :, 0] == torch.finfo().max).all()


def test_dropout_overwrites_the_callers_seed():
    inputs = tensors()
    first, second = (forward(*inputs, 4, "BNSD", keep_prob=0.5, seed=1) for _ in range(2))
    assert not torch.equal(first[0], second[0])


REJECTED = {
    "layout": lambda: forward(*tensors(), 4, "1NTD"),
    "unsupported layout 'tnd'": lambda: forward(*tnd(), 4, "tnd", **lengths([5])),
    "head_num is 2": lambda: forward(*tensors(), 2, "BNSD"),
    "dtype": lambda: forward(*(x.double() for x in tensors()), 4, "BNSD"),
    "no dimension": lambda: forward(*tensors(0), 4, "BNSD"),
    "Dk >= Dv": lambda: forward(*tensors()[:2], torch.ones(2, 2, 7, 9), 4, "BNSD"),
    "768": lambda: forward(*[torch.ones(1, 1, 1, 769)] * 3, 1, "BNSD"),
    "keep_prob": lambda: forward(*tensors(), 4, "BNSD", keep_prob=0.0),
    "padding_mask": lambda: forward(*tensors(), 4, "BNSD", padding_mask=ALL),
    "bool or uint8": lambda: forward(*tensors(), 4, "BNSD", atten_mask=ALL.float()),
    "expected one of": lambda: forward(*tensors(), 4, "BNSD", atten_mask=torch.zeros(2, 1, 1, 7).bool()),
    "2048": lambda: forward(*tensors(), 4, "BNSD", atten_mask=J > I, sparse_mode=3),
    "above the diagonal": lambda: forward(*tensors(), 4, "BNSD", atten_mask=~C, sparse_mode=3),
    "band is empty": lambda: forward(
        *tensors(), 4, "BNSD", atten_mask=C, sparse_mode=4, pre_tockens=-1, next_tockens=0
    ),
    "does not take BNSD": lambda: forward(*tensors(), 4, "BNSD", atten_mask=C, sparse_mode=7),
    "sink must be fp32": lambda: forward(*tensors(), 4, "BNSD", sink=torch.ones(4).half()),
    "softmax_layout": lambda: forward(*tensors(), 4, "BNSD", softmax_layout="TND"),
    "varlen kernel": lambda: forward(*tensors(), 4, "BNSD", **lengths([5])),
    "TND needs actual": lambda: forward(*tnd(), 4, "TND"),
    "lists of ints": lambda: forward(*tnd(), 4, "TND", actual_seq_qlen=torch.tensor([5]), actual_seq_kvlen=[5]),
    "more than T": lambda: forward(*tnd(), 4, "TND", **lengths([6])),
    "less than T": lambda: forward(*tnd(), 4, "TND", **lengths([4])),
    "the limit is": lambda: forward(*tnd(1025), 4, "TND", **lengths(list(range(1, 1026)))),
    "sees no key": lambda: forward(*tnd(), 4, "TND", atten_mask=C, sparse_mode=3, **lengths([3, 5], [2, 5])),
    "are needed": lambda: grad(*tensors(), tensors()[0], 4, "BNSD"),
}


@pytest.mark.parametrize("message", REJECTED)
def test_what_the_vendor_rejects(message):
    with pytest.raises(RuntimeError, match=message):
        REJECTED[message]()


@pytest.mark.skipif("TORCH_NPU_WHEEL" not in os.environ, reason="set TORCH_NPU_WHEEL to a torch_npu 2.14 wheel")
@pytest.mark.parametrize("name", [name for name in emulator.__all__ if re.match("npu_.*(attention|indexer)", name)])
def test_signatures_are_those_of_the_wheel(name):
    operator = getattr(emulator, name)
    with zipfile.ZipFile(os.environ["TORCH_NPU_WHEEL"]) as wheel:
        declarations = wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    schema = torch._C.parse_schema(re.search(rf"func: ({operator.__name__}\(.*)", declarations)[1])
    empty, signature = inspect.Parameter.empty, inspect.signature(operator, eval_str=True)
    theirs = [(x.name, x.default_value if x.has_default_value() else empty, x.kwarg_only) for x in schema.arguments]
    assert [(x.name, x.default, x.kind is x.KEYWORD_ONLY) for x in signature.parameters.values()] == theirs
    assert len(signature.return_annotation.__args__) == len(schema.returns)
