"""Writes one checkpoint at a time in a thread, while training goes on."""

import atexit
import threading
from collections.abc import Callable

import torch.distributed as dist

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.core.log import logger
from mm_fsdp_ops.distributed import host_group
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.training.storage.folders import Group


class Saving:
    """A checkpoint that may still be being written."""

    def __init__(self, work: Callable[[Group], None] | None = None) -> None:
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None
        self._timeout = parallel.current.timeout if parallel.current else dist.default_pg_timeout
        if work is not None:
            group = host_group.for_background_thread()
            self._thread = threading.Thread(target=self._run, args=(work, group), daemon=True)
            self._thread.start()
            _running.append(self)
            # A script may end without waiting. Python's own wait for a thread would have no timeout.
            atexit.register(self.join)

    def _run(self, work: Callable[[Group], None], group: Group) -> None:
        try:
            work(group)
        except Exception as error:
            self._error = error
            logger.error("A checkpoint was not saved. %s", error)  # A script may end without waiting.

    def join(self) -> None:
        if self._thread is None:
            return
        self._thread.join(self._timeout.total_seconds())
        if self._thread.is_alive():
            raise InputError(
                f"A checkpoint is still not written after a wait of {self._timeout.total_seconds():g} seconds. If the "
                "disk is only slow, give init_parallel_state a longer timeout."
            )

    def wait(self) -> None:
        """Return when the checkpoint is complete, or raise the write's error. Every rank calls this."""
        self.join()
        if self in _running:
            _running.remove(self)
            atexit.unregister(self.join)
        if self._error is not None:
            raise self._error


_running: list[Saving] = []


def join() -> None:
    """Let the thread end. Only `wait` raises the thread's error."""
    for saving in _running:
        saving.join()


def wait() -> None:
    """Wait for the checkpoint that is being written, if there is one."""
    while _running:
        _running[0].wait()


def close() -> None:
    """Wait, and destroy the hosts' groups."""
    try:
        wait()
    finally:
        if not _running:  # Otherwise the thread is stuck, and still has the group.
            host_group.destroy()
