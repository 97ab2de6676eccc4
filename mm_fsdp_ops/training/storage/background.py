"""Writes one checkpoint at a time in a thread, while training goes on."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch.distributed as dist

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.core.log import logger
from mm_fsdp_ops.distributed.meshes import let_gloo_rest
from mm_fsdp_ops.training.storage.folders import Ranks


class Saving:
    """A checkpoint that may still be being written."""

    def __init__(self, work: Callable[[Ranks], None] | None = None) -> None:
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None
        if work is not None:
            self._thread = threading.Thread(target=self._run, args=(work, Ranks(_group())))
            self._thread.start()
            _running.append(self)

    def _run(self, work: Callable[[Ranks], None], ranks: Ranks) -> None:
        try:
            work(ranks)
        except Exception as error:
            self._error = error
            logger.error("A checkpoint was not saved. %s", error)  # A script may end without waiting.

    def wait(self) -> None:
        """Return when the checkpoint is whole, or raise why it is not. Every rank calls this."""
        if self in _running and self._thread is not None:
            self._thread.join()
            _running.remove(self)
        if self._error is not None:
            raise self._error


_running: list[Saving] = []
_groups: dict[dist.ProcessGroup, dist.ProcessGroup] = {}
"""By the default group, which a script may destroy and make anew."""


def _group() -> dist.ProcessGroup | None:
    """The thread has a group of its own, since its collectives and those of training come in no fixed order."""
    if (world := dist.group.WORLD) is None:
        return None
    if world not in _groups:
        _groups.clear()
        bound, world.bound_device_id = world.bound_device_id, None  # torch_npu would ask gloo to serve that device.
        try:
            _groups[world] = dist.new_group(backend="gloo")
        except RuntimeError as error:
            raise InputError(
                "Saving in the background needs gloo, which cannot connect the ranks. Name their network interface in "
                f"GLOO_SOCKET_IFNAME, or pass background=False. {error}"
            ) from error
        finally:
            world.bound_device_id = bound
    return _groups[world]


def wait() -> None:
    """For the checkpoint that is being written, if there is one."""
    while _running:
        _running[0].wait()


def close() -> None:
    """Wait, and destroy the thread's group."""
    try:
        wait()
    finally:
        if dist.group.WORLD in _groups:
            let_gloo_rest()
            dist.destroy_process_group(_groups[dist.group.WORLD])
        _groups.clear()
