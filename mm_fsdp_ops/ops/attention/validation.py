"""Checks the arguments of an attention call. This runs once for a batch, and not for each layer."""

import math
from numbers import Real

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.ops.attention.arguments import HEADS_FIRST, Arguments, Layout
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Scoring

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MAX_TOKENS = 2**31 - 1


def checked_spec(arguments: Arguments, shard: bool = False) -> AttentionSpec:
    """Only a `shard` may have no tokens. `longest` is a whole row until the caller has read the boundaries."""
    q, k, v = arguments.query, arguments.key, arguments.value
    tokens, heads = (2, 1) if arguments.layout in HEADS_FIRST else (1, 2)
    _check_tensors(q, k, v, arguments.layout, shard)
    spec = AttentionSpec(
        device=q.device,
        dtype=q.dtype,
        heads=q.shape[heads],
        kv_heads=k.shape[heads],
        head_dim=q.shape[3],
        value_dim=v.shape[3],
        longest=max(q.shape[tokens], k.shape[tokens]),
        batch=len(q),
        q_len=q.shape[tokens],
        k_len=k.shape[tokens],
        band=arguments.band,
        softcap=bool(arguments.softcap),
        dropout=bool(arguments.dropout),
        deterministic=arguments.deterministic,
    )
    if arguments.bias is not None:
        check_per_score(arguments.bias, "position_bias", spec)
    if arguments.sinks is not None:
        _check_sinks(arguments.sinks, spec)
    for offsets in arguments.q_offsets, arguments.k_offsets:
        if isinstance(offsets, Tensor) and offsets.is_floating_point():
            raise InputError(f"The offsets are {offsets.dtype}. Pass cu_seq_lens_q and cu_seq_lens_k as integers.")
    return spec


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, layout: Layout, shard: bool) -> None:
    given = f"query {tuple(q.shape)}, key {tuple(k.shape)} and value {tuple(v.shape)} in layout {layout.value}"
    if not q.dim() == k.dim() == v.dim() == 4:
        raise InputError(f"Got {given}. Pass 4-D tensors; packed tokens go in a batch of one row.")
    tokens, heads = (2, 1) if layout in HEADS_FIRST else (1, 2)
    if any(not x.shape[dim] for x in (q, k, v) for dim in range(4) if not (shard and dim == tokens)):
        raise InputError(f"Got {given}, of which one is empty. Skip the call for an empty batch.")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in DTYPES:
        raise InputError(f"query, key and value are {q.dtype}, {k.dtype} and {v.dtype}. Cast them to one float dtype.")
    if not q.device == k.device == v.device:
        raise InputError(f"query, key and value are on {q.device}, {k.device} and {v.device}. Move them to one device.")
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise InputError(
            f"Got {given}. All three need the same rows, query and key the same head size, and key and value the "
            "same heads and tokens. Check input_layout."
        )
    if q.shape[heads] % k.shape[heads]:
        raise InputError(
            f"Got {given}: {q.shape[heads]} query heads are not a multiple of {k.shape[heads]} key heads. "
            "Check input_layout and the head counts."
        )
    if len(q) * max(q.shape[tokens], k.shape[tokens]) > MAX_TOKENS:
        raise UnsupportedError(f"Got {given}, but kernels count at most {MAX_TOKENS} tokens. Split the batch.")


def checked_scoring(arguments: Arguments, spec: AttentionSpec) -> Scoring:
    scale, softcap, dropout = arguments.scale, arguments.softcap, arguments.dropout
    if scale is not None and not (isinstance(scale, Real) and math.isfinite(scale) and scale > 0):
        raise InputError(f"scaling is {scale!r}. Pass a positive number, or None for 1 / sqrt(head size).")
    if softcap is not None and not (isinstance(softcap, Real) and math.isfinite(softcap) and softcap >= 0):
        raise InputError(f"softcap is {softcap!r}. Pass a positive number, or None for no cap.")
    if not (isinstance(dropout, Real) and 0 <= dropout < 1):
        raise InputError(f"dropout is {dropout!r}. Pass a probability of at least 0 and below 1.")
    return Scoring(float(scale or spec.head_dim**-0.5), softcap or None, float(dropout), arguments.deterministic)


def _check_sinks(sinks: Tensor, spec: AttentionSpec) -> None:
    if sinks.shape != (spec.heads,) or sinks.device != spec.device or not sinks.is_floating_point():
        raise InputError(
            f"s_aux is {sinks.dtype} {tuple(sinks.shape)} on {sinks.device}. Pass one float for each of the "
            f"{spec.heads} query heads, on {spec.device}."
        )


def check_per_score(tensor: Tensor, name: str, spec: AttentionSpec) -> None:
    full = spec.batch, spec.heads, spec.q_len, spec.k_len
    fits = tensor.dim() == 4 and all(size in (1, wanted) for size, wanted in zip(tensor.shape, full, strict=True))
    if not fits or tensor.device != spec.device:
        raise InputError(
            f"{name} is {tuple(tensor.shape)} on {tensor.device}. Pass a 4-D tensor on {spec.device} that "
            f"broadcasts to [rows, heads, queries, keys] = {full}."
        )
