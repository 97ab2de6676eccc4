"""Counts the bytes of the tensors that are alive, by what they are for."""

import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

GB = 2**30
KINDS = WEIGHTS, OPTIMISER, ACTIVATIONS, EXCHANGE, HOST = "weights", "optimiser", "activations", "exchange", "host"
"""All but the last are on the device."""
_EXCHANGES = "mm_fsdp_ops.distributed.collectives", "mm_fsdp_ops.ops.attention.context"
_TRAVELLING = "travelling"
"""Counts as an exchange, unless a layer keeps it for its backward pass."""
_PASSED_OVER = "torch.", __package__


class Memory:
    def __init__(self) -> None:
        self._storages: dict[int, tuple[str, int, Any]] = {}
        self._travelling: set[int] = set()
        self.bytes = dict.fromkeys(KINDS, 0)
        self.history: list[tuple[int, ...]] = []
        """The bytes of each kind, after each allocation."""

    def note(self, x: Tensor, kind: str | None = None) -> None:
        """With no `kind`, a known tensor keeps its own, and a new one gets that of the code which is making it."""
        storage = (x._local_tensor if isinstance(x, DTensor) else x).untyped_storage()
        key, known = storage._cdata, self._storages.get(storage._cdata)
        if known is None or kind is not None:
            watcher = known[2] if known else weakref.ref(storage, lambda _: self._forget(key))
            self._put(key, kind or _kind_of_caller(), storage.nbytes(), watcher)

    def note_all(self, tensors: Iterable[Tensor], kind: str) -> None:
        for x in tensors:
            self.note(x, kind)

    def end_layer(self) -> None:
        for key in list(self._travelling):
            if known := self._storages.get(key):
                self._put(key, ACTIVATIONS, *known[1:])

    def _put(self, key: int, kind: str, size: int, watcher: Any) -> None:
        self._forget(key)
        if kind == _TRAVELLING:
            self._travelling.add(key)
            kind = EXCHANGE
        self._storages[key] = kind, size, watcher
        self.bytes[kind] += size
        self.history.append(tuple(self.bytes.values()))

    def _forget(self, key: int) -> None:
        self._travelling.discard(key)
        if known := self._storages.pop(key, None):
            self.bytes[known[0]] -= known[1]

    @contextmanager
    def following_resizes(self) -> Iterator[None]:
        """FSDP2 frees and refills a gathered weight by resizing its storage, which is no operator."""
        stock = torch.UntypedStorage.resize_

        def resize(storage: Any, size: int) -> Any:
            if known := self._storages.get(storage._cdata):
                self._put(storage._cdata, known[0], size, known[2])
            return stock(storage, size)

        with mock.patch.object(torch.UntypedStorage, "resize_", resize):
            yield


def _kind_of_caller() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.distributed.fsdp"):
            return EXCHANGE
        if module.startswith(_EXCHANGES):
            return _TRAVELLING
        if not module.startswith(_PASSED_OVER):
            return HOST if module == "mm_fsdp_ops.training.host_memory" else ACTIVATIONS
        frame = frame.f_back
    return ACTIVATIONS
