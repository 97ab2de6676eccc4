"""The collectives that context parallelism needs, in the forms that it needs them."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from mm_fsdp_ops.distributed.agreement import of_every_rank
from mm_fsdp_ops.distributed.link import GroupLink, Parcel
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.ops.verification import require
from mm_fsdp_ops.sequence.fetch import Fetch
from mm_fsdp_ops.sequence.selection import among_zeros


def checks(state: ParallelState, dtypes: list[torch.dtype]) -> dict[str, Callable[[], None]]:
    found: dict[str, Callable[[], None]] = {"agreement between the hosts": _counts}
    found["all_to_all and indexing with nothing to move"] = functools.partial(_nothing, state)
    for dtype in dtypes:
        for name, check in ("uneven all_to_all with empty splits", _all_to_all), ("one-sided send and receive", _send):
            found[f"{name}, {str(dtype).removeprefix('torch.')}"] = functools.partial(check, state, dtype)
    return found


def _counts() -> None:
    shared = of_every_rank(2**40 + dist.get_rank())
    require(shared == [2**40 + rank for rank in range(dist.get_world_size())], f"got {shared}")


def _nothing(state: ParallelState) -> None:
    """As when no image or convolution crosses a rank's edge."""
    none, x = np.zeros(0, np.int64), torch.ones(1, 4, device=state.device, requires_grad=True)
    held = [np.array([rank]) for rank in range(state.cp_size)]
    fetched = Fetch(held, [none] * len(held), state.cp_group, state.device)(x)
    result = x + among_zeros(fetched, torch.from_numpy(none).to(state.device), 1)
    result.sum().backward()
    require(bool((result == 1).all()), f"the result is {result.tolist()}, not ones")
    require(x.grad is not None and bool((x.grad == 1).all()), f"the gradient is {x.grad}, not ones")


def _all_to_all(state: ParallelState, dtype: torch.dtype) -> None:
    """Rank 0 sends nothing at all, and the others skip some of their peers."""
    group = state.cp_group
    me, ranks = group.rank(), range(group.size())

    def message(sender: int, receiver: int) -> list[int]:
        return [(7 * sender + receiver) % 251] * ((sender + receiver) % 3 if sender else 0)

    outgoing, incoming = [message(me, peer) for peer in ranks], [message(peer, me) for peer in ranks]
    sent, expected = (torch.tensor([x for part in parts for x in part], dtype=dtype) for parts in (outgoing, incoming))
    received = torch.zeros_like(expected, device=state.device)
    dist.all_to_all_single(received, sent.to(state.device), [*map(len, incoming)], [*map(len, outgoing)], group=group)
    require(torch.equal(received.cpu(), expected), f"got {received.tolist()}, expected {expected.tolist()}")


def _send(state: ParallelState, dtype: torch.dtype) -> None:
    """Views at odd offsets go from the first rank to the last, in order, while the other ranks make no call."""
    me, last = state.ring_group.rank(), state.ring_size - 1
    if me not in (0, last):
        return
    expected = torch.arange(15, dtype=dtype)
    x = (expected * (me == 0)).to(state.device)
    parcels = [Parcel(last - me, 0, [x[:3], x[3:4]]), Parcel(last - me, 1, [x[4:9], x[9:]])]
    GroupLink(state.ring_group).post(0, *((parcels, []) if me == 0 else ([], parcels)))()
    require(torch.equal(x.cpu(), expected), f"0 to 14 arrived as {x.tolist()}")
