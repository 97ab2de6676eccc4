"""All ranks share a small result, or all raise together. No rank waits for its device."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mm_fsdp_ops.core.errors import InputError, MMError
from mm_fsdp_ops.distributed import host_group
from mm_fsdp_ops.distributed import state as parallel

T = TypeVar("T")


def on_every_rank(work: Callable[[], T], group: dist.ProcessGroup | None = None) -> list[T]:
    """Run `work`, and return every rank's result. If it raises on one rank, it raises on all, and none is left waiting.

    Every rank of `group` calls this, and the default is all ranks. Results are pickled, so keep them small.
    """
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return [work()]
    if dist.get_backend() == "fake":  # In a dry run, one process stands for all.
        return [work()] * dist.get_world_size(group)
    group = group or host_group.for_main_thread()
    try:
        result = work()
    except Exception as error:
        _gather(error if isinstance(error, MMError | OSError) else RuntimeError(repr(error)), group)
        raise
    results = _gather(result, group)
    for rank, failure in enumerate(results):
        if isinstance(failure, OSError):
            raise failure
        if isinstance(failure, Exception):
            raise type(failure)(f"On rank {rank}: {failure}")
    return results


def of_every_rank(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    return on_every_rank(lambda: value, group)


def to_each_rank(values: list[T], group: dist.ProcessGroup | None = None) -> list[T]:
    """Send `values[r]` to each rank r of `group`, and return what each rank has sent to this one. They may be large."""
    if not dist.is_initialized() or dist.get_world_size(group) == 1 or dist.get_backend() == "fake":
        return values
    group = group or host_group.for_main_thread()
    device = "cpu" if "gloo" in dist.get_backend(group) or parallel.current is None else parallel.current.device
    messages = [pickle.dumps(value) for value in values]
    outgoing = [len(message) for message in messages]
    sizes = torch.empty(len(values), dtype=torch.long, device=device)
    dist.all_to_all_single(sizes, torch.tensor(outgoing, device=device), group=group)

    incoming, sent = sizes.tolist(), torch.frombuffer(bytearray().join(messages), dtype=torch.uint8).to(device)
    dist.all_to_all_single(received := sent.new_empty(sum(incoming)), sent, incoming, outgoing, group=group)
    return [pickle.loads(message.numpy().data) for message in received.cpu().split(incoming)]


def raising_together(work: Callable[[], T]) -> T:
    """As `on_every_rank`, but the result stays on its rank."""
    results: list[T] = []
    on_every_rank(lambda: results.append(work()))
    return results[0]


def _gather(value: object, group: dist.ProcessGroup | None) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    try:
        dist.all_gather_object(values, value, group)
    except RuntimeError as error:
        raise InputError(
            "A rank has died, has left out a call that every rank must make, or has been busy for longer than the "
            f"timeout. If it is only slow, as on a slow disk, give init_parallel_state a longer one. {error}"
        ) from error
    return values
