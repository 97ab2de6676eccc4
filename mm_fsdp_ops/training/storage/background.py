"""Writes one checkpoint at a time in a thread, while training goes on."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch.distributed as dist

from mm_fsdp_ops.core.log import logger
from mm_fsdp_ops.training.storage.folders import Ranks


class Saving:
    """A checkpoint that may still be being written."""

    def __init__(self, work: Callable[[Ranks], None] | None = None) -> None:
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None
        if work is not None:
            # A group of its own, since its collectives and those of training come in no fixed order.
            self._group = dist.new_group(backend="gloo") if dist.is_initialized() else None
            self._thread = threading.Thread(target=self._run, args=(work, Ranks(self._group)))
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
            if self._group is not None and dist.is_initialized():
                dist.destroy_process_group(self._group)
        if self._error is not None:
            raise self._error


_running: list[Saving] = []


def wait() -> None:
    """For the checkpoint that is being written, if there is one."""
    while _running:
        _running[0].wait()
