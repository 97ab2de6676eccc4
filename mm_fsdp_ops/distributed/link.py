"""Transfers between pairs of ranks, which run while the caller computes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor


class Parcel(NamedTuple):
    peer: int
    """A rank of the group."""
    lane: int
    """Tells apart the parcels between the same two ranks in one transfer."""
    tensors: Sequence[Tensor]
    """They must be contiguous."""


Handle = Callable[[], None]
"""Waits for a transfer."""


class Link(Protocol):
    def post(self, number: int, sent: Sequence[Parcel], received: Sequence[Parcel]) -> Handle:
        """Start a transfer. Its peers post the same `number`."""


class GroupLink:
    """Messages match by their order alone, so ranks must post in the order of the numbers."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._ranks = group, dist.get_process_group_ranks(group)

    def post(self, number: int, sent: Sequence[Parcel], received: Sequence[Parcel]) -> Handle:
        # HCCL takes one message to a peer in a batch. More batches cost less than copying tensors into one message.
        batches = defaultdict(list)
        for operation, parcels in (dist.isend, sent), (dist.irecv, received):
            for peer, lane, tensors in parcels:
                for place, x in enumerate(tensors):
                    batches[lane, place].append(dist.P2POp(operation, x, self._ranks[peer], self._group))
        requests = [request for key in sorted(batches) for request in dist.batch_isend_irecv(batches[key])]

        def wait() -> None:
            for request in requests:
                request.wait()
            batches.clear()  # They have kept the tensors alive.

        return wait
