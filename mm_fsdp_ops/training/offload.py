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
    """One offloaded storage, so that tensors which share it travel once and keep their strides."""

    def __init__(self, flat: Tensor, side: Any, host: HostMemory) -> None:
        self._on_device: Any = None
        self._fetched: Callable[[], Tensor | None] = lambda: None
        self._was_modified = False
        self._device, self._size, self._side = flat.device, len(flat), side
        self._runtime = torch.get_device_module(flat.device)
        self._pieces = host.pieces_for(flat)
        self._copy(flat, to_host=True)

    def _copy(self, flat: Tensor, to_host: bool) -> None:
        self._main = self._runtime.current_stream(self._device)
        self._side.wait_stream(self._main)
        parts = flat.split([len(piece.values) for piece in self._pieces])
        with self._runtime.stream(self._side):
            for piece, part in zip(self._pieces, parts, strict=True):
                target, source = (piece.values, part) if to_host else (part, piece.values)
                target.copy_(source, non_blocking=True)
        self._copied = self._runtime.Event()
        self._copied.record(self._side)
        self._on_device, self._version = flat, flat._version

    def free_device_copy(self) -> None:
        if self._on_device is not None:
            self._copied.wait(self._main)
            # Saved-tensor hooks turn off autograd's own check for in-place changes.
            self._was_modified |= self._on_device._version != self._version
            self._on_device = None

    __del__ = free_device_copy

    def prefetch(self) -> None:
        if self._on_device is None:
            flat = torch.empty(self._size, dtype=self._pieces[0].values.dtype, device=self._device)
            self._copy(flat, to_host=False)

    def fetch(self) -> Tensor:
        """The block keeps only a weak hold on the result, which is then freed with its last user."""
        flat = self._fetched()
        if flat is None:
            self.prefetch()
            flat = self._on_device
            self._fetched = weakref.ref(flat)
            self.free_device_copy()
        if self._was_modified:
            raise UnsupportedError(
                "A checkpointed layer changed its input, or attention's result, in place, so it cannot be recomputed. "
                "Write x = x + y there for x += y."
            )
        return flat


class _LayerCall:
    """What one call of a layer has saved."""

    def __init__(
        self, device: torch.device, side: Any, host: HostMemory, previous: Callable[[], _LayerCall | None]
    ) -> None:
        self._device, self._side, self._host, self.previous = device, side, host, previous
        self.blocks: dict[Any, _Block] = {}

    def store(self, tensor: Tensor) -> Fetch:
        tensor = tensor.detach()
        if (
            isinstance(tensor, DTensor)
            or not tensor.is_floating_point()
            or not tensor.numel()
            or tensor.device.type != self._device.type
        ):
            return lambda: tensor
        storage = tensor.untyped_storage()
        key = storage._cdata, tensor.dtype  # A fake tensor, as in `fit`, has no data_ptr.
        if key not in self.blocks:
            flat = tensor.as_strided([storage.nbytes() // tensor.itemsize], [1], 0).detach()
            self.blocks[key] = _Block(flat, self._side, self._host)
        return functools.partial(
            self._fetch, self.blocks[key], (tensor.shape, tensor.stride(), tensor.storage_offset())
        )

    def _fetch(self, block: _Block, view: Any) -> Tensor:
        tensor = block.fetch().as_strided(*view)
        previous = self.previous()
        if previous is not None:
            self.previous = lambda: None
            for earlier in previous.blocks.values():
                earlier.prefetch()
        return tensor


class Offloader:
    """One for a model. A layer's tensors are freed with the graph, and the next step reuses their host memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side = torch.get_device_module(device).Stream()
        self._host = HostMemory()
        self._last: Callable[[], _LayerCall | None] = lambda: None

    @torch.compiler.disable(recursive=False)
    def checkpoint(self, checkpoint: Callable[..., Any], function: Any, *args: Any, **options: Any) -> Any:
        """Calls a non-reentrant `checkpoint`, which saves nothing but its inputs through the hooks around it."""
        if not torch.is_grad_enabled():
            return checkpoint(function, *args, **options)
        layer = _LayerCall(self._device, self._side, self._host, self._last)
        if options.get("context_fn") is keep_attention:
            options["context_fn"] = functools.partial(keep_attention_in, layer.store)
        with torch.autograd.graph.saved_tensors_hooks(layer.store, lambda fetch: fetch()):
            result = checkpoint(function, *args, **options)
        previous = layer.previous()
        if previous is not None:
            for block in previous.blocks.values():
                block.free_device_copy()
        self._last = weakref.ref(layer)
        return result
