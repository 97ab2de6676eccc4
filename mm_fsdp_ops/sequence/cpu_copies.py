"""Host copies of masks, positions and offsets: one transfer for a batch, however many layers ask."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.sequence.scope import SCOPE

T = TypeVar("T")


class TensorCache(Generic[T]):
    """Holds a value for as long as its tensor lives unmodified."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], object, T]] = {}

    def get(self, tensor: Tensor) -> T | None:
        entry = self._entries.get(id(tensor))
        return entry[2] if entry is not None and entry[1] == _stamp(tensor) else None

    def put(self, tensor: Tensor, value: T) -> T:
        key, entries = id(tensor), self._entries
        entries[key] = weakref.ref(tensor, lambda _: entries.pop(key, None)), _stamp(tensor), value
        return value


def _stamp(tensor: Tensor) -> object:
    """An inference tensor counts no versions, so it is trusted for the length of one model forward and no longer."""
    if not tensor.is_inference():
        return tensor._version
    scope = SCOPE.get()
    return object() if scope is None else scope.shared.setdefault("stamp", object())


class HostArray:
    _serials = itertools.count()

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.serial = next(self._serials)
        self.derived: dict[Hashable, Any] = {}
        """What was worked out from these values. It goes when they go."""


_copies: TensorCache[HostArray] = TensorCache()


def announce(*tensors: object) -> None:
    """Have these tensors ride along with the next transfer of this model forward."""
    if scope := SCOPE.get():
        scope.shared.setdefault("announced", []).extend(x for x in tensors if isinstance(x, Tensor))


def to_host(*sources: Tensor | Sequence[int] | None) -> list[HostArray | None]:
    """Integer copies of the sources. None stays None."""
    arrays = [None if x is None else _copies.get(x) if isinstance(x, Tensor) else _from_list(x) for x in sources]
    if arrays.count(None) == [x is None for x in sources].count(True):
        return arrays
    missing = {id(x): x for x, array in zip(sources, arrays, strict=True) if array is None and isinstance(x, Tensor)}
    if scope := SCOPE.get():
        missing.update((id(x), x) for x in scope.shared.pop("announced", ()) if _copies.get(x) is None)
    fresh = {}
    for device in {x.device for x in missing.values()}:
        tensors = [x for x in missing.values() if x.device == device]
        flat = torch.cat([x.detach().flatten().long() for x in tensors]).cpu().numpy()
        for x, values in zip(tensors, np.split(flat, np.cumsum([x.numel() for x in tensors])), strict=False):
            fresh[id(x)] = _copies.put(x, HostArray(values.reshape(tuple(x.shape))))
    return [fresh.get(id(x), array) for x, array in zip(sources, arrays, strict=True)]


def values_of(arrays: Sequence[HostArray | None]) -> list[np.ndarray | None]:
    return [None if array is None else array.values for array in arrays]


def _from_list(values: Sequence[int]) -> HostArray:
    try:
        return _from_tuple(tuple(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"Offsets must be a tensor or a flat list of integers, not {values!r:.80}.") from error


@functools.lru_cache(maxsize=8)
def _from_tuple(values: tuple[int, ...]) -> HostArray:
    return HostArray(np.array(values or np.zeros(0, np.int64)).astype(np.int64, casting="same_kind"))
