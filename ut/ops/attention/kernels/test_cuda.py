"""The CUDA backends with no GPU: on stand-ins that keep flash-attn's documented rules, and on fake CUDA tensors.

ut/vendors/ runs flash-attn's own Python over the same stand-in.
"""

import inspect
import sys
import types
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention import OPERATOR
from mm_fsdp_ops.ops.attention.kernels import flash_attn, flash_base, torch_cuda
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Scoring
from mm_fsdp_ops.ops.attention.races import single
from mm_fsdp_ops.ops.attention.verify.case import Case
from mm_fsdp_ops.ops.workloads import Heads, Workload
from ut.ops.attention.kernels.flash_stand_in import check_everything, fill, flash, on_cpu

LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIDES = "softmax_scale softcap window_size_left window_size_right"
FORWARD, BACKWARD = "q k v causal", "dout q k v out dq dk dv deterministic"
SIGNATURES = {
    "2": {
        "_flash_attn_forward": f"{FORWARD} {SIDES} dropout_p alibi_slopes return_softmax",
        "_flash_attn_backward": f"{BACKWARD} {SIDES} softmax_lse causal dropout_p alibi_slopes rng_state",
        "_flash_attn_varlen_forward": f"{FORWARD} {SIDES} {LENGTHS} dropout_p",
        "_flash_attn_varlen_backward": f"{BACKWARD} {SIDES} {LENGTHS} softmax_lse causal dropout_p rng_state",
    },
    "3, window as a pair": {
        "_flash_attn_forward": f"{FORWARD} {LENGTHS} k_new out softmax_scale softcap window_size",
        "_flash_attn_backward": f"{BACKWARD} {LENGTHS} softmax_lse sequed_q causal softmax_scale softcap window_size",
    },
    "3, window by sides": {
        "_flash_attn_forward": f"{FORWARD} {LENGTHS} {SIDES}",
        "_flash_attn_backward": f"{BACKWARD} {LENGTHS} {SIDES} softmax_lse is_causal",
    },
    "4": {
        "_flash_attn_fwd": f"{FORWARD} {LENGTHS} {SIDES} qv return_lse learnable_sink",
        "_flash_attn_bwd": f"{BACKWARD} {LENGTHS} {SIDES} lse causal",
    },
}
SPEC = AttentionSpec(torch.device("cuda"), torch.bfloat16, 4, 2, 64, 64, 16)


def stand_in(names, calls):
    def kernel(**keywords):
        kernel.__signature__.bind(**keywords)
        calls.append(keywords)
        if "dout" in keywords:
            return fill(keywords)
        out, lse, seed = flash(keywords)
        return out, lse, None, seed

    kernel.__signature__ = inspect.Signature([inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY) for x in names])
    return kernel


def set_capability(monkeypatch, major):
    for module in flash_base, flash_attn, torch_cuda:
        monkeypatch.setattr(module, "capability", lambda device: (major, 0))


@pytest.fixture
def hopper(monkeypatch):
    set_capability(monkeypatch, 9)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)


def install(monkeypatch, release, beta=43, **attributes):
    """The kernel for a stand-in module, whose `calls` lists the keywords that it was given."""
    monkeypatch.setattr("importlib.metadata.version", lambda name: f"4.0.0b{beta}")
    module = types.SimpleNamespace(calls=[], **attributes)
    vars(module).update({name: stand_in(names.split(), module.calls) for name, names in SIGNATURES[release].items()})
    versions = flash_attn.FlashAttn2, flash_attn.FlashAttn4, flash_attn.FlashAttn3
    version = next(version for version in versions if hasattr(module, version.packed[0]))
    for other in versions:
        monkeypatch.setitem(sys.modules, other.module, module if other is version else None)
    (kernel,) = flash_attn.load()
    return kernel


def kernel_of(case, *kernels, **extra):
    """Check a case against the oracle, and name the kernel that ran it."""
    with on_cpu(*kernels), mm.record_routes() as routes:
        case.check(torch.float16, **extra)
    return routes[0].kernel


@pytest.mark.parametrize("release", SIGNATURES)
def test_flash_attn(hopper, monkeypatch, release):
    check_everything(install(monkeypatch, release))


@pytest.mark.parametrize(
    ("major", "beta", "dims", "given"),
    [
        (10, 43, (256, 256), (256, 256)),
        (10, 39, (160, 160), (256, 256)),
        (10, 43, (64, 136), (256, 256)),
        (10, 26, (192, 128), (192, 128)),
        (10, 43, (136, 64), (192, 128)),
        (10, 26, (128, 72), (128, 128)),
        (10, 36, (256, 256), None),
        (10, 43, (264, 264), None),
        (9, 26, (160, 160), (160, 160)),
        (9, 26, (256, 256), (256, 256)),
    ],
)
def test_wide_heads_reach_flash_attn_4_in_a_size_that_it_has(monkeypatch, major, beta, dims, given):
    set_capability(monkeypatch, major)
    kernel = install(monkeypatch, "4", beta)
    assert kernel_of(Case(dims=dims, lengths=(5, 7), window=3), kernel) == (kernel.name if given else "blockwise")
    assert {(x["q"].shape[-1], x["v"].shape[-1]) for x in kernel.interface.calls} == ({given} if given else set())


@pytest.mark.parametrize(("beta", "fused"), [(43, True), (40, False)])
def test_flash_attn_4_gets_the_sinks_where_they_cannot_overflow(hopper, monkeypatch, beta, fused):
    kernel = install(monkeypatch, "4", beta)
    assert kernel_of(Case(sinks=True, lengths=(5, 7)), kernel) == kernel.name
    assert [x.get("learnable_sink") is not None for x in kernel.interface.calls] == [fused, False]


@pytest.mark.parametrize(("release", "runs"), [("3, window as a pair", "2"), ("3, window by sides", "3")])
def test_a_deterministic_backward_goes_to_a_kernel_that_has_one(hopper, monkeypatch, release, runs):
    kernels = {name[0]: install(monkeypatch, name) for name in (release, "2")}
    assert kernel_of(Case(), *kernels.values(), deterministic=True) == f"flash-attn-{runs}"
    assert kernels[runs].interface.calls[-1]["deterministic"] is True
    assert kernel_of(Case(), *kernels.values()) == "flash-attn-3"


@pytest.mark.parametrize("release", ["2", "3, window by sides"])
def test_the_triton_back_end_for_rocm_is_refused(monkeypatch, release):
    with pytest.raises(mm.UnsupportedError, match=f"flash-attn-{release[0]}: its Triton back end for ROCm"):
        install(monkeypatch, release, USE_TRITON_ROCM=True)


def test_rocm_kernels_get_only_what_they_compute_as_cuda_does(hopper, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    kernel = install(monkeypatch, "2", USE_TRITON_ROCM=False)
    assert (kernel.gap(SPEC), kernel.gap(SPEC._replace(softcap=True))) == (None, "softcap")
    assert torch_cuda.TorchCuda().gap(SPEC) == "ROCm"


@pytest.mark.parametrize(
    ("changes", "scoring", "allowed"),
    [
        ({}, {}, True),
        ({"causal": False, "max_k": 256}, {}, True),
        ({"max_k": 256}, {}, False),  # cuDNN would anchor the causal mask at the top left.
        ({"causal": False, "max_q": 1}, {}, False),
        ({"left": 3}, {}, False),
        ({"cu_q": torch.tensor([0, 128])}, {}, False),
        ({}, {"dropout": 0.1}, False),
        ({}, {"deterministic": True}, False),
    ],
)
def test_cudnn_gets_only_what_it_computes_as_we_mean_it(monkeypatch, changes, scoring, allowed):
    assert prefers_cudnn(monkeypatch, changes, scoring) is allowed


@pytest.mark.parametrize(
    ("version", "causal", "lengths", "allowed"),
    [
        (92600, False, (128, 192), False),
        (92600, False, (100, 128), False),
        (91500, True, (100, 100), False),
        (91501, True, (100, 100), True),
        (91002, False, (128, 384), True),
    ],
)
def test_cudnn_gets_no_length_at_which_it_gives_nan(monkeypatch, version, causal, lengths, allowed):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
    assert prefers_cudnn(monkeypatch, {"causal": causal, "max_q": lengths[0], "max_k": lengths[1]}, {}) is allowed


def prefers_cudnn(monkeypatch, changes, scoring):
    monkeypatch.setattr(torch, "_fused_sdp_choice", lambda *_, **__: SDPBackend.CUDNN_ATTENTION.value)
    arguments = flash_base.FlashArguments(None, None, 128, 128, True, -1, -1)._replace(**changes)
    q, k = (torch.ones(1, length, 2, 8) for length in (arguments.max_q, arguments.max_k))
    return torch_cuda._prefers_cudnn(q, k, k, arguments, Scoring(0.1, **scoring))


@pytest.mark.parametrize("argument", ["softcap", "deterministic", "learnable_sink"])
def test_a_release_that_renames_an_argument_is_refused(monkeypatch, argument):
    renamed = {name: names.replace(argument, "other") for name, names in SIGNATURES["4"].items()}
    monkeypatch.setitem(SIGNATURES, "renamed", renamed)
    with pytest.raises(mm.UnsupportedError, match=f"flash-attn-4: this release has no argument {argument}"):
        install(monkeypatch, "renamed")


def test_torchs_flash_kernel(hopper, monkeypatch):
    renames = {"query": "q", "key": "k", "value": "v", "grad_out": "dout", "logsumexp": "lse", "scale": "softmax_scale"}
    renames |= {
        f"{old}_{side}": f"{new}_{side}"
        for old, new in (("cum_seq", "cu_seqlens"), ("max", "max_seqlen"))
        for side in "qk"
    }

    def operator(name, extra):
        names = [renames.get(x.name, x.name) for x in getattr(torch.ops.aten, name).default._schema.arguments]
        return lambda *args, **kwargs: (
            *flash(dict(zip(names, args, strict=False)) | {renames.get(x, x): y for x, y in kwargs.items()}),
            *extra,
        )

    aten = {
        name: operator(name, extra)
        for name, extra in [("_flash_attention_forward", [None] * 2), ("_flash_attention_backward", [])]
    }
    monkeypatch.setattr(torch_cuda, "aten", types.SimpleNamespace(**aten))
    check_everything(torch_cuda.TorchCuda())


@pytest.mark.parametrize(("packed", "cudnn"), [(False, False), (False, True), (True, False)])
def test_torchs_operators_take_our_arguments(monkeypatch, packed, cudnn):
    """Fake tensors check schemas and shapes, and compute nothing."""
    monkeypatch.setattr(torch_cuda, "_prefers_cudnn", lambda *_: cudnn)
    monkeypatch.setattr(torch_cuda, "_like", lambda q, x: x)  # Even a fake copy_ wants a driver, in a CUDA build.
    kernel, scoring = torch_cuda.TorchCuda(), Scoring(0.1)
    with FakeTensorMode():
        shapes = [(16, heads, 64) if packed else (2, 16, heads, 64) for heads in (4, 2, 2)]
        q, k, v = (torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
        offsets = torch.empty(3, dtype=torch.int32, device="cuda") if packed else None
        arguments = flash_base.FlashArguments(offsets, offsets, 16, 16, True, 3 if packed else -1, 0 if packed else -1)
        merged = kernel.flash_forward(q, k, v, arguments, scoring)
        assert merged.out.shape == q.shape
        assert merged.lse.shape == ((4, 16) if packed else (2, 4, 16))
        for state in merged.state, None:
            grads = kernel.flash_backward(q, q, k, v, merged._replace(state=state), arguments, scoring)
            assert [grad.shape for grad in grads] == shapes


@pytest.mark.parametrize(
    ("release", "changes", "gap"),
    [
        ("2", {"dtype": torch.float32}, "torch.float32"),
        ("2", {"head_dim": 264}, "heads wider than 256"),
        ("2", {"softcap": True, "dropout": True}, "dropout with softcap"),
        ("2", {"dropout": True}, None),
        ("4", {"dropout": True}, "dropout"),
    ],
)
def test_gaps(hopper, monkeypatch, release, changes, gap):
    assert install(monkeypatch, release).gap(SPEC._replace(**changes)) == gap


def test_releases_with_a_backward_that_would_be_wrong_are_passed_over(monkeypatch):
    with pytest.raises(mm.UnsupportedError, match=r"4\.0\.0b25 has faults"):
        install(monkeypatch, "4", beta=25)
    paired = {name: names.replace("window_size_left", "window_size") for name, names in SIGNATURES["2"].items()}
    monkeypatch.setitem(SIGNATURES, "2.6", paired)
    with pytest.raises(mm.UnsupportedError, match="no argument window_size_left"):
        install(monkeypatch, "2.6")


@pytest.mark.parametrize(
    ("backend", "lengths", "dtype", "expected"),
    [
        ("auto", (5, 7), torch.float16, "flash_attn_varlen_func"),
        ("auto", (12,), torch.float16, "flash_attn_func"),
        ("auto", (5, 7), torch.float32, "sdpa"),
        ("torch", (5, 7), torch.float16, "torch's flash"),
        ("torch", (12,), torch.float16, "sdpa"),
    ],
)
def test_the_bare_contender_runs_on_the_kernel_that_we_do(hopper, monkeypatch, backend, lengths, dtype, expected):
    """So do the ideal and the classic Ulysses, which are built on it. Meta tensors stand for CUDA ones."""
    spies = {
        name: mock.Mock(side_effect=lambda q, *_, **__: q) for name in ("flash_attn_func", "flash_attn_varlen_func")
    }
    kernels = install(monkeypatch, "2", **spies), torch_cuda.TorchCuda()
    monkeypatch.setitem(OPERATOR._loaded, ("auto", "meta"), kernels)
    monkeypatch.setitem(OPERATOR._loaded, ("torch", "meta"), kernels[1:])
    for name, owner, attribute in [
        ("sdpa", single, "scaled_dot_product_attention"),
        ("torch's flash", torch.ops.aten, "_flash_attention_forward"),
    ]:
        spies[name] = mock.Mock(wraps=getattr(owner, attribute))
        monkeypatch.setattr(owner, attribute, spies[name])
    workload = Workload("test", lengths, Heads(4, 2, 12), dtype, torch.device("meta"))
    assert single.bare(workload, backend)(*workload.tensors[:3]).shape == (1, 12, 4, 12)
    assert [name for name, spy in spies.items() if spy.called] == [expected]
