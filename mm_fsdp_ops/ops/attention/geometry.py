"""Which query sees which key: the documents and the padding of one call, worked out on the CPU."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.ops.attention.blocks import Block, blocks_between, blocks_in_groups
from mm_fsdp_ops.ops.attention.kernels.interface import Band, Segments
from mm_fsdp_ops.ops.attention.kernels.spans import key_spans
from mm_fsdp_ops.ops.attention.overlay import Overlay
from mm_fsdp_ops.sequence.boundaries import checked_padding, document_starts, offsets_of, paired_offsets
from mm_fsdp_ops.sequence.plan import Run

MAX_HOLES = 16
"""Each gap in a document's keys costs a kernel call. Past this many, the fallback masks them instead."""


@dataclass(frozen=True, eq=False)
class Geometry:
    batch: int
    q_len: int
    k_len: int
    documents: Segments
    """The query and key offsets of the documents, over the flattened batch."""
    visible: np.ndarray | None = None
    """`[B, k_len]`, False on padded keys. None if there are none."""
    overlay: Overlay | None = None

    @classmethod
    def of(
        cls,
        batch: int,
        q_len: int,
        k_len: int,
        *,
        causal: bool = True,
        padding: np.ndarray | None = None,
        positions: np.ndarray | None = None,
        q_offsets: np.ndarray | None = None,
        k_offsets: np.ndarray | None = None,
    ) -> Geometry:
        """Take the boundaries from offsets, else from positions, else from the rows."""
        visible = checked_padding(padding, batch, k_len)
        queries, keys = (np.arange(batch + 1) * length for length in (q_len, k_len))
        if q_offsets is not None or k_offsets is not None:
            queries, keys = paired_offsets(q_offsets, k_offsets, batch, q_len, k_len)
        elif positions is not None and (q_len == k_len or (causal and q_len < k_len)):
            starts = document_starts(positions, None if visible is None else visible[:, k_len - q_len :])
            if starts[:, 1:].any():
                _check_packing(starts.shape, batch, q_len, k_len)
                queries = keys = offsets_of(np.broadcast_to(starts, (batch, q_len)))
        return cls(batch, q_len, k_len, Segments(tuple(queries.tolist()), tuple(keys.tolist())), visible)

    def under(self, overlay: Overlay) -> Geometry:
        """For self-attention with no cache. Chunks count from a document's first real token."""
        edges = set(self.documents.keys)
        for _, _, start, stop in self.documents.bounds() if overlay.chunk else ():
            padding = 0 if self.visible is None or start == stop else int(self.visible.ravel()[start:stop].argmax())
            edges.update(range(start + padding, stop, overlay.chunk or 1))
        offsets = tuple(sorted(edges))
        return dataclasses.replace(self, documents=Segments(offsets, offsets), overlay=overlay)

    @property
    def packed(self) -> bool:
        """Whether some row holds several documents, or rows differ in their overlay."""
        return len(self.documents.queries) - 1 > self.batch or self.overlay is not None

    @property
    def dense(self) -> bool:
        return not self.packed and self.visible is None

    @property
    def longest(self) -> int:
        return int(np.diff(self.documents).max())

    @property
    def scattered(self) -> bool:
        """Whether some document's keys have more than MAX_HOLES gaps of padding."""
        if self.visible is None:
            return False
        hole_ends = np.flatnonzero(np.diff(self.visible.ravel().astype(np.int8)) > 0) + 1
        return bool(np.diff(np.searchsorted(hole_ends, self.documents.keys)).max() > MAX_HOLES)

    def blocks(self, band: Band) -> list[Block]:
        """The blocks of the flattened batch or, if every row is one unpadded document, those of a single row."""
        bounds = [(0, self.q_len, 0, self.k_len)] if self.dense else self.documents.bounds()
        visible = None if self.visible is None else self.visible.ravel()
        blocks = []
        for q0, q1, k0, k1 in bounds:
            if q1 > q0 and k1 > k0:
                run = Run(0, k0, k1 - k0)
                keys = [run] if visible is None else run.without_padding(visible[k0:k1])
                queries = [Run((k1 - k0) - (q1 - q0), q0, q1 - q0)]
                blocks += blocks_between(queries, keys, band)
                if self.overlay is not None:
                    groups = self.overlay.groups_in(k0, k1)
                    blocks += blocks_in_groups(queries, keys, groups, self.overlay.further_bands(band))
        return blocks

    def spans(self, band: Band) -> tuple[np.ndarray, np.ndarray]:
        """Each query's range of keys in its own row, padding aside."""
        row_start = np.arange(self.batch)[:, None] * self.k_len
        first, stop = (side.reshape(self.batch, self.q_len) - row_start for side in key_spans(self.documents, band))
        return first.clip(0, self.k_len), stop.clip(0, self.k_len)


def _check_packing(shape: tuple[int, ...], batch: int, q_len: int, k_len: int) -> None:
    if shape not in ((1, q_len), (batch, q_len)):
        raise InputError(f"position_ids covers {shape} tokens, but the queries are {(batch, q_len)}. Make them agree.")
    if q_len != k_len:
        raise InputError(
            "position_ids restarts while there are cached keys, so the cache's documents are unknown. "
            "Run packed rows without a filled cache, or pass cu_seq_lens_q and cu_seq_lens_k."
        )
