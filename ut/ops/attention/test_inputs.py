"""Boundaries, the caches that hold them, and bad input."""

import gc
import logging
import sys
from pathlib import Path

import pytest
import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention import entry
from mm_fsdp_ops.ops.attention.kernels.blockwise import Blockwise
from mm_fsdp_ops.ops.attention.verify.case import Case, compare, positions_of
from mm_fsdp_ops.sequence import cpu_copies

T = torch.tensor


def call(**changes):
    arguments = {"query": torch.ones(1, 4, 8, 8), "key": torch.ones(1, 2, 8, 8), "attention_mask": None} | changes
    arguments.setdefault("value", arguments["key"])
    return mm.flash_attention_forward(None, **arguments)[0]


def offsets(values):
    return {"cu_seq_lens_q": values, "cu_seq_lens_k": values}


TWO_ROWS = {"query": torch.ones(2, 4, 8, 8), "key": torch.ones(2, 2, 8, 8)}
BAD = [
    ({"input_layout": "TND"}, "input_layout is 'TND'"),
    ({"input_layout": None}, "input_layout is None"),
    ({"output_layout": "SBH"}, "output_layout is 'SBH'"),
    ({"input_layout": "BNSD", **offsets([0, 3, 8])}, "a row has several"),
    ({"input_layout": "BNSD", "position_ids": T([[0, 1, 2, 0, 1, 2, 3, 4]])}, "a row has several"),
    (offsets([0, 5, 3, 8]), "decreases from 5 to 3"),
    (offsets(T([0, 8, 16, 24])), "ends at 24, but the batch has 8 tokens"),
    (offsets([0, 3]), "ends at 3"),
    (offsets([3, 8]), "leading 0"),
    (offsets([0, 2.5, 8]), "list of integers"),
    (offsets(8), "list of integers"),
    (offsets(T([0.0, 8.0])), "as integers"),
    (offsets(T([[0, 8]])), "one flat list"),
    (TWO_ROWS | offsets([0, 3, 16]), "spans two rows"),
    ({"cu_seq_lens_k": [0, 8]}, "Pass both"),
    ({"cu_seq_lens_q": [0, 8], "cu_seq_lens_k": [0, 3, 8]}, "1 documents"),
    (TWO_ROWS | {"cu_seq_lens_q": [0, 4, 8, 16], "cu_seq_lens_k": [0, 8, 12, 16]}, "two rows"),
    ({"position_ids": T([[3, 4, 0, 1, 2, 1, 2, 3]])}, "falls from 2 to 1 at token 5"),
    ({"position_ids": T([[0, 1, 0]])}, "position_ids covers"),
    ({"position_ids": [0, 1]}, "position_ids must be a tensor"),
    ({"query": torch.ones(1, 4, 3, 8), "position_ids": T([[0, 1, 0]])}, "cached keys"),
    ({"key": torch.ones(1, 3, 8, 8)}, "not a multiple of 3"),
    ({"key": torch.ones(1, 2, 8, 4)}, "same head size"),
    ({"key": torch.ones(2, 2, 8, 8)}, "same rows"),
    ({"value": torch.ones(1, 2, 7, 8)}, "same heads and tokens"),
    ({"query": torch.ones(4, 8, 8)}, "4-D"),
    ({"query": torch.ones(1, 4, 0, 8)}, "empty"),
    ({"key": torch.ones(1, 2, 0, 8)}, "empty"),
    ({"key": torch.ones(1, 0, 8, 8)}, "empty"),
    ({"key": torch.ones(1, 2, 8, 8).half()}, "one float dtype"),
    ({"query": torch.ones(1, 4, 8, 8).long(), "key": torch.ones(1, 2, 8, 8).long()}, "one float dtype"),
    ({"key": torch.ones(1, 2, 8, 8, device="meta")}, "one device"),
    ({"attention_mask": torch.ones(1, 9)}, "8 keys"),
    ({"attention_mask": torch.ones(2, 8)}, "1 rows"),
    ({"attention_mask": torch.ones(1, 8, 8)}, "4-D mask"),
    ({"attention_mask": T([[1, 1, 1, 2, 2, 2, 0, 0]])}, "1 for tokens"),
    ({"attention_mask": torch.ones(1, 3, 8, 8)}, "broadcasts"),
    ({"position_bias": torch.ones(4, 8, 8)}, "position_bias"),
    ({"s_aux": torch.ones(2)}, "each of the 4 query heads"),
    ({"sliding_window": 0}, "sliding_window is 0"),
    ({"sliding_window": 2.5}, "sliding_window is 2.5"),
    ({"dropout": 1.0}, "dropout is 1.0"),
    ({"softcap": -1.0}, "softcap is -1.0"),
    ({"scaling": float("nan")}, "scaling is nan"),
    ({"total_seq_len": 16}, "presharded=True"),
]


@pytest.mark.parametrize(("changes", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input_raises_before_any_kernel(backend, monkeypatch, changes, message):
    monkeypatch.setattr(entry, "attend", None)
    with pytest.raises(mm.InputError, match=message):
        call(**changes)


@pytest.mark.parametrize(
    "name",
    [
        *("head_mask", "indices", "alibi_slopes", "window_size", "ring_fa_layout"),
        *("scale", "softmax_scale", "causal", "dropout_p", "attn_mask", "cu_seqlens_q", "cu_seqlens_k"),
    ],
)
def test_arguments_that_would_change_the_result_are_not_swallowed(name):
    call(**{name: None, "use_cache": True, "seq_mask": 3})
    with pytest.raises(mm.UnsupportedError, match=name):
        call(**{name: 1})


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 257, 1, 8), "257 query heads"), ((1, 1, 1, 769), "769"), ((1, 1, 2**20 + 1, 1), "tokens")],
)
def test_sizes_past_the_npu_limits(emulated, shape, message):
    with pytest.raises(mm.UnsupportedError, match=message):
        call(query=torch.ones(shape), key=torch.ones(shape))


def test_a_gap_warns_once_and_says_why(emulated, caplog):
    with mm.record_routes() as routes, caplog.at_level(logging.WARNING):
        call(softcap=1.0)
        call(softcap=2.0)
    assert [(route.backend, route.fallback) for route in routes] == [("torch", True)] * 2
    assert "npu_fusion_attention does not support softcap" in routes[0].reason
    assert len(caplog.records) == 1


def test_strict_refuses_a_gap_and_nothing_else():
    with mm.apply_transformers_attention_patch("npu-emulated", strict=True):
        Case(window=2, sinks=True, dims=(8, 4), padding=("110111111100",)).check()
        with pytest.raises(mm.UnsupportedError, match=r"softcap.*strict=False"):
            call(softcap=1.0)


def test_causality_comes_from_the_keyword_then_the_module():
    module = torch.nn.Module()
    module.is_causal = False

    def attend(_, *tensors, **keywords):
        return mm.flash_attention_forward(module, *tensors, **keywords)

    Case(causal=True).check(attend=attend)
    Case(causal=False).check(attend=attend, is_causal=None)


IMAGE = [[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]]


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([[0, 1, 2, 0, 1]], [0, 3, 5]),
        ([[2, 3, 2], [0, 0, 0]], [0, 2, 3, 4, 5, 6]),
        ([[3, 4, 0, 1, 0, 0]], [0, 2, 4, 5, 6]),
        ([[0, 1, 7, 8]], [0, 4]),
        ([[[0, 1, 2, 3]]] * 3, [0, 4]),
        ([[axis * 2] for axis in IMAGE], [0, 6, 12]),
        ([[[position - 1 for position in axis[1:]]] for axis in IMAGE], [0, 5]),
        ([[[0, 1, 2, 0, 1, 2]], *([axis] for axis in IMAGE)], [0, 3, 6]),
    ],
)
def test_prepare_flash_attention_kwargs(positions, expected):
    keywords = mm.prepare_flash_attention_kwargs(T(positions))
    for side in "qk":
        assert keywords[f"cu_seq_lens_{side}"].tolist() == expected
        assert keywords[f"cu_seq_lens_{side}"].dtype == torch.int32
        assert keywords[f"max_length_{side}"] == int(T(expected).diff().max())


@pytest.mark.parametrize("positions", [[[0]], T([0, 1]), torch.zeros(1, 0), torch.zeros(1, 1, 1, 2)], ids=str)
def test_prepare_refuses_other_shapes(positions):
    with pytest.raises(mm.InputError, match="position_ids"):
        mm.prepare_flash_attention_kwargs(positions)


def test_left_padded_positions_start_no_document(backend):
    Case(q_len=7, padding=("0001111",)).check(position_ids=T([[0, 0, 0, 0, 1, 2, 3]]))
    Case(q_len=7, padding=("1111000",)).check(position_ids=T([[0, 1, 2, 3, 0, 0, 0]]))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_boundaries_changed_in_place_are_read_again(mode):
    x = Case().leaves(torch.float32)
    with mode():
        positions = torch.zeros(1, 12, dtype=torch.long)
        for lengths in (3, 9), (7, 5):
            positions.copy_(positions_of(lengths))
            out = call(query=x["q"], key=x["k"], value=x["v"], position_ids=positions)
            with torch.inference_mode(False):
                compare({"out": out}, {"out": Case(lengths=lengths).expected()["out"]}, 1e-5)


def test_nothing_is_kept_of_a_batch_that_is_gone():
    gc.collect()
    before = len(cpu_copies._copies._entries)
    for _ in range(5):
        call(position_ids=positions_of([3, 5])[None], attention_mask=torch.ones(1, 8))
    assert len(cpu_copies._copies._entries) == before


def test_deterministic_reaches_kernels_that_read_only_the_global_switch(emulated, monkeypatch):
    seen, grad = [], mm.emulator.npu_fusion_attention_grad

    def spy(*args, **kwargs):
        seen.append(torch.are_deterministic_algorithms_enabled())
        return grad(*args, **kwargs)

    monkeypatch.setattr(mm.emulator, "npu_fusion_attention_grad", spy)
    for deterministic in True, False:
        Case().check(deterministic=deterministic)
    assert seen == [True, False]


def test_deterministic_leaves_the_global_switch_alone_for_the_fallback(emulated, monkeypatch):
    """Under the switch, older torch refuses a matmul on a GPU unless CUBLAS_WORKSPACE_CONFIG is set."""
    seen, backward = [], Blockwise.backward

    def spy(*args):
        seen.append(torch.are_deterministic_algorithms_enabled())
        return backward(*args)

    monkeypatch.setattr(Blockwise, "backward", spy)
    Case(softcap=2.0).check(deterministic=True)
    assert seen == [False]


def test_a_warm_call_enters_few_files():
    positions, files = positions_of([8])[None], set()
    call(position_ids=positions)
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename) if event == "call" else None)
    try:
        call(position_ids=positions)
    finally:
        sys.setprofile(None)
    ours = {file for file in files if Path(mm.__file__).parent in Path(file).parents}
    assert 0 < len(ours) <= 10, ours
