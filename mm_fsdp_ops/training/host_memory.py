"""Host memory for offloaded tensors, whose sizes change with every pack.

torch rounds each pinned tensor up to a power of two, and reuses it only for that size. So tensors of changing sizes
would pin twice what they need. Here they lie end to end in chunks of one size, which wastes less than one chunk.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK_BYTES = 2**23
ALIGNMENT = 512


class _Lease:
    """A chunk that is in use. It goes back to the pool when the last piece of it is freed."""

    def __init__(self, chunk: Tensor, free: list[Tensor]) -> None:
        self.chunk, self._free = chunk, free
        self.used = 0

    def __del__(self) -> None:
        self._free.append(self.chunk)


class Piece(NamedTuple):
    values: Tensor
    lease: _Lease | None = None


class HostMemory:
    """All copies to and from its pieces must run on one stream. Their order then makes it safe to reuse a chunk."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []
        self._latest: Callable[[], _Lease | None] = lambda: None

    def pieces_for(self, flat: Tensor) -> list[Piece]:
        """Room for the elements of `flat`, in order."""
        if flat.is_cpu:  # Nothing is pinned, so nothing is rounded up.
            return [Piece(torch.empty(len(flat), dtype=flat.dtype, device="cpu"))]
        pieces, needed = [], flat.nbytes
        while needed:
            lease = self._lease_with_room()
            size = min(needed, CHUNK_BYTES - lease.used)
            pieces.append(Piece(lease.chunk[lease.used : lease.used + size].view(flat.dtype), lease))
            lease.used += size + -size % ALIGNMENT  # Rounded up.
            needed -= size
        return pieces

    def _lease_with_room(self) -> _Lease:
        lease = self._latest()
        if lease is None or lease.used == CHUNK_BYTES:
            if not self._free:
                self._free.append(torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True))
            lease = _Lease(self._free.pop(), self._free)
            self._latest = weakref.ref(lease)
        return lease
