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
from mm_fsdp_ops.training.host_memory import HostMemory

Fetch = Callable[[], Tensor]


class _Block:
    """One storage, so that tensors which share it travel once and keep their strides."""

    def __init__(self, flat: Tensor, side: Any, host: HostMemory) -> None:
        self._device, self._side, self._runtime = flat.device, side, torch.get_device_module(flat.device)
        self._pieces = host.pieces_for(flat)
        self._on_host, self._size, self._is_spoilt = [piece.values for piece in self._pieces], len(flat), False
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

    def __init__(
        self, device: torch.device, side: Any, host: HostMemory, previous: Callable[[], _Layer | None]
    ) -> None:
        self._device, self._side, self._host, self.previous = device, side, host, previous
        self.blocks: dict[Any, _Block] = {}

    def store(self, x: Tensor) -> Fetch:
        x = x.detach()
        if isinstance(x, DTensor) or not x.is_floating_point() or not x.numel() or x.device.type != self._device.type:
            return lambda: x
        storage, view = x.untyped_storage(), (x.shape, x.stride(), x.storage_offset())
        if (key := (storage._cdata, x.dtype)) not in self.blocks:
            flat = x.as_strided([storage.nbytes() // x.itemsize], [1], 0).detach()
            self.blocks[key] = _Block(flat, self._side, self._host)
        return functools.partial(self._fetch, self.blocks[key], view)

    def _fetch(self, block: _Block, view: Any) -> Tensor:
        x = block.fetch().as_strided(*view)
        if (previous := self.previous()) is not None:
            self.previous = lambda: None
            for earlier in previous.blocks.values():
                earlier.prefetch()
        return x


class Offloader:
    """One for a model. A layer's tensors are freed with the graph, and the next step reuses their host memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._side, self._host = device, torch.get_device_module(device).Stream(), HostMemory()
        self._last: Callable[[], _Layer | None] = lambda: None

    @torch.compiler.disable(recursive=False)
    def checkpoint(self, checkpoint: Callable[..., Any], function: Any, *args: Any, **options: Any) -> Any:
        """Calls a non-reentrant `checkpoint`, which saves nothing but its inputs through the hooks around it."""
        if not torch.is_grad_enabled():
            return checkpoint(function, *args, **options)
        layer = _Layer(self._device, self._side, self._host, self._last)
        if options.get("context_fn") is keep_attention:
            options["context_fn"] = functools.partial(keep_attention_in, layer.store)
        with torch.autograd.graph.saved_tensors_hooks(layer.store, lambda fetch: fetch()):
            result = checkpoint(function, *args, **options)
        for block in previous.blocks.values() if (previous := layer.previous()) else ():
            block.drop()
        self._last = weakref.ref(layer)
        return result
