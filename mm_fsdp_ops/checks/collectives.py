"""The collectives that context parallelism needs, in the forms that it needs them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from mm_fsdp_ops.distributed.agreement import on_every_rank
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.ops.verification import require
from mm_fsdp_ops.sequence.fetch import Fetch
from mm_fsdp_ops.sequence.selection import among_zeros


def checks(state: ParallelState, dtypes: list[torch.dtype]) -> dict[str, Callable[[], None]]:
    found: dict[str, Callable[[], None]] = {"all_reduce of int64": _counts}
    found["all_to_all and indexing with nothing to move"] = functools.partial(_nothing, state)
    for dtype in dtypes:
        for name, check in ("uneven all_to_all with empty splits", _all_to_all), ("one-sided send and receive", _send):
            found[f"{name}, {str(dtype).removeprefix('torch.')}"] = functools.partial(check, state, dtype)
    return found


def _counts() -> None:
    _, (shared,) = on_every_rank(lambda: (None, [2**40 + dist.get_rank()]), 1)
    require(shared.tolist() == [2**40 + rank for rank in range(dist.get_world_size())], f"got {shared}")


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
    """Two messages from the first rank to the last keep their order, while the other ranks make no call."""
    first, *_, last = dist.get_process_group_ranks(state.ring_group)
    for value in (1, 2) if dist.get_rank() in (first, last) else ():
        sending = dist.get_rank() == first
        x = torch.full((value * 5,), value * sending, dtype=dtype, device=state.device)
        operation = dist.P2POp(dist.isend if sending else dist.irecv, x, last if sending else first, state.ring_group)
        for request in dist.batch_isend_irecv([operation]):
            request.wait()
        require(bool((x == value).all()), f"message {value} arrived as {x.tolist()}")
