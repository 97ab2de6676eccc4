"""Callers that shard for themselves: MindSpeed-MM's convention, and the contiguous slices of verl and VeOmni."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.agreement import of_every_rank
from mm_fsdp_ops.distributed.splits import near_even
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.ops.attention.arguments import HEADS_FIRST, Arguments
from mm_fsdp_ops.ops.attention.context.compose import checked_shard, compose
from mm_fsdp_ops.ops.attention.geometry import Geometry
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec
from mm_fsdp_ops.ops.attention.prepare import Cache, PreparedAttention, cache_of, cached, prepare_local
from mm_fsdp_ops.sequence.cpu_copies import between_passes, cpu_copies, values_of
from mm_fsdp_ops.sequence.plan import Piece, Plan

CONTIGUOUS_KEY = "contiguous_shards"
"""The keyword by which a `_with_sp` name says that its input is sharded."""
Ranges = list[list[tuple[int, int]]]
"""For each ring rank, the tokens of a row that it holds, in its order."""

_caches: WeakKeyDictionary[ParallelState, Cache] = WeakKeyDictionary()


def is_presharded(contiguous: bool) -> bool:
    """Whether a call that brings no shard may hold a slice of its sequence."""
    state = parallel.current
    return state is not None and state.cp_size > 1 and (state.presharded or contiguous)


def require_whole(arguments: Arguments, total: int) -> None:
    """Raise if `total_seq_len` speaks of more tokens than an unsharded call has."""
    if arguments.query.dim() != 4:
        return
    rows, tokens = len(arguments.query), arguments.query.shape[2 if arguments.layout in HEADS_FIRST else 1]
    if total not in (tokens, rows * tokens):
        raise InputError(
            f"total_seq_len is {total}, but this rank has {tokens} tokens and nothing says who has the rest. "
            "Call init_parallel_state with the parallel sizes and presharded=True."
        )


class _Report(NamedTuple):
    """What each rank tells its group, once for a batch."""

    tokens: int
    agreed: Any
    """All that must be the same on every rank."""
    padding: np.ndarray | None
    positions: np.ndarray | None


def prepare_presharded(
    arguments: Arguments, module: object, total: int | None, shares: Tensor | None, contiguous: bool
) -> PreparedAttention:
    """`total` and `shares` are the caller's `total_seq_len` and `seq_split_lens`."""
    state = parallel.current
    assert state is not None
    if total is None and shares is None and state.is_replicated(module):
        return prepare_local(arguments)
    if contiguous and state.ring_size > 1:
        raise UnsupportedError(
            "A _with_sp implementation means contiguous slices, which the ring does not take. Use ulysses_size alone, "
            "or use flash_attention_2 with shard_batch."
        )
    if shares is not None and not (isinstance(shares, Tensor) and shares.dim() in (1, 2)):
        raise InputError("seq_split_lens must be a tensor, shaped [ring ranks] or [ring ranks, documents].")
    if arguments.has_dense_mask:
        checked_shard(arguments)
    copies = cpu_copies(arguments.mask, arguments.positions, arguments.q_offsets, arguments.k_offsets, shares)
    cache, serials = cache_of(copies, _caches.setdefault(state, {}))
    total = None if total is None else int(total)

    key = arguments.cache_key(), serials, total, state
    # Building is a collective, so ranks must hit or miss the cache together. A shard's shape cannot ensure that. Nor,
    # between passes, can a rank's slice of the mask or the positions, which may be unchanged while another's is not.
    sliced = arguments.mask is not None or arguments.positions is not None
    if (total is None and not any(copies)) or (sliced and between_passes()):
        cache.pop(key, None)

    def build() -> PreparedAttention:
        return _build(arguments, total, state, *values_of(copies)).read_from(copies)

    return cached(cache, key, build)


def _build(
    arguments: Arguments,
    total: int | None,
    state: ParallelState,
    padding: np.ndarray | None,
    positions: np.ndarray | None,
    q_offsets: np.ndarray | None,
    k_offsets: np.ndarray | None,
    shares: np.ndarray | None,
) -> PreparedAttention:
    spec = checked_shard(arguments)
    causal = spec.band.right == 0
    shares = shares if state.ring_size > 1 else None
    if shares is not None:  # Callers pass rank-local offsets beside it, or none.
        _check_shares(shares, state.ring_size, spec.batch)
        q_offsets = k_offsets = np.cumsum([0, *shares.sum(0)]) if shares.ndim == 2 else None
    offsets = None if q_offsets is None else q_offsets.tolist()
    agreed = (
        spec.batch,
        (spec.heads, spec.kv_heads, spec.head_dim, spec.value_dim, spec.dtype),
        spec.band,
        total,
        offsets,
        shares is not None and shares.tolist(),
    )
    reports = _exchange(state, _Report(spec.q_len, agreed, padding, None if offsets else positions))
    counts = [report.tokens for report in reports]
    if total is None and not causal and offsets and {spec.batch * count for count in counts} == {offsets[-1]}:
        return prepare_local(arguments)  # The offsets cover one rank's tokens, so each rank has the whole input.

    length = sum(counts)
    if total is not None and total not in (length, spec.batch * length):
        raise InputError(
            f"total_seq_len is {total}, but the ranks hold {counts} tokens. Pass the length before the split."
        )
    by_offsets = Geometry.of(spec.batch, length, length, q_offsets=q_offsets, k_offsets=k_offsets)
    if by_offsets.documents.queries != by_offsets.documents.keys:
        raise InputError("cu_seq_lens_q and cu_seq_lens_k differ. For sharded input, pass the same global offsets.")
    per_document = state.ring_size > 1 and (by_offsets.packed or (shares is not None and shares.ndim == 2))
    if per_document:
        ranges = _document_ranges(by_offsets, shares, state.ring_size)
    else:
        ranges = _row_ranges(length, shares, state.ring_size, causal)
    ulysses = state.ulysses_size
    expected = [n for held in ranges for n in near_even(sum(stop - start for start, stop in held), ulysses)]
    if counts != expected and state.ring_size > 1:
        raise InputError(
            f"The ranks hold {counts} tokens (ring-major), but MindSpeed-MM's placement gives {expected}. "
            "Split over the ring first and then near-evenly over Ulysses, or use shard_batch."
        )
    geometry = _global_geometry(spec, reports, ranges, q_offsets)
    first = state.cp_rank - state.ulysses_group.rank()
    plan = _plan_of(ranges, geometry, per_document)
    return compose(arguments, spec, plan, per_document or geometry.packed, counts[first : first + ulysses], state)


def _exchange(state: ParallelState, mine: _Report) -> list[_Report]:
    """Every rank's report, in plan order. All later checks read only these, so all ranks refuse or none does."""
    gathered = of_every_rank(mine, state.cp_group)
    if any(report.agreed != gathered[0].agreed for report in gathered):
        raise InputError(
            "Ranks of one group disagree on the rows, heads, dtype, window, total_seq_len or offsets. "
            "Give them the same batch, and pass offsets over the whole sequence, from before the split."
        )
    return [report for _, report in sorted(zip(state.cp_order, gathered, strict=True))]


def _check_shares(shares: np.ndarray, ring_size: int, rows: int) -> None:
    if len(shares) != ring_size or (shares < 0).any() or (shares.ndim == 2 and rows != 1):
        raise InputError(
            f"seq_split_lens is {shares.tolist()!r:.80}. Pass token counts for each of the {ring_size} ring ranks; "
            "counts for each document also need a batch of one row."
        )


def _document_ranges(geometry: Geometry, shares: np.ndarray | None, ring_size: int) -> Ranges:
    """Each document is cut into contiguous pieces in rank order, near-even unless `shares` says otherwise."""
    if geometry.batch != 1:
        raise InputError(
            "Under a presharded ring, packed input must be one row. Flatten the batch, or use shard_batch."
        )
    if shares is None:
        shares = np.array([near_even(length, ring_size) for length in np.diff(geometry.documents.queries).tolist()]).T
    stops = np.cumsum(shares.T).reshape(shares.T.shape).T
    return [
        list(zip((stop - count).tolist(), stop.tolist(), strict=True))
        for stop, count in zip(stops, shares, strict=True)
    ]


def _row_ranges(length: int, shares: np.ndarray | None, ring_size: int, causal: bool) -> Ranges:
    """The zigzag: of `2R` equal chunks, rank `r` holds chunks `r` and `2R - 1 - r`. Other lengths are contiguous."""
    counts = near_even(length, ring_size) if shares is None else shares.tolist()
    chunk = length // (2 * ring_size)
    if counts == [2 * chunk] * ring_size:
        return [
            [(r * chunk, (r + 1) * chunk), (length - (r + 1) * chunk, length - r * chunk)] for r in range(ring_size)
        ]
    if causal and ring_size > 1:
        raise InputError(
            f"A presharded causal ring cuts a row into {2 * ring_size} equal chunks, but the ring ranks hold {counts} "
            f"tokens. Pad the row, pass seq_split_lens as [{ring_size}, 1] for contiguous pieces, or use shard_batch."
        )
    return [[edges] for edges in itertools.pairwise([0, *itertools.accumulate(counts)])]


def _global_geometry(
    spec: AttentionSpec, reports: list[_Report], ranges: Ranges, offsets: np.ndarray | None
) -> Geometry:
    order = np.concatenate([np.arange(start, stop) for held in ranges for start, stop in held]).argsort()

    def whole(parts: list[Any], name: str) -> np.ndarray | None:
        """The ranks' slices put together, or the whole tensor if that is what they all passed."""
        lengths = [None if part is None else part.shape[-1] for part in parts]
        if lengths == [report.tokens for report in reports]:
            return np.concatenate(parts, -1)[..., order]
        if set(lengths) not in ({None}, {len(order)}):
            raise InputError(
                f"{name} covers {lengths} tokens on the ranks. Pass each rank's slice of it, or all of it."
            )
        return parts[0]

    padding = whole([report.padding for report in reports], "attention_mask")
    positions = whole([report.positions for report in reports], "position_ids")
    geometry = Geometry.of(spec.batch, len(order), len(order), padding=padding, positions=positions, q_offsets=offsets)
    if geometry.packed and offsets is None and len(ranges) > 1:
        raise InputError(
            "position_ids restart, but under a ring they do not say how the documents were split. "
            "Pass the global cu_seq_lens_q and cu_seq_lens_k, or seq_split_lens."
        )
    return geometry


def _plan_of(ranges: Ranges, geometry: Geometry, per_document: bool) -> Plan:
    """Each ring rank holds the same ranges of every row. Rows that are all alike are planned as one."""
    offsets, length = geometry.documents.queries, geometry.q_len
    rows = range(geometry.batch if per_document or not geometry.dense else 1)

    def pieces(held: list[tuple[int, int]]) -> Iterator[Piece]:
        for start, stop in ((row * length + start, row * length + stop) for row in rows for start, stop in held):
            while start < stop:
                document = bisect.bisect_right(offsets, start) - 1
                end = min(stop, offsets[document + 1])
                yield Piece(document, start - offsets[document], end - offsets[document])
                start = end

    visible = None if geometry.visible is None else geometry.visible.ravel()
    return Plan(tuple(np.diff(offsets).tolist()), tuple(tuple(pieces(held)) for held in ranges), visible=visible)
