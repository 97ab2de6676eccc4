"""`flash_attention_forward`: reads every argument that a host may pass, and hands a job to the engine."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.ops.attention import autograd as execute
from mm_fsdp_ops.ops.attention.arguments import HEADS_FIRST, Layout, parse_layout
from mm_fsdp_ops.ops.attention.compiled import compiled_attention
from mm_fsdp_ops.ops.attention.context.presharded import CONTIGUOUS_KEY, Split, presharded_job
from mm_fsdp_ops.ops.attention.dense_mask import hidden_by
from mm_fsdp_ops.ops.attention.kernels.interface import Band
from mm_fsdp_ops.ops.attention.layer_mask import check_delivery
from mm_fsdp_ops.ops.attention.prepare import Inputs, local_job
from mm_fsdp_ops.ops.attention.selective_checkpoint import warn_if_recomputing
from mm_fsdp_ops.ops.attention.validation import Request, band_of
from mm_fsdp_ops.sequence.scope import SHARD_KEY, BatchFacts, LayerMask, Offsets

# Hosts leak many keywords, so unknown ones pass. These would change the result.
_EAGER = "Load the model with attn_implementation='eager'."
REFUSED_KEYWORDS = {
    "head_mask": _EAGER,
    "indices": _EAGER,
    "block_indices": _EAGER,
    "sinks": "Pass one logit for each head as s_aux.",
    "learnable_sink": "Pass it as s_aux.",
    "alibi_slopes": "Pass the bias itself as position_bias.",
    "window_size": "Pass it as sliding_window.",
    "scale": "Pass it as scaling.",
    "softmax_scale": "Pass it as scaling.",
    "causal": "Pass it as is_causal.",
    "dropout_p": "Pass it as dropout.",
    "attn_mask": "Pass it as attention_mask.",
    "cu_seqlens_q": "Pass it as cu_seq_lens_q.",
    "cu_seqlens_k": "Pass it as cu_seq_lens_k.",
    "block_table": "Use a dynamic or a static cache, not a paged one.",
    "ring_fa_layout": "Pass ring_in_bnsd=True for BNSD. The choice between SBH and TND follows from the input.",
}
_TENSOR_KEYWORDS = ("position_ids", "position_bias", "s_aux")


def flash_attention_forward(
    module: torch.nn.Module | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | LayerMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    cu_seq_lens_q: Offsets | None = None,
    cu_seq_lens_k: Offsets | None = None,
    input_layout: str = "1NTD",
    ring_in_bnsd: bool = False,
    skip_ulysses: bool = False,
    total_seq_len: int | None = None,
    seq_split_lens: Tensor | None = None,
    skip_flash_attn_recompute: bool = False,
    *,
    output_layout: str | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Exact attention on the best kernel for the tensors' device. Returns `(output, None)`.

    With B rows, N heads, S tokens and head size D, the inputs are `[B, N, S, D]` under 1NTD and BNSD, and
    `[B, S, N, D]` under 1TND and BSND. Keys may have fewer heads, and values another head size. The output is
    `[B, S, N, Dv]`, except under BNSD, where it is `[B, N, S, Dv]`; `output_layout` overrides that.

    `attention_mask` is a `[B, keys]` padding mask, or a 4-D mask that replaces causality, window and boundaries.
    `is_causal`, `position_ids`, `s_aux` (sinks), `position_bias` and `deterministic` are read from `kwargs`.
    docs/attention.md gives the full meaning of each argument.
    """
    layout = parse_layout(input_layout, "input_layout")
    if output_layout is None:
        heads_first_out = layout is Layout.BNSD
    else:
        heads_first_out = parse_layout(output_layout, "output_layout") in HEADS_FIRST
    _check_keywords(kwargs)
    band = _band(module, attention_mask, kwargs.get("is_causal"), sliding_window)
    mask, first_key, filled, facts = _read_mask(attention_mask)
    if facts is None:
        facts = BatchFacts(kwargs.get("position_ids"), shard=kwargs.get(SHARD_KEY))
    if cu_seq_lens_q is None and cu_seq_lens_k is None:
        cu_seq_lens_q, cu_seq_lens_k = facts.q_offsets, facts.k_offsets
    bias = kwargs.get("position_bias")
    if mask is not None and mask.requires_grad and mask.dim() == 4:
        mask, bias = ~hidden_by(mask.detach()), mask if bias is None else mask + bias
    tokens = 2 if layout in HEADS_FIRST else 1
    if filled is not None and key.dim() == value.dim() == 4 and filled < key.shape[tokens] == value.shape[tokens]:
        key, value = key.narrow(tokens, 0, filled), value.narrow(tokens, 0, filled)

    deterministic = bool(kwargs.get("deterministic")) or torch.are_deterministic_algorithms_enabled()
    active = settings.active or settings.DEFAULTS
    request = Request(layout, band, scaling, softcap, dropout, deterministic, ring_in_bnsd, first_key, active)
    inputs = Inputs(query, key, value, bias, kwargs.get("s_aux"), mask, facts.positions, cu_seq_lens_q, cu_seq_lens_k)
    split = Split(skip_ulysses, total_seq_len, seq_split_lens, kwargs.get(CONTIGUOUS_KEY, False))
    if skip_flash_attn_recompute and not torch.compiler.is_compiling():
        warn_if_recomputing()
    device_type = query.device.type
    if torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            out = _attend(module, request, _autocast(inputs, torch.get_autocast_dtype(device_type)), facts, split)
    else:
        out = _attend(module, request, inputs, facts, split)
    return out.transpose(1, 2) if heads_first_out else out, None


def _attend(module: object, request: Request, inputs: Inputs, facts: BatchFacts, split: Split) -> Tensor:
    if facts.shard is not None or split.may_be_sharded():
        return _attend_across_ranks(module, request, inputs, facts, split)
    split.require_whole(request, inputs)
    if torch.compiler.is_compiling():
        return compiled_attention(request, inputs)
    check_delivery(inputs, facts)
    return execute.attend(local_job(request, inputs), request.layout in HEADS_FIRST, *inputs[:5])


@torch.compiler.disable
def _attend_across_ranks(module: object, request: Request, inputs: Inputs, facts: BatchFacts, split: Split) -> Tensor:
    check_delivery(inputs, facts)
    if split.replicated:
        job = local_job(request, inputs)
    elif facts.shard is not None:
        job = facts.shard.job(request, inputs)
    else:
        job = presharded_job(module, request, inputs, split)
    return execute.attend(job, request.layout in HEADS_FIRST, *inputs[:5])


def _autocast(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    """As for SDPA. Under autocast, RoPE often leaves q and k in fp32 beside a bf16 v."""
    q, k, v, *rest = inputs
    q, k, v = (x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v))
    return Inputs(q, k, v, *rest)  # type: ignore[arg-type]


def _check_keywords(kwargs: dict[str, Any]) -> None:
    for name in kwargs:  # Not items(): torch.compile would guard on every value that a host leaks.
        if name in REFUSED_KEYWORDS and kwargs[name] is not None:
            raise UnsupportedError(f"The attention argument {name} is not supported. {REFUSED_KEYWORDS[name]}")
        if name in _TENSOR_KEYWORDS and kwargs[name] is not None and not isinstance(kwargs[name], Tensor):
            raise InputError(f"{name} must be a tensor, not a {type(kwargs[name]).__name__}.")
        if name == "output_attentions" and kwargs[name] and not torch.compiler.is_compiling():
            warn_once(f"Fused attention has no weights to return for output_attentions. {_EAGER}")


def _band(module: object, mask: object, causal: bool | None, window: Any) -> Band:
    """The mask function's word is final, since it is all that the eager model goes by.

    GPT-2 in transformers 4, for one, passes `is_causal=False` whenever it has a mask.
    """
    if not isinstance(mask, LayerMask):
        return band_of(getattr(module, "is_causal", True) if causal is None else causal, window)
    if mask.band.windowed:
        window = tuple(-1 if side is None else side for side in mask.band)
    return band_of(mask.band.right == 0, window)


def _read_mask(mask: object) -> tuple[Tensor | None, int | None, int | None, BatchFacts | None]:
    """The mask tensor, its column for key 0, the number of keys to use, and the facts that it carries."""
    if mask is None:
        return None, None, None, None
    if isinstance(mask, LayerMask):
        return mask.padding, mask.first_key, mask.filled, mask.facts
    if isinstance(mask, Tensor) and mask.dim() in (2, 4):
        return mask, None, mask.shape[1] if mask.dim() == 2 else None, None
    given = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
    raise InputError(f"attention_mask is {given}. Pass None, a [rows, keys] padding mask or a 4-D mask.")
