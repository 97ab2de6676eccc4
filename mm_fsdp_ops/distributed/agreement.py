"""One small collective through which all ranks share a few numbers, or one rank's error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from mm_fsdp_ops.core.devices import COLLECTIVE_BACKENDS, sent_to
from mm_fsdp_ops.core.errors import MMError
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.collectives import all_gather

T = TypeVar("T")


def on_every_rank(work: Callable[[], tuple[T, Sequence[int]]], width: int) -> tuple[T, np.ndarray]:
    """`work` gives a result and `width` integers. Return the result, and all ranks' integers as `[width, ranks]`.

    If `work` refuses its input on one rank, every rank raises, so that none is left waiting.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        result, numbers = work()
        return result, np.array(numbers)[:, None]
    failure, numbers = None, [0] * width
    try:
        result, numbers = work()
    except MMError as error:
        failure = error
    state, world = parallel.current, dist.get_world_size()
    group, device = (state.world_group, state.device) if state else (None, _collective_device())
    # An all-gather, since HCCL reduces int64 slowly on an Atlas A2, and by its documents perhaps not at all on an A3.
    mine = sent_to(device, np.array([failure is not None, *numbers], np.int64))
    all_gather(table := mine.repeat(world), mine, group)
    shared = table.cpu().numpy().reshape(world, -1).T
    if shared[0].any():
        failures: list[Any] = [None] * world
        dist.all_gather_object(failures, failure, group=group)
        culprit = int(shared[0].argmax())
        raise failure or type(failures[culprit])(f"On rank {culprit}: {failures[culprit]}")
    return result, shared[1:]


def _collective_device() -> torch.device:
    served = dist.get_backend_config()
    return torch.device(next((x for x, name in COLLECTIVE_BACKENDS.items() if f"{x}:{name}" in served), "cpu"))
