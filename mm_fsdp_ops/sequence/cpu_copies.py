"""CPU copies of masks, positions and offsets: one transfer for a batch, however many layers ask."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from mm_fsdp_ops.core.errors import InputError

T = TypeVar("T")


class _ForwardPass:
    def __init__(self) -> None:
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


class PerTensor(Generic[T]):
    """Holds a value for as long as its tensor lives unmodified."""

    def __init__(self) -> None:
        self._entries = WeakTensorKeyDictionary()

    def get(self, tensor: Tensor) -> T | None:
        stamp, value = self._entries.get(tensor, (None, None))
        return value if stamp == _stamp(tensor) else None

    def put(self, tensor: Tensor, value: T) -> T:
        self._entries[tensor] = _stamp(tensor), value
        return value


def _stamp(tensor: Tensor) -> object:
    """An inference tensor counts no versions, so it is trusted for the length of one forward pass and no longer."""
    return (_forward_pass.get() or object()) if tensor.is_inference() else tensor._version


class CpuCopy:
    """The values of one tensor or list, as int64."""

    _serials = itertools.count()

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.serial = next(self._serials)
        """Stands for this copy in a cache key, without keeping it alive."""
        self.derived: dict[Hashable, Any] = {}
        """A cache for what callers work out from these values. It is freed with them."""


_copies: PerTensor[CpuCopy] = PerTensor()


def queue_for_copy(*tensors: object) -> None:
    """Have these tensors copied with the next transfer of this forward pass. Whatever is no tensor is skipped."""
    if forward := _forward_pass.get():
        forward.queued.extend(x for x in tensors if isinstance(x, Tensor))


def cpu_copies(*sources: Tensor | Sequence[int] | None) -> list[CpuCopy | None]:
    """A copy of each source, in at most one transfer from each device. None stays None."""
    copies, missing = [], {}
    for x in sources:
        copy = None if x is None else _copies.get(x) if isinstance(x, Tensor) else _from_list(x)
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
            fresh[id(x)] = _copies.put(x, CpuCopy(values.reshape(tuple(x.shape))))
    return [fresh.get(id(x), copy) for x, copy in zip(sources, copies, strict=True)]


def values_of(copies: Sequence[CpuCopy | None]) -> list[np.ndarray | None]:
    return [None if copy is None else copy.values for copy in copies]


def _from_list(values: Sequence[int]) -> CpuCopy:
    try:
        return _from_tuple(tuple(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"Offsets must be a tensor or a flat list of integers, not {values!r:.80}.") from error


@functools.lru_cache(maxsize=8)
def _from_tuple(values: tuple[int, ...]) -> CpuCopy:
    return CpuCopy(np.array(values or np.zeros(0, np.int64)).astype(np.int64, casting="same_kind"))
