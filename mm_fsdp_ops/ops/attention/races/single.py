"""The contenders on one device: this package, the bare kernels, and stock transformers."""

import functools
import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from mm_fsdp_ops import emulator
from mm_fsdp_ops.core.devices import import_torch_npu
from mm_fsdp_ops.core.settings import Settings
from mm_fsdp_ops.ops.attention.entry import flash_attention_forward
from mm_fsdp_ops.ops.attention.kernels.flash_attn import FlashAttn2, FlashAttn3, FlashAttn4
from mm_fsdp_ops.ops.attention.kernels.interface import CAUSAL, AttentionSpec, Kernel
from mm_fsdp_ops.ops.attention.kernels.npu import BOTTOM_RIGHT_CAUSAL, compressed_mask
from mm_fsdp_ops.ops.attention.kernels.torch_cuda import TorchCuda
from mm_fsdp_ops.ops.attention.routing import choose_kernel
from mm_fsdp_ops.ops.race import OURS, Contender
from mm_fsdp_ops.ops.workloads import Workload
from mm_fsdp_ops.sequence.boundaries import prepare_flash_attention_kwargs

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Attention on `[1, T, N, D]` tensors."""
MAX_MASKED_TOKENS = {"cpu": 2**14}
"""Stock SDPA takes a T x T mask for a packed row. Elsewhere the device says when that does not fit."""


def contenders(workload: Workload, backend: str) -> dict[str, Contender | str]:
    makers: dict[str, Callable[[Workload], Attend]] = {"bare kernel": functools.partial(bare, backend=backend)}
    if backend == "npu-emulated" or workload.device.type == "npu":
        for layout in ("TND", "BNSD", "BSND") if len(set(workload.lengths)) == 1 else ():
            makers[f"bare {layout}"] = functools.partial(_ascend, backend=backend, layout=layout)
    if workload.device.type == "cuda":
        for number, version in (2, FlashAttn2), (3, FlashAttn3), (4, FlashAttn4):
            makers[f"flash-attn {number}"] = functools.partial(_flash_attn, module=version.module)
        makers["FlexAttention"] = _flex
        if len(workload.lengths) == 1:
            makers["sdpa cuDNN"] = lambda w: sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(_per_document(w))
    makers |= {"transformers sdpa": stock_sdpa, "transformers flash": _stock_flash}

    entries: dict[str, Contender | str] = {OURS: Contender.of(ours(workload), workload.tensors)}
    for name, make in makers.items():
        try:
            entries[name] = contender = Contender.of(make(workload), workload.tensors)
            contender.run()
        except Exception as error:  # A peer that does not load or fit here is reported, and the others still run.
            entries[name] = f"{type(error).__name__}: {error}".strip().splitlines()[0][:70]
    return entries


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def ours(workload: Workload, **keywords: Any) -> Attend:
    """This package's attention, as every decoder layer but a batch's first calls it."""
    keywords = keywords or {"position_ids": workload.positions()}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flash_attention_forward(None, q, k, v, None, input_layout="1TND", **keywords)[0]

    return attend


def kernel_for(workload: Workload, settings: Settings) -> Kernel:
    """The kernel that this package runs the workload on."""
    heads = workload.heads
    sizes = heads.query, heads.kv, heads.dim, heads.dim, max(workload.lengths)
    return choose_kernel(settings, AttentionSpec(workload.device, workload.dtype, *sizes, band=CAUSAL))[0]


def bare(workload: Workload, backend: str) -> Attend:
    """The kernel that ours runs on, by its vendor's own entry under autograd, with all arguments made beforehand."""
    if backend == "npu-emulated" or workload.device.type == "npu":
        return _ascend(workload, backend, "TND" if len(workload.lengths) > 1 else "BNSD")
    kernel, dim = kernel_for(workload, Settings(backend)), workload.heads.dim
    if isinstance(kernel, FlashAttn2 | FlashAttn3 | FlashAttn4):
        attend = _flash_attn(workload, kernel.module)
    elif isinstance(kernel, TorchCuda) and len(workload.lengths) > 1:
        attend = _torch_flash(workload)
    else:
        return _per_document(workload)
    extra = kernel.head_dims(dim, dim)[0] - dim
    return (lambda *qkv: attend(*(pad(x, (0, extra)) for x in qkv))[..., :dim]) if extra else attend


def _torch_flash(workload: Workload) -> Attend:
    kernel, lengths, scale = torch.ops.aten._flash_attention_forward, _varlen(workload), workload.heads.dim**-0.5
    return lambda q, k, v: kernel(q[0], k[0], v[0], *lengths, 0.0, True, False, scale=scale)[0][None]


def _varlen(workload: Workload) -> tuple[Tensor, Tensor, int, int]:
    offsets = torch.tensor(workload.offsets, dtype=torch.int32, device=workload.device)
    return offsets, offsets, max(workload.lengths), max(workload.lengths)


def _per_document(workload: Workload) -> Attend:
    def one(*qkv: Tensor) -> Tensor:
        q, k, v = _heads_first(*qkv)
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    if len(workload.lengths) == 1:
        return one
    return lambda *qkv: torch.cat(list(map(one, *(x.split(workload.lengths, 1) for x in qkv))), 1)


def _ascend(workload: Workload, backend: str, layout: str) -> Attend:
    """Equal documents are the same work as one TND row and as a batch of dense rows."""
    operator = (emulator if backend == "npu-emulated" else import_torch_npu()).npu_fusion_attention
    keywords: dict[str, Any] = {"atten_mask": compressed_mask(workload.device), "sparse_mode": BOTTOM_RIGHT_CAUSAL}
    if layout == "TND":
        keywords |= dict.fromkeys(("actual_seq_qlen", "actual_seq_kvlen"), workload.offsets[1:])

    def attend(*qkv: Tensor) -> Tensor:
        rows = [x[0] if layout == "TND" else x[0].unflatten(0, (len(workload.lengths), -1)) for x in qkv]
        rows = _heads_first(*rows) if layout == "BNSD" else rows
        out = operator(*rows, qkv[0].shape[2], layout, scale=workload.heads.dim**-0.5, **keywords)[0]
        return (out.transpose(1, 2) if layout == "BNSD" else out).reshape(qkv[0].shape)

    return attend


def _flash_attn(workload: Workload, module: str) -> Attend:
    """One document takes the dense function, as it does in ours."""
    interface, packed = importlib.import_module(module), len(workload.lengths) > 1
    function = interface.flash_attn_varlen_func if packed else interface.flash_attn_func
    keywords: dict[str, Any] = {"causal": True, "softmax_scale": workload.heads.dim**-0.5}
    if packed:
        keywords |= zip(
            ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), _varlen(workload), strict=True
        )
        # flash-attn 3 had no default for these in 2.7.
        keywords |= dict.fromkeys(inspect.signature(function).parameters.keys() & {"seqused_q", "seqused_k"})

    def attend(*qkv: Tensor) -> Tensor:
        out = function(*(x[0] if packed else x for x in qkv), **keywords)
        out = out[0] if isinstance(out, tuple) else out
        return out[None] if packed else out

    return attend


def _flex(workload: Workload) -> Attend:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    positions = workload.positions()[0]

    def seen(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key <= positions[query])

    mask = torch.compile(create_block_mask)(seen, None, None, len(positions), len(positions), workload.device)
    kernel: Any = torch.compile(flex_attention, dynamic=False)
    return lambda *qkv: kernel(*_heads_first(*qkv), block_mask=mask, enable_gqa=True).transpose(1, 2)


def _layer(workload: Workload) -> Any:
    config = types.SimpleNamespace(_attn_implementation="flash_attention_2")
    groups = workload.heads.query // workload.heads.kv
    return types.SimpleNamespace(is_causal=True, num_key_value_groups=groups, config=config, layer_idx=0, training=True)


def stock_sdpa(workload: Workload) -> Attend:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    mask, tokens, layer = None, sum(workload.lengths), _layer(workload)
    if len(workload.lengths) > 1:
        if tokens > MAX_MASKED_TOKENS.get(workload.device.type, tokens):
            raise MemoryError(f"it needs a {tokens} x {tokens} mask")
        index = torch.arange(tokens, device=workload.device)
        mask = ((index <= index[:, None]) & (index >= (index - workload.positions()[0])[:, None]))[None, None]
    return lambda *qkv: sdpa_attention_forward(layer, *_heads_first(*qkv), mask)[0]


def _stock_flash(workload: Workload) -> Attend:
    """On an NPU this is transformers' own path to npu_fusion_attention."""
    from transformers.integrations.flash_attention import flash_attention_forward as stock

    if workload.device.type == "cpu":
        raise NotImplementedError("it needs a GPU or an NPU")
    layer, keywords = _layer(workload), prepare_flash_attention_kwargs(workload.positions())
    keywords = keywords if len(workload.lengths) > 1 else {}
    return lambda *qkv: stock(layer, *_heads_first(*qkv), None, **keywords)[0]
