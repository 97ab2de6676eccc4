"""A gloo group of all ranks, for work on files.

Waiting for a slow disk inside a device's collective would get the job killed by the watchdog, and such a collective
needs device memory just when the allocator holds all of it. A thread can use this group while training goes on.
"""

from __future__ import annotations

from datetime import timedelta

import torch.distributed as dist

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.agreement import on_every_rank
from mm_fsdp_ops.distributed.meshes import let_gloo_rest

CONNECT_TIMEOUT = timedelta(seconds=90)
"""If one rank cannot connect, the others wait this long for it."""

_made: dict[dist.ProcessGroup, dist.ProcessGroup | InputError] = {}
"""The group, or why there is none. The key is the default group, which a script may destroy and make anew."""


def get() -> dist.ProcessGroup | None:
    """Every rank calls this. It is None in a plain process, and raises on all ranks if gloo cannot connect them."""
    if (world := dist.group.WORLD) is None:
        return None
    if world not in _made:
        _made.clear()
        timeout = parallel.current.timeout if parallel.current else dist.default_pg_timeout
        on_every_rank(lambda: (None, []), 0)  # So that no rank is late.
        try:
            # A group has one timeout, for connecting and for waiting. So a first one, with a short timeout, is a trial.
            trial, _ = on_every_rank(lambda: (_connect(world, min(CONNECT_TIMEOUT, timeout / 2)), []), 0)
            dist.destroy_process_group(trial)
            _made[world] = _connect(world, timeout)
        except InputError as error:
            _made[world] = error
    if isinstance(made := _made[world], InputError):
        raise InputError(str(made))
    return made


def _connect(world: dist.ProcessGroup, timeout: timedelta) -> dist.ProcessGroup:
    bound, world.bound_device_id = world.bound_device_id, None  # torch_npu would ask gloo to serve that device.
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise InputError(
            "Saving in the background needs gloo, which cannot connect the ranks. Name their network interface in "
            f"GLOO_SOCKET_IFNAME, or pass background=False. {error}"
        ) from error
    finally:
        world.bound_device_id = bound


def destroy() -> None:
    made = _made.get(dist.group.WORLD)  # type: ignore[arg-type]
    _made.clear()
    if isinstance(made, dist.ProcessGroup):
        let_gloo_rest()
        dist.destroy_process_group(made)
