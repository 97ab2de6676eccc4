"""CPU copies of masks, positions and offsets: one transfer for a forward pass, however many layers ask.

Nothing shows that a tensor is unchanged: collectives, numpy views and `.data` write without counting a version. So a
copy is trusted in the forward pass that made it, and in the backward pass, which must see what the forward pass saw.
Anywhere else the tensor is read again.
"""

from __future__ import annotations

import functools
import itertools
import weakref
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.autograd import in_backward_pass
from mm_fsdp_ops.core.errors import InputError

T = TypeVar("T")
_serials = itertools.count()


class _ForwardPass:
    def __init__(self) -> None:
        self.serial = next(_serials)
        self.queued: list[Tensor] = []


_forward_pass: ContextVar[_ForwardPass | None] = ContextVar("mm_fsdp_ops.forward_pass", default=None)


@contextmanager
def one_forward_pass() -> Iterator[None]:
    """Inside, each tensor is copied at most once. A nested use belongs to the outer one."""
    token = _forward_pass.set(_forward_pass.get() or _ForwardPass())
    try:
        yield
    finally:
        _forward_pass.reset(token)


def between_passes() -> bool:
    """Whether neither a model's forward pass nor a backward pass is running, as for a direct call of attention."""
    return _forward_pass.get() is None and not in_backward_pass()


class PerTensor(Generic[T]):
    """Holds what was last worked out from a tensor, for as long as the tensor lives."""

    def __init__(self) -> None:
        # By id, since torch's weak dictionary costs several microseconds for each lookup.
        self._entries: dict[int, tuple[object, T, weakref.ref[Tensor]]] = {}

    def last(self, tensor: Tensor) -> T | None:
        """The value, although the tensor may have been refilled since."""
        entry = self._entries.get(id(tensor))
        return entry and entry[1]

    def get(self, tensor: Tensor) -> T | None:
        """The value, if it can be trusted."""
        entry = self._entries.get(id(tensor))
        if _forward_pass.get() is not None:
            return entry[1] if entry and entry[0] == _stamp(tensor) else None
        if between_passes():
            return None
        # Reentrant checkpoints and compiled graphs hand the backward pass a detached alias.
        entry = entry or next((x for x in tuple(self._entries.values()) if _is_alias(x[2](), tensor)), None)
        return entry and entry[1]

    def put(self, tensor: Tensor, value: T) -> T:
        entries, key = self._entries, id(tensor)
        entries[key] = _stamp(tensor), value, weakref.ref(tensor, lambda _: entries.pop(key, None))
        return value


def _is_alias(x: Tensor | None, y: Tensor) -> bool:
    if x is None or not torch._C._is_alias_of(x, y):  # type: ignore[attr-defined]
        return False
    return (x.shape, x.stride(), x.storage_offset(), x.dtype) == (y.shape, y.stride(), y.storage_offset(), y.dtype)


def _stamp(tensor: Tensor) -> object:
    forward = _forward_pass.get()
    return forward and (forward.serial, None if tensor.is_inference() else tensor._version)


class CpuCopy:
    """The values of one tensor or list, as int64."""

    def __init__(self, values: np.ndarray) -> None:
        self._bytes = values.tobytes()
        self.values = np.frombuffer(self._bytes, np.int64).reshape(values.shape)
        self.serial = next(_serials)
        """Stands for this copy in a cache key, without keeping it alive."""
        self.derived: dict[Hashable, Any] = {}
        """A cache for what callers work out from these values. It is freed with them."""

    def equals(self, values: np.ndarray) -> bool:
        return values.shape == self.values.shape and values.astype(np.int64, copy=False).tobytes() == self._bytes


_copies: PerTensor[CpuCopy] = PerTensor()


def provide_copy(tensor: Tensor, on_host: Tensor) -> None:
    """Tell this forward pass the tensor's values, which then need no transfer."""
    _copies.put(tensor, CpuCopy(on_host.long().numpy()))


def queue_for_copy(*tensors: object) -> None:
    """Have these tensors copied with the next transfer of this forward pass. Whatever is no tensor is skipped."""
    if forward := _forward_pass.get():
        forward.queued.extend(x for x in tensors if isinstance(x, Tensor))


def cpu_copies(*sources: Tensor | Sequence[int] | None) -> list[CpuCopy | None]:
    """A copy of each source, in at most one transfer from each device. None stays None.

    Between passes, a tensor whose values have not changed gives the same copy again, with all that was derived from it.
    """
    known = _still_equal if between_passes() else _copies.get
    copies, missing = [], {}
    for x in sources:
        copy = None if x is None else known(x) if isinstance(x, Tensor) else _from_list(x)
        if copy is None and isinstance(x, Tensor):
            missing[id(x)] = x
        copies.append(copy)
    if not missing:
        return copies
    if forward := _forward_pass.get():
        missing.update((id(x), x) for x in forward.queued if _copies.get(x) is None)
        forward.queued.clear()
    fresh = {}
    for device in {x.device for x in missing.values()}:
        tensors = [x for x in missing.values() if x.device == device]
        flat = torch.cat([x.detach().flatten().long() for x in tensors]).cpu().numpy()
        for x, values in zip(tensors, np.split(flat, np.cumsum([x.numel() for x in tensors])), strict=False):
            # A forward pass starts afresh, so that all ranks miss their caches together.
            values, last = values.reshape(tuple(x.shape)), None if forward else _copies.last(x)
            fresh[id(x)] = _copies.put(x, last if last and last.equals(values) else CpuCopy(values))
    return [fresh.get(id(x), copy) for x, copy in zip(sources, copies, strict=True)]


def values_on_cpu(x: Tensor) -> np.ndarray:
    """This waits for the device, unless the forward pass has copied `x` already, in this shape or another."""
    whole = x if x._base is None else x._base
    is_reshape = x.is_contiguous() and whole.is_contiguous() and (x.numel(), x.dtype) == (whole.numel(), whole.dtype)
    copy = _copies.get(whole) if is_reshape and not x.is_cpu and _forward_pass.get() else None
    return x.cpu().numpy() if copy is None else copy.values.reshape(tuple(x.shape))


def _still_equal(x: Tensor) -> CpuCopy | None:
    """A tensor that is on the CPU already is compared where it lies."""
    last = _copies.last(x)
    return last if last and x.is_cpu and not x.is_floating_point() and last.equals(x.numpy()) else None


def values_of(copies: Sequence[CpuCopy | None]) -> list[np.ndarray | None]:
    return [None if copy is None else copy.values for copy in copies]


def checksum_of(copies: Sequence[CpuCopy | None]) -> int:
    return functools.reduce(lambda checksum, copy: zlib.crc32(copy._bytes if copy else b"-", checksum), copies, 0)


def _from_list(values: Sequence[int]) -> CpuCopy:
    try:
        return _from_tuple(tuple(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"Offsets must be a tensor or a flat list of integers, not {values!r:.80}.") from error


@functools.lru_cache(maxsize=8)
def _from_tuple(values: tuple[int, ...]) -> CpuCopy:
    return CpuCopy(np.array(values or np.zeros(0, np.int64)).astype(np.int64, casting="same_kind"))
