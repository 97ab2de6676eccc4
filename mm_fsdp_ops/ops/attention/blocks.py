"""Cuts "these queries against those keys" into rectangles that any kernel can take, and packs those into few calls.

Padding, a window that crosses ranks and a ring stage are all the same problem: two sets of runs from one document.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mm_fsdp_ops.ops.attention.kernels.interface import CAUSAL, Band, KernelCall, KernelLayout, Segments
from mm_fsdp_ops.sequence.plan import Run
from mm_fsdp_ops.sequence.selection import Selection

FEW_BLOCKS = 8
"""Up to this many blocks on fetched keys cost less as a call each than gathered into one."""
MOST_GATHERED_KEYS = 1024
"""Copying so many keys of a shared prefix costs about as much as a call of their own, which reads them in place."""


class Block(NamedTuple):
    """Queries `q0:q1` against keys `k0:k1`. It meets the guarantees that `KernelCall` gives to kernels."""

    q0: int
    q1: int
    k0: int
    k1: int
    band: Band
    """A side that hides no key of this block is None."""

    def fits(self, band: Band) -> bool:
        """Whether `band` shows this block the same keys as its own, so that it can join a call under that band."""
        q_len, k_len = self.q1 - self.q0, self.k1 - self.k0
        return self.band == _binding(band, q_len, k_len) and (q_len <= k_len or band == (None, None))


def _binding(band: Band, q_len: int, k_len: int) -> Band:
    """The band without the sides that hide nothing in a block of this size."""
    left, right = band
    return Band(
        None if left is None or left >= k_len - 1 else left, None if right is None or right >= q_len - 1 else right
    )


def blocks_between(queries: Sequence[Run], keys: Sequence[Run], band: Band) -> list[Block]:
    """Cover every visible pair exactly once. Runs that are in document order give the fewest blocks."""
    if not queries or not keys:
        return []
    if _is_one_square(queries, keys, band):
        length = sum(run.length for run in queries)
        q0, k0 = queries[0].at, keys[0].at
        return [Block(q0, q0 + length, k0, k0 + length, _binding(band, length, length))]
    blocks: list[Block] = []
    for query in queries:
        row: list[Block] = []
        for key in keys:
            for block in _rectangles(query, key, band):
                _append(row, block)
        for block in row:
            _append(blocks, block)
    return blocks


def blocks_in_groups(
    queries: Sequence[Run], keys: Sequence[Run], groups: Sequence[Sequence[int]], bands: Sequence[Band]
) -> Iterator[Block]:
    """The pairs that these bands show inside each group of a document's tokens."""
    for start, stop in groups:
        for query, key in itertools.product(clipped(queries, start, stop), clipped(keys, start, stop)):
            for band in bands:
                yield from _rectangles(query, key, band)


def clipped(runs: Sequence[Run], start: int, stop: int) -> Iterator[Run]:
    for position, at, length in runs:
        first, end = max(position, start), min(position + length, stop)
        if first < end:
            yield Run(first, at + first - position, end - first)


def _is_one_square(queries: Sequence[Run], keys: Sequence[Run], band: Band) -> bool:
    """Whether the queries and keys are the same tokens, in order, and no window would notice the gaps between runs."""
    if len(queries) != len(keys) or list(queries) != sorted(queries):
        return False
    reach = queries[-1].position + queries[-1].length - queries[0].position
    if len(queries) > 1 and _binding(band, reach, reach).windowed:
        return False
    q_next, k_next = queries[0].at, keys[0].at
    for query, key in zip(queries, keys, strict=True):
        if query != (key.position, q_next, key.length) or key.at != k_next:
            return False
        q_next, k_next = q_next + query.length, k_next + key.length
    return True


def _append(blocks: list[Block], block: Block) -> None:
    """Join unmasked neighbours, which makes a document's work against one ring peer a single rectangle."""
    if blocks and blocks[-1].band == block.band == (None, None):
        last = blocks[-1]
        beside = (last.q0, last.q1, last.k1) == (block.q0, block.q1, block.k0)
        below = (last.k0, last.k1, last.q1) == (block.k0, block.k1, block.q0)
        if beside or below:
            blocks[-1] = last._replace(q1=block.q1, k1=block.k1)
            return
    blocks.append(block)


def _rectangles(query: Run, key: Run, band: Band) -> Iterator[Block]:
    left, right = band
    q0, q1, k0, k1 = query.position, query.position + query.length, key.position, key.position + key.length
    # Drop the queries that see none of these keys, and the keys that none of these queries sees.
    if left is not None:
        q1, k0 = min(q1, k1 + left), max(k0, q0 - left)
    if right is not None:
        q0, k1 = max(q0, k0 - right), min(k1, q1 + right)
    if q0 >= q1 or k0 >= k1:
        return
    q_shift, k_shift, lead = query.at - query.position, key.at - key.position, k1 - q1
    anchored = Band(None if left is None else left + lead, None if right is None else right - lead)
    anchored = _binding(anchored, q1 - q0, k1 - k0)
    if q1 - q0 <= k1 - k0 or anchored == (None, None):
        yield Block(q0 + q_shift, q1 + q_shift, k0 + k_shift, k1 + k_shift, anchored)
        return
    # Too tall for a band. Cut where the right side stops hiding keys, or else where the left side starts to.
    cut = k1 - right if right is not None and anchored.right is not None else k0 + (left or 0)
    for start, stop in (q0, cut), (cut, q1):
        yield from _rectangles(Run(start, start + q_shift, stop - start), key, band)


def calls_on_prefixes(blocks: Iterable[Block], band: Band, layout: KernelLayout) -> list[KernelCall]:
    """Branches that lie side by side and read the same keys become one block."""
    joined: list[Block] = []
    for block in sorted(blocks, key=lambda block: (block.k0, block.k1, block.q0)):
        _append(joined, block)
    long = [_call(block.band, [block], layout) for block in joined if block.k1 - block.k0 > MOST_GATHERED_KEYS]
    short = [block for block in joined if block.k1 - block.k0 <= MOST_GATHERED_KEYS]
    return long + calls_for(short, band, layout)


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
