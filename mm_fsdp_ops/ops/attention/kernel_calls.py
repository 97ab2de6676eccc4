"""Packs blocks into as few kernel calls as their bands allow."""

from __future__ import annotations

from collections.abc import Iterable

from mm_fsdp_ops.ops.attention.blocks import Block
from mm_fsdp_ops.ops.attention.kernels.interface import CAUSAL, Band, KernelCall, KernelLayout, Segments
from mm_fsdp_ops.sequence.selection import Selection

FEW_BLOCKS = 8
"""Up to this many blocks on fetched keys cost less as a call each than gathered into one."""


def calls_on_fetched(blocks: list[Block], band: Band, layout: KernelLayout) -> list[KernelCall]:
    if len(blocks) > FEW_BLOCKS:
        return calls_for(blocks, band, layout)
    # The block with the most keys goes first. It often has them all, and the others' gradients are then added to its.
    return [_call(block.band, [block], layout) for block in sorted(blocks, key=lambda block: block.k0 - block.k1)]


def calls_for(blocks: Iterable[Block], band: Band, layout: KernelLayout) -> list[KernelCall]:
    """`band` is the whole layer's. Only the TND layout can hold several blocks in one call."""
    groups: list[tuple[Band, list[Block]]] = []
    for block in sorted(blocks, key=lambda block: block[:4]):
        for shared, members in groups if layout is KernelLayout.TND else ():
            if members[-1].q1 <= block.q0 and block.fits(shared):
                members.append(block)
                break
        else:
            # A square block is usually a whole document, and the next may be long enough to feel the layer's band.
            square = layout is KernelLayout.TND and block.q1 - block.q0 == block.k1 - block.k0
            groups.append((band if square and block.fits(band) else block.band, [block]))
    return [_call(shared, members, layout) for shared, members in groups]


def _call(band: Band, blocks: list[Block], layout: KernelLayout) -> KernelCall:
    if band.windowed:  # Kernels are faster without a window that no block feels.
        plain = CAUSAL if band.right == 0 else Band(None, None)
        band = plain if all(block.fits(plain) for block in blocks) else band
    segments = Segments.from_lengths((b.q1 - b.q0 for b in blocks), (b.k1 - b.k0 for b in blocks))
    queries, keys = Selection((b.q0, b.q1) for b in blocks), Selection((b.k0, b.k1) for b in blocks)
    return KernelCall(queries, keys, layout, band, segments if layout is KernelLayout.TND else None)
