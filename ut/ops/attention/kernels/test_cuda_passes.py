"""What reaches the backward pass of flash-attn and of cuDNN, on stand-ins."""

import sys
import types

import pytest
import torch
from torch.nn.attention import SDPBackend

from mm_fsdp_ops.ops.attention import OPERATOR
from mm_fsdp_ops.ops.attention.kernels import flash_attn, flash_base, torch_cuda
from mm_fsdp_ops.ops.attention.verify.case import Case


@pytest.fixture
def use(monkeypatch):
    """Routes CPU tensors to a CUDA kernel."""
    for module in flash_base, flash_attn, torch_cuda:
        monkeypatch.setattr(module, "capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    return lambda kernel: monkeypatch.setitem(OPERATOR._loaded, ("auto", "cpu"), (kernel,))


@pytest.mark.parametrize(("keyword", "switch"), [(False, False), (True, False), (False, True)])
def test_flash_attn_is_deterministic_by_the_keyword_or_by_torchs_switch(use, monkeypatch, keyword, switch):
    asked = []

    def forward(q, softmax_scale, causal, softcap, window_size, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
        return torch.zeros_like(q), torch.zeros(q.shape[:3]).mT

    def backward(
        softmax_scale,
        is_causal,
        softcap,
        window_size,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        deterministic,
    ):
        asked.append(deterministic)

    module = types.SimpleNamespace(_flash_attn_forward=forward, _flash_attn_backward=backward)
    monkeypatch.setitem(sys.modules, flash_attn.FlashAttn3.module, module)
    use(flash_attn.FlashAttn3())
    torch.use_deterministic_algorithms(switch)
    try:
        Case().actual(torch.float16, deterministic=keyword)
    finally:
        torch.use_deterministic_algorithms(False)
    assert asked == [keyword or switch]


def scores_of(q, k, causal, scale):
    """cuDNN takes `[B, N, S, D]`, and anchors its causal mask at the top left."""
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1) & causal, -torch.inf)


def cudnn_forward(q, k, v, bias, with_lse, dropout, causal, debug, *, scale):
    scores = scores_of(q.float(), k.float(), causal, scale)
    out = scores.softmax(-1) @ v.float().repeat_interleave(q.shape[1] // v.shape[1], 1)
    return out.to(q.dtype), scores.logsumexp(-1, keepdim=True), None, None, q.shape[2], k.shape[2], None, None, None


def cudnn_backward(dout, q, k, v, out, lse, seed, offset, bias, cum_q, cum_k, max_q, max_k, dropout, causal, *, scale):
    leaves = [x.detach().float().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        weights = (scores_of(*leaves[:2], causal, scale) - lse).exp()
        values = leaves[2].repeat_interleave(q.shape[1] // v.shape[1], 1)
        surrogate = (dout * (weights @ values - weights.sum(-1, keepdim=True) * out)).sum()
    return [grad.to(q.dtype) for grad in torch.autograd.grad(surrogate, leaves)]


@pytest.mark.parametrize(
    "case", [Case(batch=2, scale=0.7), Case(batch=2, q_len=5, k_len=9, causal=False)], ids=["causal", "cross"]
)
def test_cudnn_differentiates_what_it_computed(use, monkeypatch, case):
    aten = types.SimpleNamespace(
        _scaled_dot_product_cudnn_attention=cudnn_forward, _scaled_dot_product_cudnn_attention_backward=cudnn_backward
    )
    monkeypatch.setattr(torch_cuda, "aten", aten)
    monkeypatch.setattr(torch_cuda, "CUDNN_TILE", 1)
    monkeypatch.setattr(torch, "_fused_sdp_choice", lambda *_, **__: SDPBackend.CUDNN_ATTENTION.value)
    use(torch_cuda.TorchCuda())
    case.check(torch.float16)
