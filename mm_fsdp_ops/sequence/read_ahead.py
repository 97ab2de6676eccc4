"""How far a data loader has read ahead of the training loop, and whether a loop is reading at all.

A loader tells its sampler nothing, so the calling loader is looked up on the stack. That is done in this file alone.
"""

import dis
import enum
import inspect
import itertools
from collections.abc import Iterator
from types import FrameType

_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader")
_PREFETCHERS = ("accelerate.data_loader", "torchdata.nodes", "lightning.", "pytorch_lightning.", "torch_xla.")


def called_by_a_loader() -> bool:
    return any(module.startswith(_LOADERS) for module, _ in _callers())


def called_by_persistent_workers() -> bool:
    loaders = [frame.f_locals.get("self") for module, frame in _callers() if module.startswith(_LOADERS)]
    return any(getattr(loader, "_persistent_workers", False) for loader in loaders)


class Purpose(enum.Enum):
    """What an iteration is started for."""

    LOOP = enum.auto()
    PEEK = enum.auto()
    """`next(iter(loader))`. It changes nothing in the sampler."""
    ONE_BATCH = enum.auto()
    """A `for` loop that always leaves in its first round. It may train on that batch, but it is no epoch."""


def purpose_of_iteration() -> Purpose:
    """Call this in the sampler's `__iter__`.

    After a resume, a finished epoch must give a loop nothing and a peek a batch. Both make the same calls, so only the
    caller's code tells them apart.
    """
    for module, frame in _callers():
        if module.startswith(_LOADERS):
            # A StatefulDataLoader that was saved at an epoch's end throws its first iteration away.
            resumed = getattr(frame.f_locals.get("self"), "next_iter_state", None)
            if isinstance(resumed, dict) and resumed.get("_iterator_finished"):
                return Purpose.PEEK
        elif not module.startswith(("mm_fsdp_ops.sequence.", *_PREFETCHERS)):
            return _purpose_of_line(frame)
    return Purpose.LOOP


def _purpose_of_line(frame: FrameType) -> Purpose:
    """Reads the bytecode of the line that the frame is running."""
    spans = [range(start, end) for start, end, line in frame.f_code.co_lines() if line == frame.f_lineno]
    line = [op for op in dis.get_instructions(frame.f_code) if any(op.offset in span for span in spans)]
    loads = [op for op in line if op.opname in ("LOAD_GLOBAL", "LOAD_NAME") and op.offset < frame.f_lasti]
    if ("next", "iter") in itertools.pairwise(op.argval for op in loads):
        return Purpose.PEEK
    # A loop that can go round jumps back to the instruction after its GET_ITER.
    for first, second in itertools.pairwise(line):
        if first.offset >= frame.f_lasti and (first.opname, second.opname) == ("GET_ITER", "FOR_ITER"):
            return Purpose.LOOP if second.is_jump_target else Purpose.ONE_BATCH
    return Purpose.LOOP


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
