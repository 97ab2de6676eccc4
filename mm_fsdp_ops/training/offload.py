"""Keeps what a checkpointed layer saves in host memory, from its forward pass until just before its backward pass.

Copies run on a side stream. A layer's tensors leave the device once the next layer has run, and are fetched while the
layer after it is differentiated. Device memory is allocated and freed on the main stream alone, after an event.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops.attention.selective_checkpoint import keep_attention, keep_attention_in

Fetch = Callable[[], Tensor]


def host_memory_for(flat: Tensor) -> list[Tensor]:
    """In pieces, since pinned memory comes in powers of two. That wastes at most a sixteenth, and not a half."""
    pieces, left = [], len(flat)
    while left:
        size = 1 << left.bit_length() - 1 if 16 * left > len(flat) else left
        pieces.append(torch.empty(size, dtype=flat.dtype, device="cpu", pin_memory=flat.device.type != "cpu"))
        left -= size
    return pieces


class _Block:
    """One storage, so that tensors which share it travel once and keep their strides."""

    def __init__(self, flat: Tensor, side: Any) -> None:
        self._device, self._side, self._runtime = flat.device, side, torch.get_device_module(flat.device)
        self._on_host, self._size, self._is_spoilt = host_memory_for(flat), len(flat), False
        self._copy(flat, to_host=True)

    def _copy(self, flat: Tensor, to_host: bool) -> None:
        self._main = self._runtime.current_stream(self._device)
        self._side.wait_stream(self._main)
        with self._runtime.stream(self._side):
            for piece, part in zip(self._on_host, flat.split(list(map(len, self._on_host))), strict=True):
                target, source = (piece, part) if to_host else (part, piece)
                target.copy_(source, non_blocking=True)
        self._copied = self._runtime.Event()
        self._copied.record(self._side)
        self._on_device, self._version = flat, flat._version

    def drop(self) -> None:
        if self._on_device is not None:
            self._copied.wait(self._main)
            self._is_spoilt |= self._on_device._version != self._version  # Hooks turn off autograd's own check.
            self._on_device = None

    __del__ = drop

    def prefetch(self) -> None:
        if self._on_device is None:
            self._copy(torch.empty(self._size, dtype=self._on_host[0].dtype, device=self._device), to_host=False)

    def fetch(self) -> Tensor:
        """The block keeps only a weak hold on the result, which is then freed with its last user."""
        if (flat := self._lent()) is None:
            self.prefetch()
            flat, self._lent = self._on_device, weakref.ref(self._on_device)
            self.drop()
        if self._is_spoilt:
            raise UnsupportedError(
                "A checkpointed layer changed its input, or attention's result, in place, so it cannot be recomputed. "
                "Write x = x + y there for x += y."
            )
        return flat

    _on_device: Any = None
    _lent: Callable[[], Tensor | None] = staticmethod(lambda: None)


class _Layer:
    """What one call of a layer has saved."""

    def __init__(self, device: torch.device, side: Any, previous: Callable[[], _Layer | None]) -> None:
        self._device, self._side, self.previous, self.blocks = device, side, previous, dict[Any, _Block]()

    def store(self, x: Tensor) -> Fetch:
        x = x.detach()
        if isinstance(x, DTensor) or not x.is_floating_point() or not x.numel() or x.device.type != self._device.type:
            return lambda: x
        storage, view = x.untyped_storage(), (x.shape, x.stride(), x.storage_offset())
        if (key := (storage._cdata, x.dtype)) not in self.blocks:
            self.blocks[key] = _Block(x.as_strided([storage.nbytes() // x.itemsize], [1], 0).detach(), self._side)
        return functools.partial(self._fetch, self.blocks[key], view)

    def _fetch(self, block: _Block, view: Any) -> Tensor:
        x = block.fetch().as_strided(*view)
        if (previous := self.previous()) is not None:
            self.previous = lambda: None
            for earlier in previous.blocks.values():
                earlier.prefetch()
        return x


class Offloader:
    """One for a model. It holds no tensor: a layer's are freed with the graph."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._side = device, torch.get_device_module(device).Stream()
        self._last: Callable[[], _Layer | None] = lambda: None

    @torch.compiler.disable(recursive=False)
    def checkpoint(self, checkpoint: Callable[..., Any], function: Any, *args: Any, **options: Any) -> Any:
        """Calls a non-reentrant `checkpoint`, which saves nothing but its inputs through the hooks around it."""
        if not torch.is_grad_enabled():
            return checkpoint(function, *args, **options)
        layer = _Layer(self._device, self._side, self._last)
        if options.get("context_fn") is keep_attention:
            options["context_fn"] = functools.partial(keep_attention_in, layer.store)
        with torch.autograd.graph.saved_tensors_hooks(layer.store, lambda fetch: fetch()):
            result = checkpoint(function, *args, **options)
        for block in previous.blocks.values() if (previous := layer.previous()) else ():
            block.drop()
        self._last = weakref.ref(layer)
        return result
