"""A NaN, an inf or a value that overflows stays in its own document, or in the padding."""

import pytest
import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.kernels.blockwise import Blockwise
from mm_fsdp_ops.ops.attention.kernels.interface import CAUSAL, KernelCall, KernelLayout, Scoring, Segments
from mm_fsdp_ops.ops.attention.verify.case import Case, results
from mm_fsdp_ops.sequence.selection import Selection

PACKED = {"q_len": 38, "lengths": (19, 7, 12)}
DOCUMENT = range(19, 26)
# The case, and the tokens of the flattened batch that are one document of it.
DOCUMENTS = {
    "packed": (PACKED, DOCUMENT),
    "bidirectional": (PACKED | {"causal": False}, DOCUMENT),
    "window": (PACKED | {"window": 3}, DOCUMENT),
    "long": ({"q_len": 110, "lengths": (35, 40, 35)}, range(35, 75)),
    "more keys": ({"q_len": 6, "k_len": 9, "lengths": (3, 3), "k_lengths": (3, 6)}, range(3)),
    "padded rows": ({"batch": 2, "q_len": 6, "padding": ("111111", "001111")}, range(6)),
}
PADDING = {
    "right": ("11111100", "11100000"),
    "left": ("00111111", "00000111"),
    "gaps": ("11011011", "10111101"),
    "many gaps": ("10" * 20, "1" * 40),
}
KERNELS = {"fused": {}, "fallback": {"softcap": 5.0}}


def attend(case, dtype, dirty, names, value, unread=None, **keywords):
    """The results as `[tokens, ...]`, with `value` in the `dirty` tokens of the named tensors."""
    x = case.leaves(dtype)
    with torch.no_grad():
        for name in names:
            tokens_first = x[name] if name == "dout" else x[name].transpose(1, 2)
            for token in dirty:
                tokens_first[divmod(token, tokens_first.shape[1])] = value
        if unread is not None:
            x["dout"][unread] = 0
    out, _ = mm.flash_attention_forward(None, x["q"], x["k"], x["v"], **case.keywords(x) | keywords)
    found = results(out, x)
    return {name: found[name].transpose(1, 1 if name == "out" else 2).flatten(0, 1) for name in ("out", *"qkv")}


def assert_same_elsewhere(actual, expected, tokens):
    for name in expected:
        others = [token for token in range(len(expected[name])) if token not in tokens]
        assert torch.equal(actual[name][others], expected[name][others]), name


def check_document(case, document, dtype=torch.float32, **keywords):
    clean = attend(case, dtype, [], [], 0, **keywords)
    for name in "q", "k", "v", "dout":
        for value in torch.nan, torch.inf, -torch.inf, torch.finfo(dtype).max:
            found = attend(case, dtype, [document[1]], [name], value, **keywords)
            assert_same_elsewhere(found, clean, document)
            if value is torch.nan:
                assert found["q"][document].isnan().any(), "the NaN was hidden"
                assert found["k"][document].isnan().any(), "the NaN was hidden"
                assert name not in "kv" or found["out"][document].isnan().any(), "the NaN was hidden"


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_document_keeps_it(name, kernel):
    fields, document = DOCUMENTS[name]
    check_document(Case(**fields, **KERNELS[kernel]), document)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_a_document_keeps_it_in_any_dtype(dtype):
    check_document(Case(**PACKED), DOCUMENT, dtype)


def test_a_document_keeps_it_under_a_position_bias():
    check_document(Case(**PACKED, bias=True), DOCUMENT)


def test_a_document_keeps_it_on_the_emulator(emulated):
    check_document(Case(**PACKED), DOCUMENT)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("graded", [False, True])
def test_a_document_that_a_4d_mask_marks_keeps_it(graded, kernel):
    seen = Case(**PACKED).seen()
    mask = torch.randn(seen.shape).masked_fill(~seen, torch.finfo().min) if graded else seen
    check_document(Case(q_len=38, **KERNELS[kernel]), DOCUMENT, attention_mask=mask)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("form", ["2-D", "4-D", "4-D for keys"])
@pytest.mark.parametrize("name", PADDING)
def test_padding_keeps_it(name, form, kernel):
    """As in eager attention, a padded query reads real keys. No loss reads its output."""
    case = Case(batch=2, q_len=len(PADDING[name][0]), padding=PADDING[name], **KERNELS[kernel])
    padded = case.real_tokens() == 0
    mask = {"2-D": ~padded, "4-D": case.seen(), "4-D for keys": ~padded[:, None, None]}[form]
    tokens = padded.flatten().nonzero().flatten().tolist()
    clean = attend(case, torch.float32, [], [], 0, padded, attention_mask=mask)
    for names in "q", "k", "v", "qkv":
        for value in torch.nan, torch.inf, torch.finfo().max:
            found = attend(case, torch.float32, tokens, names, value, padded, attention_mask=mask)
            assert_same_elsewhere(found, clean, tokens)


def test_padding_keeps_it_from_the_sinks():
    x, sinks = torch.randn(1, 2, 5, 4), torch.randn(2, requires_grad=True)
    dirty = torch.cat([x, torch.full((1, 2, 2, 4), torch.nan)], 2)
    padded = mm.flash_attention_forward(None, dirty, dirty, dirty, torch.arange(7)[None] < 5, s_aux=sinks)[0][:, :5]
    clean = mm.flash_attention_forward(None, x, x, x, None, s_aux=sinks)[0]
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), sinks) for out in (padded, clean)))


def test_off_the_cpu_the_fallback_reads_no_value():
    """A meta tensor has none, so whatever would wait for a device raises."""
    every = Selection([(0, 6)])
    call = KernelCall(every, every, KernelLayout.TND, CAUSAL, Segments((0, 2, 6), (0, 2, 6)))
    x = torch.empty(1, 6, 2, 4, device="meta")
    for mask in None, torch.empty(1, 1, 6, 6, device="meta"):
        scoring = Scoring(1.0, mask=mask)
        merged = Blockwise().forward(x, x, x, call, scoring)
        assert Blockwise().backward(x, x, x, x, merged, call, scoring).key.shape == x.shape
