"""Ascend's `npu_fusion_attention` and its grad operator, on the device or through the emulator."""

import functools
import logging
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops import emulator
from mm_fsdp_ops.core.devices import import_torch_npu, sent_to
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.log import log_once
from mm_fsdp_ops.ops.attention.kernels.determinism import deterministic_if
from mm_fsdp_ops.ops.attention.kernels.interface import (
    CAUSAL,
    FULL,
    AttentionSpec,
    Gradients,
    Kernel,
    KernelCall,
    KernelLayout,
    Partial,
    Scoring,
    Segments,
)
from mm_fsdp_ops.sequence.selection import concatenated_ranges

# The vendor's documents give 1K, 2K and 20000 segments a call, and do not say whether K is 1000 or 1024.
MAX_SEGMENTS = 1000
MAX_TOKENS, MAX_HEADS, MAX_HEAD_DIM = 2**20, 256, 768
MAX_BACKWARD_HEAD_DIM = 512
UNBOUNDED = MAX_TOKENS  # Not the vendor's default, INT_MAX: the backward's tiling adds the two sides in 32 bits.
LANES = 8
WHOLE_MASK, BOTTOM_RIGHT_CAUSAL, BAND = 1, 3, 4


@functools.cache
def compressed_mask(device: torch.device) -> Tensor:
    """Stands for a causal mask of any length. Without a mask, the operator ignores its sparse mode."""
    with torch.inference_mode(False):
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu_(1)


class _OperatorCall(NamedTuple):
    """One call of the operator. A packed kernel call that is past the operator's limits takes several."""

    rows: slice
    keys: slice
    lengths: dict[str, list[int]]
    order: tuple[Tensor, Tensor] | None
    """The permutations from the operator's statistics to `[N, T]`, and back. None if they are stored that way."""


class Ascend(Kernel):
    name = "npu_fusion_attention"
    copies_strided = True

    def __init__(self, backend: str, operators: Any) -> None:
        self.backend = backend
        self._operators = operators
        self._sinks_work: dict[torch.device, bool] = {}

    def gap(self, spec: AttentionSpec) -> str | None:
        for what, size, limit in (
            ("query heads", spec.heads, MAX_HEADS),
            ("channels in a head", max(spec.head_dim, spec.value_dim), MAX_HEAD_DIM),
            ("tokens in one document", spec.longest, MAX_TOKENS),
        ):
            if size > limit:
                raise UnsupportedError(
                    f"This call has {size} {what}, but npu_fusion_attention takes at most {limit}. "
                    "Make the call smaller; context parallelism divides heads (Ulysses) and tokens (ring)."
                )
        if spec.dtype == torch.float64:
            return str(spec.dtype)
        if spec.mask not in (None, torch.bool):
            return "additive masks"
        if max(spec.head_dim, spec.value_dim) > MAX_BACKWARD_HEAD_DIM:
            return f"heads wider than {MAX_BACKWARD_HEAD_DIM} in its TND backward"
        if spec.band == (0, 0):
            return "a window of one token in its TND backward"
        return "softcap" if spec.softcap else None

    def has_sinks(self, device: torch.device) -> bool:
        if device not in self._sinks_work:
            self._sinks_work[device] = self._try_sinks(device)
        return self._sinks_work[device]

    def _try_sinks(self, device: torch.device) -> bool:
        """An old torch_npu or CANN raises when given a sink, and Ascend 950 drops it in silence."""
        ones = torch.ones(1, 1, 16, 64, dtype=torch.float16, device=device)
        sink = torch.full((1,), 30.0, dtype=torch.float32, device=device)
        try:
            out = self._operators.npu_fusion_attention(ones, ones * 0, ones, 1, "BNSD", sink=sink)[0]
            return bool(out.max() < 0.5)
        except (RuntimeError, TypeError) as error:
            log_once(logging.INFO, f"Sinks are applied after npu_fusion_attention, which refused them: {error}")
            return False

    def head_dims(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        return max(head_dim, value_dim), value_dim

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Partial:
        heads, layout = q.shape[2], call.layout
        keywords = _keywords(q, k, call, scoring) | {"scale": scoring.scale}
        if scoring.sinks is not None:
            keywords["sink"] = scoring.sinks.float()
        outs, lses, states = [], [], []
        for rows, keys, lengths, order in _operator_calls(call, heads, q.device):
            operands = (_to_layout(x, layout) for x in (q[:, rows], k[:, keys], v[:, keys]))
            out, maxima, sums, _, *state = self._operators.npu_fusion_attention(
                *operands, heads, layout.value, **keywords, **lengths
            )
            lse = maxima[..., 0] + sums[..., 0].log()
            outs.append(_from_layout(out, layout, heads))
            lses.append((lse if order is None else lse.flatten().index_select(0, order[0])).reshape(len(q), heads, -1))
            states.append(dict(zip(("seed", "offset", "numels"), state, strict=True)))
        return Partial(_joined(outs, 1), _joined(lses, 2), states)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: KernelCall, scoring: Scoring
    ) -> Gradients:
        heads, kv_heads, layout = q.shape[2], k.shape[2], call.layout
        keywords = _keywords(q, k, call, scoring) | {"scale_value": scoring.scale}
        parts: list[list[Tensor]] = [[], [], []]
        operator_calls = _operator_calls(call, heads, q.device)
        for (rows, keys, lengths, order), state in zip(
            operator_calls, merged.state or [{}] * len(operator_calls), strict=True
        ):
            lse = merged.lse[:, :, rows]
            if order is not None:
                lse = lse.flatten().index_select(0, order[1])
            if layout is KernelLayout.TND:
                lse = lse.reshape(-1, heads)
            # The operator computes exp(score - max) / sum, so the LSE and 1 stand for the merged statistics.
            maxima = lse[..., None].expand(*lse.shape, LANES).contiguous()
            tensors = [_to_layout(x, layout) for x in (q[:, rows], k[:, keys], v[:, keys], dout[:, rows])]
            saved = {
                "softmax_max": maxima,
                "softmax_sum": torch.ones_like(maxima),
                "attention_in": _to_layout(merged.out[:, rows], layout),
            }
            with deterministic_if(scoring.deterministic):
                grads = self._operators.npu_fusion_attention_grad(
                    *tensors, heads, layout.value, **saved, **keywords, **lengths, **state
                )
            # Releases return four results or five.
            for part, grad, count in zip(parts, grads, (heads, kv_heads, kv_heads), strict=False):
                part.append(_from_layout(grad, layout, count))
        return Gradients(*(_joined(part, 1) for part in parts))


def _keywords(q: Tensor, k: Tensor, call: KernelCall, scoring: Scoring) -> dict[str, Any]:
    keywords: dict[str, Any] = {"keep_prob": 1 - scoring.dropout}
    if scoring.mask is not None:
        # The operator's True means hidden. It broadcasts over heads, or over rows and heads, and nothing else.
        rows, heads = scoring.mask.shape[:2]
        mask = scoring.mask.expand(q.shape[0] if heads > 1 else rows, heads, q.shape[1], k.shape[1])
        keywords.update(atten_mask=~mask, sparse_mode=WHOLE_MASK)
    elif call.band == CAUSAL:
        keywords.update(atten_mask=compressed_mask(q.device), sparse_mode=BOTTOM_RIGHT_CAUSAL)
    elif call.band != FULL:
        before, after = (UNBOUNDED if side is None else side for side in call.band)
        keywords.update(atten_mask=compressed_mask(q.device), sparse_mode=BAND, pre_tockens=before, next_tockens=after)
    return keywords


def _to_layout(x: Tensor, layout: KernelLayout) -> Tensor:
    if layout is KernelLayout.TND:
        return x[0]
    if layout is KernelLayout.SBH:
        return x.transpose(0, 1).flatten(2)
    return x.transpose(1, 2) if layout is KernelLayout.BNSD else x


def _from_layout(x: Tensor, layout: KernelLayout, heads: int) -> Tensor:
    if layout is KernelLayout.TND:
        return x[None]
    if layout is KernelLayout.SBH:
        return x.unflatten(2, (heads, -1)).transpose(0, 1)
    return x.transpose(1, 2) if layout is KernelLayout.BNSD else x


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _operator_calls(call: KernelCall, heads: int, device: torch.device) -> list[_OperatorCall]:
    segments = call.segments
    if segments is None:
        return [_OperatorCall(slice(None), slice(None), {}, None)]
    return call.memo(("npu", heads, device), lambda: _split(segments, heads, device))


def _split(segments: Segments, heads: int, device: torch.device) -> list[_OperatorCall]:
    offsets = np.array(segments)
    operator_calls, first = [], 0
    while first < offsets.shape[1] - 1:
        part = offsets[:, first : first + MAX_SEGMENTS + 1]
        part = part[:, (part - part[:, :1]).max(0) <= MAX_TOKENS]
        q_offsets, k_offsets = part - part[:, :1]
        lengths = {"actual_seq_qlen": q_offsets[1:].tolist(), "actual_seq_kvlen": k_offsets[1:].tolist()}
        rows, keys = (slice(int(side[0]), int(side[-1])) for side in part)
        order = _statistics_order(q_offsets, heads, device) if len(q_offsets) > 2 and heads > 1 else None
        operator_calls.append(_OperatorCall(rows, keys, lengths, order))
        first += part.shape[1] - 1
    return operator_calls


def _statistics_order(offsets: np.ndarray, heads: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """TND statistics are shaped `[T, N]` but stored as one `[N, length]` block for each segment.

    `softmax_layout="TND"` would spare the permutation, but older CANN lacks it and it costs the kernel a shortcut.
    """
    lengths = np.diff(offsets)
    per_token = np.stack([offsets[:-1], lengths]).repeat(lengths, axis=1)
    start, length = sent_to(device, per_token)
    token, head = torch.arange(len(start), device=device), torch.arange(heads, device=device)[:, None]
    stored_at = (start * heads + head * length + token - start).flatten()
    # The way back is one run for each segment and head. Inverting by an int64 scatter would leave the AI Core.
    runs = (offsets[:-1, None] + np.arange(heads) * offsets[-1]).ravel()
    return stored_at, sent_to(device, concatenated_ranges(runs, lengths.repeat(heads)))


def load() -> list[Kernel]:
    return [Ascend("npu", import_torch_npu())]


def load_emulated() -> list[Kernel]:
    return [Ascend("npu-emulated", emulator)]
