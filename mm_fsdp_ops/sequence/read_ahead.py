"""How far a data loader has read ahead of the training loop.

A loader tells its sampler nothing, so the loader that is calling is looked up on the stack.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType

_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader")
_PREFETCHERS = ("accelerate.data_loader", "torchdata.nodes", "lightning.", "pytorch_lightning.", "torch_xla.")


def called_by_a_loader() -> bool:
    return any(module.startswith(_LOADERS) for module, _ in _callers())


def batches_taken(before: int, after: int) -> int | None:
    """How many batches the loop has got, or None if that cannot be known. Call it each time a sampler is asked.

    The sampler has yielded `before` batches until this request, and `after` with it. A loader with workers asks once
    for each batch that it passes on, even when the sampler has run out, so the last answer is always current.
    """
    loader: object = False
    for module, frame in _callers():
        if module.startswith(_PREFETCHERS):
            return None
        if loader is False and module.startswith(_LOADERS):
            loader = frame.f_locals.get("self")
    if loader is False or getattr(loader, "_num_workers", None) == 0:
        return after
    sent, received = getattr(loader, "_send_idx", None), getattr(loader, "_rcvd_idx", None)
    if sent is None or received is None or not getattr(loader, "_in_order", True):
        return None
    return before - (sent - received)


def _callers() -> Iterator[tuple[str, FrameType]]:
    """The frames that have led into this file, the nearest first, each with the name of its module.

    A frame of this file that held itself would keep the whole stack alive, with its batches and the loader's workers.
    """
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        if (module := frame.f_globals.get("__name__") or "") != __name__:
            yield module, frame
