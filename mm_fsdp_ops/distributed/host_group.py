"""Groups of all ranks that talk from host to host, over gloo.

A device's collective waits behind all the work that is queued on that device, needs device memory, and gets the job
killed by the watchdog if a rank is busy with a slow disk. These groups do none of that.
"""

from __future__ import annotations

from datetime import timedelta

import torch.distributed as dist

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.meshes import let_gloo_threads_finish

CONNECT_TIMEOUT = timedelta(seconds=90)
"""If one rank cannot connect, the others wait this long for it."""
_REMEDY = "Name their network interface in GLOO_SOCKET_IFNAME"

_groups: dict[tuple[dist.ProcessGroup, str], dist.ProcessGroup | str] = {}
"""A group, or why there is none. The key starts with the default group, which a script may destroy and make anew."""


def for_main_thread() -> dist.ProcessGroup | None:
    """Every rank calls this. If gloo cannot connect the ranks, it gives the devices' own group."""
    if not dist.is_initialized() or dist.get_world_size() == 1 or dist.get_backend() == "gloo":
        return _own_group()
    group = _connected("main thread")
    if isinstance(group, str):
        warn_once(f"gloo cannot connect the ranks, so each batch will wait for the device. {_REMEDY}. {group}")
        return _own_group()
    return group


def for_background_thread() -> dist.ProcessGroup | None:
    """Every rank calls this. It is None in a plain process, and raises on all ranks if gloo cannot connect them."""
    if not dist.is_initialized():
        return None
    group = _connected("background thread")
    if isinstance(group, str):
        raise InputError(
            f"Saving in the background needs gloo, which cannot connect the ranks. {_REMEDY}, or pass "
            f"background=False. {group}"
        )
    return group


def destroy() -> None:
    groups = [group for (world, _), group in _groups.items() if world is dist.group.WORLD]
    _groups.clear()
    for group in groups:
        if not isinstance(group, str):
            let_gloo_threads_finish()
            dist.destroy_process_group(group)


def _own_group() -> dist.ProcessGroup | None:
    return parallel.current.world_group if parallel.current else None


def _connected(user: str) -> dist.ProcessGroup | str:
    world = dist.group.WORLD
    assert world is not None
    if (world, user) not in _groups:
        timeout = parallel.current.timeout if parallel.current else dist.default_pg_timeout
        failures: list[str | None] = [None] * world.size()
        dist.all_gather_object(failures, None, _own_group())  # So that no rank is late.
        # A group has one timeout, for connecting and for waiting. So a first one, with a short timeout, is a test.
        test = _connect(world, min(CONNECT_TIMEOUT, timeout / 2))
        dist.all_gather_object(failures, test if isinstance(test, str) else None, _own_group())
        if not isinstance(test, str):
            dist.destroy_process_group(test)
        _groups[world, user] = next(filter(None, failures), None) or _connect(world, timeout)
    return _groups[world, user]


def _connect(world: dist.ProcessGroup, timeout: timedelta) -> dist.ProcessGroup | str:
    bound, world.bound_device_id = world.bound_device_id, None  # torch_npu would ask gloo to serve that device.
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        return repr(error)
    finally:
        world.bound_device_id = bound
