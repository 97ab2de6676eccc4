"""The CUDA backends with no GPU: on stand-ins that keep flash-attn's documented rules, and on fake CUDA tensors.

Set FLASH_ATTN_SOURCES to real interface files, separated as in PATH, to give the stand-ins those signatures.
"""

import ast
import inspect
import itertools
import os
import sys
import types
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention import OPERATOR, prepare
from mm_fsdp_ops.ops.attention.kernels import flash_attn, flash_base, torch_cuda
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Scoring
from mm_fsdp_ops.ops.attention.verify import oracle
from mm_fsdp_ops.ops.attention.verify.cases import CASES, DROPOUT
from ut.ops.attention.random_cases import random_case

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
        "_flash_attn_fwd": f"{FORWARD} {LENGTHS} {SIDES} qv return_lse",
        "_flash_attn_bwd": f"{BACKWARD} {LENGTHS} {SIDES} lse causal",
    },
}
SOURCES = [path for path in os.environ.get("FLASH_ATTN_SOURCES", "").split(os.pathsep) if path]


def signatures(release):
    if release in SIGNATURES:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return {
            name: [inspect.Parameter(x, kind) for x in names.split()] for name, names in SIGNATURES[release].items()
        }
    found = {}
    for node in ast.parse(Path(release).read_text()).body:
        if isinstance(node, ast.FunctionDef) and any(node.name in names for names in SIGNATURES.values()):
            defaults = [inspect.Parameter.empty] * len(node.args.args) + list(map(ast.literal_eval, node.args.defaults))
            pairs = zip(node.args.args, defaults[-len(node.args.args) :], strict=True)
            found[node.name] = [inspect.Parameter(x.arg, inspect.Parameter.KEYWORD_ONLY, default=y) for x, y in pairs]
    return found


def flash(a):
    """Both passes of a flash kernel, from its arguments by name."""
    q, k, v = a["q"], a["k"], a["v"]
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert q.shape[-1] == v.shape[-1]
    assert q.shape[-1] % 8 == 0
    assert all(x.stride(-1) == 1 for x in (q, k, v))
    packed = a.get("cu_seqlens_q") is not None
    rows = {name: x[None] if packed else x for name, x in a.items() if isinstance(x, torch.Tensor)}
    q, k, v = (rows[name].double().transpose(1, 2).detach().requires_grad_() for name in "qkv")
    lengths, longest = [None, None], k.shape[2]
    if packed:
        assert a["cu_seqlens_q"].dtype == a["cu_seqlens_k"].dtype == torch.int32
        lengths, longest = [a[f"cu_seqlens_{side}"].diff().tolist() for side in "qk"], a["max_seqlen_k"]
        assert a["max_seqlen_q"] >= max(lengths[0])
        assert longest >= max(lengths[1])
    # A side of max_seqlen_k or more counts as unbounded, and an unbounded side beside a bounded one as max_seqlen_k.
    window = a.get("window_size") or (a["window_size_left"], a["window_size_right"])
    window = [-1 if side is None or side >= longest else side for side in window]
    window = [longest if side < 0 <= max(window) else side for side in window]
    causal = a.get("causal") or a.get("is_causal")
    shape = len(q), q.shape[2], k.shape[2]
    seen = oracle.visibility(*shape, causal=causal, window=window, lengths=lengths[0], k_lengths=lengths[1])
    assert seen.any(-1).all(), "the LSE of a query that sees no key differs between the versions"
    seed, kept = None, 1.0
    if dropout := a.get("dropout_p"):
        seed = a["rng_state"] if "dout" in a else torch.randint(2**31, (2,))
        chance = torch.rand(*q.shape[:3], k.shape[2], generator=torch.Generator().manual_seed(int(seed[0])))
        kept = (chance >= dropout) / (1 - dropout)
    with torch.enable_grad():
        keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = q @ keys.mT * a["softmax_scale"]
        scores = (torch.tanh(scores / a["softcap"]) * a["softcap"] if a.get("softcap") else scores).masked_fill(
            ~seen, -1e9
        )
        if "dout" not in a:
            out, lse = (
                ((scores.softmax(-1) * kept) @ values).transpose(1, 2).to(a["q"].dtype),
                scores.logsumexp(-1).float(),
            )
            return *(x.detach()[0] if packed else x.detach() for x in (out, lse)), seed
        lse = rows["lse"] if "lse" in rows else rows["softmax_lse"]
        assert lse.is_contiguous()
        weights = (scores - lse[..., None]).exp()
        dout, out = (rows[name].double().transpose(1, 2) for name in ("dout", "out"))
        surrogate = (dout * ((weights * kept) @ values - weights.sum(-1, keepdim=True) * out)).sum()
    grads = torch.autograd.grad(surrogate, (q, k, v))
    return [
        grad.transpose(1, 2).reshape(a[name].shape).to(a["q"].dtype) for name, grad in zip("qkv", grads, strict=True)
    ]


def stand_in(parameters):
    def kernel(**keywords):
        bound = kernel.__signature__.bind(**keywords)
        bound.apply_defaults()
        results = flash(bound.arguments)
        if "dout" not in keywords:
            return *results[:2], None, results[2]
        for name, grad in zip(("dq", "dk", "dv"), results, strict=True):
            keywords[name].copy_(grad)

    kernel.__signature__ = inspect.Signature(parameters)
    return kernel


@pytest.fixture
def hopper(monkeypatch):
    for module in flash_base, flash_attn, torch_cuda:
        monkeypatch.setattr(module, "capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)


def install(monkeypatch, release, beta=43):
    monkeypatch.setattr("importlib.metadata.version", lambda name: f"4.0.0b{beta}")
    functions = {name: stand_in(parameters) for name, parameters in signatures(release).items()}
    versions = flash_attn.FlashAttn2, flash_attn.FlashAttn4, flash_attn.FlashAttn3
    version = next(version for version in versions if version.packed[0] in functions)
    for other in versions:
        monkeypatch.setitem(sys.modules, other.module, types.SimpleNamespace(**functions) if other is version else None)
    (kernel,) = flash_attn.load()
    return kernel


def check_everything(monkeypatch, kernel):
    monkeypatch.setitem(OPERATOR._loaded, ("auto", "cpu"), (kernel,))
    with mm.record_routes() as routes:
        for case in itertools.chain(CASES.values(), map(random_case, range(80))):
            case.check(torch.float16)
    assert sum(route.kernel == kernel.name for route in routes) > len(routes) / 2
    with mm.record_routes() as routes:
        for case in DROPOUT.values():
            case.check_dropout(torch.float16)
    assert {route.kernel for route in routes} == {kernel.name if kernel.has_dropout else "blockwise"}
    prepare._without_boundaries.clear()


@pytest.mark.parametrize("release", [*SIGNATURES, *SOURCES])
def test_flash_attn(hopper, monkeypatch, release):
    check_everything(monkeypatch, install(monkeypatch, release))


@pytest.mark.parametrize(
    ("changes", "scoring", "allowed"),
    [
        ({}, {}, True),
        ({"causal": False, "max_k": 24}, {}, True),
        ({"max_k": 24}, {}, False),  # cuDNN would anchor the causal mask at the top left.
        ({"causal": False, "max_q": 1}, {}, False),
        ({"left": 3}, {}, False),
        ({"cu_q": torch.tensor([0, 16])}, {}, False),
        ({}, {"dropout": 0.1}, False),
        ({}, {"deterministic": True}, False),
    ],
)
def test_cudnn_gets_only_what_it_computes_as_we_mean_it(monkeypatch, changes, scoring, allowed):
    monkeypatch.setattr(torch, "_fused_sdp_choice", lambda *_, **__: SDPBackend.CUDNN_ATTENTION.value)
    arguments = flash_base.FlashArguments(None, None, 16, 16, True, -1, -1)._replace(**changes)
    q, k = (torch.ones(1, length, 2, 8) for length in (arguments.max_q, arguments.max_k))
    assert torch_cuda._prefers_cudnn(q, k, k, arguments, Scoring(0.1, **scoring)) is allowed


def test_a_release_that_renames_an_argument_is_refused(monkeypatch):
    renamed = {name: names.replace("softcap", "logit_cap") for name, names in SIGNATURES["4"].items()}
    monkeypatch.setitem(SIGNATURES, "renamed", renamed)
    with pytest.raises(mm.UnsupportedError, match="flash-attn-4: this release has no argument softcap"):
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
    check_everything(monkeypatch, torch_cuda.TorchCuda())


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
    spec = AttentionSpec(torch.device("cuda"), torch.bfloat16, 4, 2, 64, 64, 16)
    assert install(monkeypatch, release).gap(spec._replace(**changes)) == gap


def test_releases_with_a_backward_that_would_be_wrong_are_passed_over(monkeypatch):
    with pytest.raises(mm.UnsupportedError, match=r"4\.0\.0b8 has an incomplete backward"):
        install(monkeypatch, "4", beta=8)
    paired = {name: names.replace("window_size_left", "window_size") for name, names in SIGNATURES["2"].items()}
    monkeypatch.setitem(SIGNATURES, "2.6", paired)
    with pytest.raises(mm.UnsupportedError, match="no argument window_size_left"):
        install(monkeypatch, "2.6")
