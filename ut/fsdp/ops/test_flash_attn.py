"""The routing table, as the Ascend operator sees it, and the work that a route may cost."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import mm_fsdp_ops as mm
from mm_fsdp_ops import emulator
from mm_fsdp_ops.ops.attention.kernels import npu, torch_cpu
from mm_fsdp_ops.ops.attention.verify.case import Case
from ut import models
from ut.ranks import run_ranks

PACKED = {"lengths": (3, 9)}
# fmt: off
TABLE = [
    # input   documents                    alone, Ulysses  ring   ring_in_bnsd  output
    ("1NTD", {},                           "BNSD",         "SBH", "BNSD",       "BSND"),
    ("1TND", {},                           "BNSD",         "SBH", "BNSD",       "BSND"),
    ("1NTD", {"lengths": (12,)},           "BNSD",         "SBH", "BNSD",       "BSND"),
    ("1NTD", {"batch": 2},                 "BNSD",         "SBH", "BNSD",       "BSND"),
    ("1NTD", PACKED,                       "TND",          "TND", "TND",        "BSND"),
    ("1TND", PACKED,                       "TND",          "TND", "TND",        "BSND"),
    ("BSND", {"batch": 2},                 "BSND",         "SBH", "BNSD",       "BSND"),
    ("BNSD", {"batch": 2},                 "BNSD",         "SBH", "BNSD",       "BNSD"),
]
# fmt: on


def spy_on_operators(setattr_):
    """Record each operator call, and hide the emulator's own work from any dispatch mode."""
    calls = []
    for name in emulator.__all__:
        real = getattr(emulator, name)

        def spy(*args, _real=real, **kwargs):
            calls.append({"layout": next(x for x in args if isinstance(x, str)), "query": args[0], **kwargs})
            with _disable_current_modes():
                return _real(*args, **kwargs)

        setattr_(emulator, name, spy)
    return calls


@pytest.fixture
def calls(emulated, monkeypatch):
    return spy_on_operators(monkeypatch.setattr)


def take_route(calls, case, **keywords):
    x = case.leaves(torch.float32)
    q, k, v = (x[name] if case.layout in ("1NTD", "BNSD") else x[name].transpose(1, 2) for name in "qkv")
    calls.clear()
    with mm.record_routes() as routes:
        out, _ = mm.flash_attention_forward(None, q, k, v, input_layout=case.layout, **case.keywords(x) | keywords)
    out.sum().backward()
    (route,) = routes
    assert {call["layout"] for call in calls} == {route.kernel_layout}
    assert route.backend == "npu-emulated"
    return route, {(case.q_len, 4): "BSND", (4, case.q_len): "BNSD"}[out.shape[1:3]]


@pytest.mark.parametrize(("layout", "documents", "kernel", "_ring", "_hinted", "output"), TABLE)
def test_table(calls, layout, documents, kernel, _ring, _hinted, output):
    route, returned = take_route(calls, Case(layout=layout, **documents))
    assert (route.kernel_layout, returned) == (kernel, output)


def _table_across_ranks(sizes):
    mm.apply_transformers_attention_patch("npu-emulated")
    state = mm.init_parallel_state(**sizes, presharded=True)
    calls = spy_on_operators(setattr)
    for layout, documents, alone, ring, hinted, output in TABLE:
        offsets = [0, 12 * state.cp_size] if documents.get("lengths") == (12,) else None
        offsets = [0, 4, 12 * state.cp_size] if documents is PACKED else offsets
        for hint in False, True:
            keywords = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "ring_in_bnsd": hint}
            route, returned = take_route(calls, Case(layout=layout, **documents), **keywords)
            assert (route.kernel_layout, returned) == (alone if state.ring_size == 1 else (ring, hinted)[hint], output)
            assert ("no effect" in route.reason) == (hint and documents is PACKED)
    if state.ring_size > 1:
        shares = torch.full((2, 1), 12 * state.ulysses_size)
        assert take_route(calls, Case(), seq_split_lens=shares)[0].kernel_layout == "TND"
    return route.parallel


@pytest.mark.parametrize(
    ("sizes", "mode"),
    [({"ulysses_size": 2}, "ulysses"), ({"ring_size": 2}, "ring"), ({"ulysses_size": 2, "ring_size": 2}, "hybrid")],
)
def test_table_across_ranks(sizes, mode):
    assert set(run_ranks(2 ** len(sizes), _table_across_ranks, sizes, fresh=True)) == {mode}


def test_positions_count_as_offsets_and_padding_goes_to_tnd(calls):
    assert take_route(calls, Case(lengths=(6, 6), by="positions"))[0].kernel_layout == "TND"
    assert take_route(calls, Case(q_len=3, padding=("011",), layout="BNSD"))[0].kernel_layout == "TND"
    assert take_route(calls, Case(q_len=3, padding=("111",)))[0].kernel_layout == "BNSD"


def test_output_layout_overrides_the_table_and_names_ignore_case(calls):
    assert take_route(calls, Case(layout="BNSD"), output_layout="bsnd")[1] == "BSND"
    assert take_route(calls, Case(), output_layout="BNSD")[1] == "BNSD"


def test_a_window_is_one_call_in_band_mode(calls):
    take_route(calls, Case(lengths=(2, 7, 3), window=3))
    assert [(call["sparse_mode"], call["pre_tockens"], call["next_tockens"]) for call in calls] == [(4, 2, 0)] * 2


def test_calls_are_split_at_the_segment_limit(calls):
    take_route(calls, Case(q_len=2001, lengths=(1,) * 2001))
    assert [len(call["actual_seq_qlen"]) for call in calls] == [1000, 1000, 1] * 2


def test_calls_are_split_at_the_token_limit(calls, monkeypatch):
    monkeypatch.setattr(npu, "MAX_TOKENS", 7)
    Case(lengths=(3, 4, 5)).check()
    assert [call["actual_seq_qlen"] for call in calls] == [[3, 7], [5]] * 2


def test_one_mask_for_the_device_and_one_cpu_copy_for_the_batch(calls, monkeypatch):
    model = models.build("gpt_oss", num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2)
    copies, numpy = [], torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda self: copies.append(1) or numpy(self))
    for mode in torch.enable_grad, torch.inference_mode:
        for form in models.packed, models.with_offsets:
            with mode():
                batch = form(models.documents([3, 5])) | {"attention_mask": torch.tensor([[1] * 7 + [0]])}
                copies.clear()
                model(**batch)
            assert len(copies) == 1
    assert len({id(call["atten_mask"]) for call in calls if "atten_mask" in call}) == 1


class Copies(TorchDispatchMode):
    """Counts the operations that write a tensor with the head size last, in units of q's size."""

    def __init__(self):
        super().__init__()
        self.elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view and result.dim() and result.shape[-1] == 16:
            self.elements += result.numel()
        return result


@pytest.mark.parametrize(
    ("layout", "documents"), [row[:2] for row in TABLE] + [("1NTD", {"batch": 2, "lengths": (3, 9, 12)})]
)
@pytest.mark.parametrize("name", ["npu-emulated", "torch"])
def test_no_layout_copies(monkeypatch, name, layout, documents):
    spy_on_operators(monkeypatch.setattr)
    grouped = name != "torch" or torch_cpu._reads_grouped_heads()  # Otherwise keys must be repeated.
    case = Case(layout=layout, dims=(16, 16), heads=(4, 2 if grouped else 4), **documents)
    x = case.leaves(torch.float32)
    q, k, v = (x[name].transpose(1, 2).contiguous() for name in "qkv")  # As a projection leaves them.
    q, k, v = (t.transpose(1, 2) if layout in ("1NTD", "BNSD") else t for t in (q, k, v))
    with mm.apply_transformers_attention_patch(name), Copies() as copies:
        out, _ = mm.flash_attention_forward(None, q, k, v, input_layout=layout, **case.keywords(x))
        torch.autograd.grad(out, (q, k, v), out.detach())
    # The CPU kernel runs document by document, so a packed output is joined once.
    assert copies.elements == (out.numel() if name == "torch" and len(case.lengths or ()) > 1 else 0)
