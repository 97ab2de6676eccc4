"""`flash_attention_forward`: reads every argument that a model may pass, and runs the call."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.ops.attention.arguments import HEADS_FIRST, Arguments, Layout, band_of, parse_layout
from mm_fsdp_ops.ops.attention.autograd import attend
from mm_fsdp_ops.ops.attention.compiled import compiled_attention
from mm_fsdp_ops.ops.attention.context.presharded import (
    CONTIGUOUS_KEY,
    is_presharded,
    prepare_presharded,
    require_whole,
)
from mm_fsdp_ops.ops.attention.context.sharded import prepare_sharded
from mm_fsdp_ops.ops.attention.dense_mask import hidden_by
from mm_fsdp_ops.ops.attention.kernels.interface import Band
from mm_fsdp_ops.ops.attention.layer_mask import LayerMask, check_delivery
from mm_fsdp_ops.ops.attention.prepare import prepare_local
from mm_fsdp_ops.ops.attention.selective_checkpoint import warn_if_recomputing
from mm_fsdp_ops.sequence.boundaries import Offsets
from mm_fsdp_ops.sequence.record import shard_in
from mm_fsdp_ops.sequence.scope import SCOPE, Boundaries
from mm_fsdp_ops.sequence.shard import Shard

# Models leak many keywords into attention, so unknown ones pass. These would change the result.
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
SPARSE_KEY = "sparse_layer"
"""A hooked sparse layer passes an object under this name, which runs the call in place of the dense kernels."""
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
    """Exact attention on the best kernel for the tensors' device. The signature is that of transformers' functions.

    Shapes have B rows, N heads, S tokens and head size D. docs/attention.md has the routing table and the limits.

    Args:
        module: The calling layer, or None. Its `is_causal` is the default for that keyword.
        query: `[B, N, S, D]` under the layouts 1NTD and BNSD, and `[B, S, N, D]` under 1TND and BSND.
        key: Likewise. It may have fewer heads, which must divide the query's, and another number of tokens.
        value: Shaped like `key`, with any head size Dv.
        attention_mask: None; a `[B, keys]` mask that is 0 on padding; or a 4-D boolean or additive mask that
            broadcasts to `[B, N, queries, keys]`, and replaces causality, window and boundaries.
        dropout: The probability of dropping an attention weight.
        scaling: The factor on the scores. None is `D ** -0.5`.
        sliding_window: The keys that a query sees, its own included, or a `(left, right)` pair with -1 for no bound.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        cu_seq_lens_q: The offsets of packed documents over the flattened batch, from 0, as a tensor or a list.
        cu_seq_lens_k: The same for the keys. Without offsets, a document starts wherever `position_ids` restart.
        input_layout: `1NTD`, `1TND`, `BSND` or `BNSD`. Only the first two may hold several documents in a row.
        ring_in_bnsd: Under a ring, run unpacked input in BNSD and not in SBH.
        skip_ulysses: Every rank holds this call's whole input, so exchange nothing.
        total_seq_len: For callers that shard for themselves, the number of tokens before the split.
        seq_split_lens: For those callers, the tokens on each ring rank: `[ranks]` or `[ranks, documents]`.
        skip_flash_attn_recompute: Warn if a checkpoint recomputes this call. `keep_attention` prevents that.
        output_layout: Any of the four layouts, for the output.
        **kwargs: `is_causal`, which is True if `module` has none; `position_ids`; `s_aux`, which is `[N]` sink logits;
            `position_bias`, which is like an additive mask but gets a gradient; and `deterministic`, for a repeatable
            backward pass, which `torch.use_deterministic_algorithms` sets too. Unknown keywords are ignored.

    Returns:
        `(output, None)`. The output is `[B, S, N, Dv]`, except under BNSD, where it is `[B, N, S, Dv]`.

    Raises:
        InputError: If shapes, dtypes, devices, offsets or positions are malformed or disagree.
        UnsupportedError: For a keyword that would change the result and is not supported, for a size past the device's
            limits, or under `strict` if no fused kernel can run the call.
    """
    layout = parse_layout(input_layout, "input_layout")
    if output_layout is None:
        heads_first_out = layout is Layout.BNSD
    else:
        heads_first_out = parse_layout(output_layout, "output_layout") in HEADS_FIRST
    sparse, indices = kwargs.get(SPARSE_KEY), None
    if sparse is not None:
        sparse.require_own_latents(key, value)
        attention_mask, indices = None, kwargs.pop("indices", None)
    _check_keywords(kwargs)
    band = _band(module, attention_mask, kwargs.get("is_causal"), sliding_window)
    mask, first_key, filled, boundaries = _read_mask(attention_mask)
    if boundaries is None:
        positions, shard = kwargs.get("position_ids"), shard_in(kwargs)
    else:
        positions, shard = boundaries.positions, boundaries.shard
        if cu_seq_lens_q is None and cu_seq_lens_k is None:
            cu_seq_lens_q, cu_seq_lens_k = boundaries.q_offsets, boundaries.k_offsets
    bias = kwargs.get("position_bias")
    if mask is not None and mask.requires_grad and mask.dim() == 4:
        mask, bias = ~hidden_by(mask.detach()), mask if bias is None else mask + bias
    tokens = 2 if layout in HEADS_FIRST else 1
    if filled is not None and key.dim() == value.dim() == 4 and filled < key.shape[tokens] == value.shape[tokens]:
        key, value = key.narrow(tokens, 0, filled), value.narrow(tokens, 0, filled)

    device_type = query.device.type
    autocasting = torch.is_autocast_enabled(device_type)
    if autocasting:
        query, key, value = (_autocast(x, torch.get_autocast_dtype(device_type)) for x in (query, key, value))
    arguments = Arguments(
        query,
        key,
        value,
        bias,
        kwargs.get("s_aux"),
        mask,
        positions,
        cu_seq_lens_q,
        cu_seq_lens_k,
        layout,
        band,
        scaling,
        softcap,
        dropout,
        bool(kwargs.get("deterministic")) or torch.are_deterministic_algorithms_enabled(),
        ring_in_bnsd,
        first_key,
        settings.active or settings.DEFAULTS,
        attention_mask.overlay if isinstance(attention_mask, LayerMask) else None,
    )
    if sparse is not None:
        return sparse.attend(arguments, indices), None
    if skip_flash_attn_recompute and not torch.compiler.is_compiling():
        warn_if_recomputing()

    contiguous = kwargs.get(CONTIGUOUS_KEY, False)
    if shard is not None or (parallel.current is not None and is_presharded(contiguous)):
        run, rest = _attend_across_ranks, (module, shard, skip_ulysses, total_seq_len, seq_split_lens, contiguous)
    else:
        if total_seq_len is not None and not skip_ulysses:
            require_whole(arguments, total_seq_len)
        run, rest = _attend_locally, (module is not None and not heads_first_out,)  # type: ignore[assignment]
    if autocasting:
        with torch.autocast(device_type, enabled=False):
            out = run(arguments, *rest)
    else:
        out = run(arguments, *rest)
    return out.transpose(1, 2) if heads_first_out else out, None


def _attend_locally(arguments: Arguments, dense: bool) -> Tensor:
    if torch.compiler.is_compiling():
        return compiled_attention(arguments) if arguments.overlay is None else _attend_uncompiled(arguments, dense)
    if torch._C._are_functorch_transforms_active():
        _refuse_transforms()
    if SCOPE.get() is not None:
        check_delivery(arguments, None)
    return attend(prepare_local(arguments), arguments, dense)


_attend_uncompiled = torch.compiler.disable(_attend_locally)


@torch.compiler.disable
def _attend_across_ranks(
    arguments: Arguments,
    module: object,
    shard: Shard | None,
    replicated: bool,
    total: int | None,
    shares: Tensor | None,
    contiguous: bool,
) -> Tensor:
    if torch._C._are_functorch_transforms_active():
        _refuse_transforms()
    check_delivery(arguments, shard)
    if replicated:
        return attend(prepare_local(arguments), arguments)
    if shard is not None:
        return attend(prepare_sharded(arguments, shard), arguments)
    return attend(prepare_presharded(arguments, module, total, shares, contiguous), arguments)


def _refuse_transforms() -> NoReturn:
    raise UnsupportedError(f"Fused attention cannot run under torch.func's grad, vmap or jvp. {_EAGER}")


def _autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast as SDPA does. Under autocast, RoPE often leaves q and k in fp32 beside a bf16 v."""
    return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x


def _check_keywords(kwargs: dict[str, Any]) -> None:
    for name in kwargs:  # Not items(): torch.compile would guard on every value that a model leaks.
        if name in REFUSED_KEYWORDS and kwargs[name] is not None:
            raise UnsupportedError(f"The attention argument {name} is not supported. {REFUSED_KEYWORDS[name]}")
        if name in _TENSOR_KEYWORDS and kwargs[name] is not None and not isinstance(kwargs[name], Tensor):
            raise InputError(f"{name} must be a tensor, not a {type(kwargs[name]).__name__}.")
        if name == "output_attentions" and kwargs[name] and not torch.compiler.is_compiling():
            warn_once(f"Fused attention has no weights to return for output_attentions. {_EAGER}")


def _band(module: object, mask: object, causal: bool | None, window: Any) -> Band:
    """A layer's mask decides on causality, and on the window if it has one, since the eager model goes by the mask.

    GPT-2 in transformers 4, for one, passes `is_causal=False` whenever it has a mask.
    """
    if not isinstance(mask, LayerMask):
        return band_of(getattr(module, "is_causal", True) if causal is None else causal, window)
    if mask.band.windowed:
        window = tuple(-1 if side is None else side for side in mask.band)
    return band_of(mask.band.right == 0, window)


def _read_mask(mask: object) -> tuple[Tensor | None, int | None, int | None, Boundaries | None]:
    """The mask tensor, its column for key 0, the number of keys to use, and the boundaries that it carries."""
    if mask is None:
        return None, None, None, None
    if isinstance(mask, LayerMask):
        return mask.padding, mask.first_key, mask.filled, mask.boundaries
    if isinstance(mask, Tensor) and mask.dim() in (2, 4):
        return mask, None, mask.shape[1] if mask.dim() == 2 else None, None
    given = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
    raise InputError(f"attention_mask is {given}. Pass None, a [rows, keys] padding mask or a 4-D mask.")
