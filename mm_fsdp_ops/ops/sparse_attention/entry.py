"""Attention to picked keys, in the three forms that models have.

Tensors are `[tokens, heads, width]`, with this rank's real tokens. Picks are as `SparseBatch` returns them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.ops.attention.engine import LocalAttention
from mm_fsdp_ops.ops.attention.kernels.interface import (
    CAUSAL,
    AttentionSpec,
    Band,
    Kernel,
    KernelCall,
    KernelLayout,
    Scoring,
)
from mm_fsdp_ops.ops.attention.prepare import PreparedAttention
from mm_fsdp_ops.ops.attention.routing import FALLBACK, Route, choose_kernel
from mm_fsdp_ops.ops.sparse_attention import schedule
from mm_fsdp_ops.ops.sparse_attention.autograd import attend
from mm_fsdp_ops.ops.sparse_attention.batch import SparseBatch
from mm_fsdp_ops.ops.sparse_attention.buffers import Buffer, Span
from mm_fsdp_ops.ops.sparse_attention.kernels.interface import Picking
from mm_fsdp_ops.sequence.selection import concatenated_ranges


class Options(NamedTuple):
    scale: float
    sinks: Tensor | None = None
    deterministic: bool = False


class Expansion(NamedTuple):
    """How a model makes each head's keys and values from a latent key, whose last channels are rotary."""

    function: Callable[[Tensor], tuple[Tensor, Tensor]]
    """From `[tokens, 1, width]`. The rotary channels end each key, unchanged."""
    rank: int
    """The channels before the rotary ones."""
    value_dim: int
    is_linear: bool
    """False if it has a bias or dropout, say. Then it cannot be moved over to the queries."""


def attend_to_picks(batch: SparseBatch, q: Tensor, k: Tensor, v: Tensor, picks: Tensor, options: Options) -> Tensor:
    """Keys and values that each have their own heads."""
    buffer, spec = batch.buffer(), _spec(batch, q, k.shape[1], v.shape[2], options)
    picking = Picking(picks.shape[2], picks.shape[1], has_gaps=True)

    def prepare() -> PreparedAttention:
        far = schedule.choose_far(batch.settings, spec, spec, picking)
        calls = _near_calls(batch, spec, buffer.spans, picking, far.start) + _far_calls(buffer.spans, 1, far)
        return _prepared(batch, spec, calls, buffer.rows, options, _traffic(buffer, k, v))

    prepared = batch.once((spec, picking, options.scale), prepare)
    return attend(prepared, q, buffer.filled_from(k), buffer.filled_from(v), picks, options.sinks)


def attend_to_latents(
    batch: SparseBatch,
    q: Tensor,
    latents: Tensor,
    expansion: Expansion,
    picks: Tensor,
    has_gaps: bool,
    options: Options,
) -> Tensor:
    """Only the latent keys travel. Near queries read them expanded, and far queries as they are."""
    buffer, (heads, width), rank = batch.buffer(), q.shape[1:], expansion.rank
    near_spec = _spec(batch, q, heads, expansion.value_dim, options)
    far_spec = near_spec._replace(kv_heads=1, head_dim=latents.shape[2], value_dim=rank)
    picking = Picking(picks.shape[2], shared_values=expansion.is_linear, has_gaps=has_gaps)

    def prepare() -> tuple[Tensor, PreparedAttention, PreparedAttention | None]:
        far = schedule.choose_far(batch.settings, near_spec, far_spec if expansion.is_linear else near_spec, picking)
        absorbs = expansion.is_linear and batch.longest > far.start
        rows, spans = _first_keys(buffer.spans, far.start if absorbs else batch.longest)
        calls = _near_calls(batch, near_spec, spans, picking, far.start) + _far_calls(spans, 1, far)
        near = _prepared(batch, near_spec, calls, len(rows), options, _traffic(buffer, latents))
        absorbed = _prepared(batch, far_spec, _far_calls(buffer.spans, 1, far), buffer.rows, options)
        return sent_to(batch.device, rows), near, absorbed if absorbs else None

    rows, near, absorbed = batch.once((near_spec, far_spec, picking, options.scale), prepare)
    keys = buffer.filled_from(latents)
    # The expansion of the identity is the projection's matrix, with any adapter in it. All ranks make this one call,
    # and never on nothing, since FSDP2 may gather a weight in it.
    identity = torch.eye(1 if absorbed is None else rank, keys.shape[2], dtype=keys.dtype, device=keys.device)
    expanded = expansion.function(torch.cat([identity[:, None], keys.index_select(0, rows)]))
    (to_keys, k), (to_values, v) = (each.to(q.dtype).split([len(identity), len(rows)]) for each in expanded)
    out = attend(near, q, k, v, picks, options.sinks)
    if absorbed is None:
        return out

    plain = width - (keys.shape[2] - rank)
    absorbed_q = torch.cat([torch.einsum("thd,rhd->thr", q[..., :plain], to_keys[..., :plain]), q[..., plain:]], -1)
    in_latents = attend(absorbed, absorbed_q, keys, keys[..., :rank], picks, options.sinks)
    return out + torch.einsum("thr,rhd->thd", in_latents, to_values)


def attend_to_entries(
    batch: SparseBatch,
    q: Tensor,
    k: Tensor,
    window: int,
    entries: Tensor,
    size: int,
    picks: Tensor | None,
    options: Options,
) -> Tensor:
    """One softmax over a window of tokens and over pooled entries: those picked, or else all. Values are the keys."""
    recent, pooled = batch.buffer(reach=window - 1), batch.buffer(size)
    spec = _spec(batch, q, k.shape[1], k.shape[2], options)._replace(band=Band(window - 1, 0))
    picking = None if picks is None else Picking(picks.shape[2], shared_values=True)

    def prepare() -> PreparedAttention:
        calls = schedule.dense_calls(recent.spans, spec.band)
        spans = [span._replace(base=recent.rows + span.base) for span in pooled.spans]
        first_far, far_calls = batch.longest, []
        if picking is not None:
            of_entries = spec._replace(longest=batch.longest // size)
            far = schedule.choose_far(batch.settings, of_entries, of_entries, picking)
            first_far, far_calls = far.first_position(size), _far_calls(spans, size, far)
        masking = schedule.masking_kernel(batch.settings.backend, spec._replace(band=CAUSAL))
        near = [span.between(size - 1, first_far) for span in spans]
        calls += schedule.masked_calls(near, size, masking, batch.device.type) + far_calls
        traffic = _traffic(recent, k) + _traffic(pooled, entries)
        return _prepared(batch, spec, calls, recent.rows + pooled.rows, options, traffic)

    prepared = batch.once((spec, size, picking, options.scale), prepare)
    keys = torch.cat([recent.filled_from(k), pooled.filled_from(entries)])
    return attend(prepared, q, keys, keys, picks, options.sinks)


def _spec(batch: SparseBatch, q: Tensor, kv_heads: int, value_dim: int, options: Options) -> AttentionSpec:
    sizes = q.shape[1], kv_heads, q.shape[2], value_dim, batch.longest
    return AttentionSpec(q.device, q.dtype, *sizes, band=CAUSAL, deterministic=options.deterministic)


def _near_calls(
    batch: SparseBatch, spec: AttentionSpec, spans: Sequence[Span], picking: Picking, far: int
) -> list[KernelCall]:
    calls = schedule.dense_calls((span.between(0, picking.picks) for span in spans), CAUSAL)
    masking = schedule.masking_kernel(batch.settings.backend, spec._replace(longest=min(far, spec.longest)))
    masked = (span.between(picking.picks, far) for span in spans)
    return calls + schedule.masked_calls(masked, 1, masking, spec.device.type, spec.heads if picking.heads > 1 else 1)


def _far_calls(spans: Sequence[Span], size: int, far: schedule.Far) -> list[KernelCall]:
    return schedule.far_calls((span.between(far.first_position(size), span.stop) for span in spans), size, far.kernel)


def _first_keys(spans: Sequence[Span], limit: int) -> tuple[np.ndarray, list[Span]]:
    """The buffer's rows that queries before this position read, and those queries' spans in a buffer of just those."""
    near = [span.between(0, limit) for span in spans if span.position < limit]
    counts = {span.base: span.stop for span in sorted(near, key=lambda span: (span.base, span.stop))}
    bases, lengths = (np.array(list(column), np.int64) for column in (counts, counts.values()))
    moved = dict(zip(counts, (np.cumsum(lengths) - lengths).tolist(), strict=True))
    return concatenated_ranges(bases, lengths), [span._replace(base=moved[span.base]) for span in near]


def _traffic(buffer: Buffer, *tensors: Tensor) -> np.ndarray:
    """The bytes that this rank sends, forward and backward."""
    return np.array(buffer.rows_exchanged) * sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in tensors)


def _prepared(
    batch: SparseBatch,
    spec: AttentionSpec,
    calls: list[KernelCall],
    keys: int,
    options: Options,
    traffic: Sequence[int] | np.ndarray = (0, 0),
) -> PreparedAttention:
    """The route names the kernel of the last call, which has the queries that are furthest into a document."""
    dense: Kernel = FALLBACK
    gap = None
    if dense_calls := [call for call in calls if call.kernel is None]:
        longest = max(int(np.diff(call.segments or ()).max()) for call in dense_calls)
        dense, gap = choose_kernel(batch.settings, spec._replace(longest=longest))
    last = next((call.kernel for call in reversed(calls) if call.kernel), dense)
    route = dataclasses.replace(
        Route.of(last, KernelLayout.TND if last is dense else KernelLayout.BNSD, "an indexer picks the keys", gap),
        parallel="local" if batch.shard.group is None else "ring",
        bytes_sent=int(traffic[0]),
        backward_bytes_sent=int(traffic[1]),
    )
    scoring = Scoring(options.scale, deterministic=options.deterministic)
    return PreparedAttention(LocalAttention(dense, calls, batch.shard.count, keys), scoring, route)
