"""What a model lays over a causal layer's band: groups of tokens that see each other, or chunks that do not."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from mm_fsdp_ops.ops.attention.kernels.interface import Band
from mm_fsdp_ops.sequence.plan import Piece, Plan


@dataclass(frozen=True, eq=False)
class Overlay:
    groups: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    """`[groups, 2]`: the start and stop of each, such as an image's tokens, in the flattened batch and in order."""
    passes_window: bool = False
    """Whether a token also sees the earlier ones of its group that lie outside the layer's window."""
    chunk: int | None = None
    """Each document is cut after every so many tokens, and no token sees across a cut."""

    def groups_in(self, start: int, stop: int) -> list[list[int]]:
        """The groups of the document that has these tokens, counted from its start."""
        first, last = np.searchsorted(self.groups[:, 1], start, "right"), np.searchsorted(self.groups[:, 0], stop)
        return (self.groups[first:last].clip(start, stop) - start).tolist()

    def further_bands(self, band: Band) -> list[Band]:
        """What a token sees of its group beside `band`. A negative side leaves out the keys nearest to the query."""
        later_keys = Band(-1, None)
        if self.passes_window and band.left is not None:
            return [later_keys, Band(None, -band.left - 1)]
        return [later_keys]

    def without_padding(self, kept: np.ndarray) -> Overlay:
        return dataclasses.replace(self, groups=np.searchsorted(kept, self.groups))


def chunked_plan(plan: Plan, chunk: int) -> Plan:
    """The same placement, with each chunk as a document."""
    lengths: list[int] = []
    first_chunks = []
    for length in plan.lengths:
        first_chunks.append(len(lengths))
        lengths += [min(chunk, length - start) for start in range(0, length, chunk)]

    def cut(piece: Piece) -> list[Piece]:
        parts = []
        for number in range(piece.start // chunk, -(-piece.stop // chunk)):
            start, stop = (np.array([piece.start, piece.stop]) - number * chunk).clip(0, chunk).tolist()
            parts.append(Piece(first_chunks[piece.document] + number, start, stop))
        return parts

    pieces = tuple(tuple(part for piece in held for part in cut(piece)) for held in plan.pieces)
    return dataclasses.replace(plan, lengths=tuple(lengths), pieces=pieces)
