"""Transfers between pairs of ranks, which run while the caller computes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.core import ranges
from mm_fsdp_ops.distributed import hccl

BLOCKS = {"npu": 8}
"""On these devices, a batch sends to one block of so many ranks, and receives from one.

CANN 9.0 deals a batch's peers to 16 streams, and later sources to 8, and steps them together. Two peers on one stream
can then wait for each other for ever (hcomm, coll_batch_send_recv_group_executor.cc).
"""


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
        batches, me = defaultdict(list), self._group.rank()
        for operation, parcels in (dist.isend, sent), (dist.irecv, received):
            for peer, lane, tensors in parcels:
                for place, x in enumerate(tensors):
                    hop = self._hop(*((me, peer) if operation is dist.isend else (peer, me)), x.device.type)
                    batches[lane, place, hop].append(dist.P2POp(operation, x, self._ranks[peer], self._group))
        requests = [request for key in sorted(batches) for request in _start(batches[key])]

        def wait() -> None:
            with ranges.named(ranges.EXCHANGE):
                for request in requests:
                    request.wait()
            batches.clear()  # They have kept the tensors alive.

        return wait

    def _hop(self, sender: int, receiver: int, device_type: str) -> int:
        """How many blocks a message goes round the ring."""
        size = BLOCKS.get(device_type, len(self._ranks))
        return (receiver // size - sender // size) % -(-len(self._ranks) // size)


def _start(batch: list[dist.P2POp]) -> list[dist.Work]:
    return hccl.batch_isend_irecv(batch) if batch[0].tensor.device.type == "npu" else dist.batch_isend_irecv(batch)
