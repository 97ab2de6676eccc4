"""A flash kernel on the CPU that keeps flash-attn's documented rules, and the cases to put through it."""

import itertools
from unittest import mock

import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention import OPERATOR, prepare
from mm_fsdp_ops.ops.attention.verify import oracle
from mm_fsdp_ops.ops.attention.verify.cases import CASES, DROPOUT
from ut.ops.attention.random_cases import random_case


def flash(a):
    """Both passes of a flash kernel, from its arguments by name."""
    q, k, v = a["q"], a["k"], a["v"]
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert q.shape[-1] == v.shape[-1] or (q.shape[-1], v.shape[-1]) == (192, 128)
    assert q.shape[-1] % 8 == 0
    assert all(x.stride(-1) == 1 for x in (q, k, v))
    packed = a.get("cu_seqlens_q") is not None
    rows = {name: x[None] if packed else x for name, x in a.items() if isinstance(x, torch.Tensor)}
    q, k, v = (rows[name].double().transpose(1, 2).detach() for name in "qkv")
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
    keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores, slope = q @ keys.mT * a["softmax_scale"], a["softmax_scale"]
    if cap := a.get("softcap"):
        scores = torch.tanh(scores / cap) * cap
        slope = slope * (1 - (scores / cap) ** 2)
    scores = scores.masked_fill(~seen, -torch.inf)
    if "dout" not in a:
        lse = scores.logsumexp(-1)
        if (sinks := a.get("learnable_sink")) is not None:
            lse = lse.logaddexp(sinks.double()[:, None])
        out = (((scores - lse[..., None]).exp() * kept) @ values).transpose(1, 2)
        return *((x[0] if packed else x).contiguous() for x in (out.to(a["q"].dtype), lse.float())), seed
    # By formula, since autograd is off inside flash-attn's custom operators.
    lse = rows["lse"] if "lse" in rows else rows["softmax_lse"]
    assert lse.is_contiguous()
    weights = (scores - lse[..., None]).exp()
    dout, out = (rows[name].double().transpose(1, 2) for name in ("dout", "out"))
    dscores = weights * (dout @ values.mT * kept - (dout * out).sum(-1, keepdim=True)) * slope
    dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dscores.mT @ q, (weights * kept).mT @ dout))
    grads = zip("qkv", (dscores @ keys, dk, dv), strict=True)
    return [grad.transpose(1, 2).reshape(a[name].shape).to(a["q"].dtype) for name, grad in grads]


def fill(a):
    """The backward pass, into the caller's buffers."""
    for name, grad in zip(("dq", "dk", "dv"), flash(a), strict=True):
        a[name].copy_(grad)
    return a["dq"], a["dk"], a["dv"]


def on_cpu(*kernels):
    """A context in which `auto` tries these kernels for CPU tensors."""
    prepare._without_boundaries.clear()
    return mock.patch.dict(OPERATOR._loaded, {("auto", "cpu"): kernels})


def check_everything(kernel):
    with on_cpu(kernel), mm.record_routes() as routes:
        for case in itertools.chain(CASES.values(), map(random_case, range(80))):
            case.check(torch.float16)
    assert sum(route.kernel == kernel.name for route in routes) > len(routes) / 2
    with on_cpu(kernel), mm.record_routes() as routes:
        for case in DROPOUT.values():
            case.check_dropout(torch.float16)
    assert {route.kernel for route in routes} == {kernel.name if kernel.has_dropout else "blockwise"}
