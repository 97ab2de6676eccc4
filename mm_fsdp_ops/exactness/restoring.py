"""Puts back what the checker's passes change in a model and in the process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mm_fsdp_ops.distributed.randomness import keeping_library_generators, own_stream

LARGEST_RESTORED_BUFFER = 2**20
HAS_RECORDING_HOOKS = "_output_capturing_hooks_installed"
"""transformers hooks the layers when hidden states are first asked for, and again if this flag is gone."""


@contextmanager
def left_as_found(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Modes, counters and cached tables are attributes of a module, and running statistics are small buffers."""
    attributes = {module: _plain_attributes(module) for module in model.modules()}
    names = {module: set(vars(module)) for module in model.modules()}
    lists = [(value, value.copy()) for module in attributes for value in vars(module).values() if type(value) is list]
    small = [buffer for buffer in model.buffers() if buffer.numel() <= LARGEST_RESTORED_BUFFER]
    saved = [buffer.detach().clone() for buffer in small]
    buffers = {module: dict(module._buffers) for module in model.modules()}
    try:
        with own_stream(device, 0), keeping_library_generators(), _keeping_embeddings(model):
            yield
    finally:
        for buffer, values in zip(small, saved, strict=True):
            if not torch.equal(buffer, values):  # An expanded one cannot be written to.
                buffer.data.copy_(values)
        for module, before in attributes.items():
            for name in _plain_attributes(module).keys() - names[module]:
                del vars(module)[name]
            vars(module).update(before)
            module._buffers.update(buffers[module])
        for items, before_the_check in lists:
            items[:] = before_the_check
        torch.clear_autocast_cache()


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    plain = {name: value for name, value in vars(module).items() if isinstance(value, int | float | list | Tensor)}
    plain.pop(HAS_RECORDING_HOOKS, None)
    return plain


@contextmanager
def _keeping_embeddings(model: nn.Module) -> Iterator[None]:
    """An embedding with `max_norm` rescales in place the rows that it reads."""
    saved: list[tuple[Tensor, Tensor]] = []

    def save(table: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        rows = (*args, *kwargs.values())[0].unique()
        saved.append((rows, table.weight.data[rows]))

    def restore(table: Any, *_: Any) -> None:
        rows, values = saved.pop()
        table.weight.data[rows] = values

    with ExitStack() as stack:
        for table in model.modules():
            if isinstance(table, (nn.Embedding, nn.EmbeddingBag)) and table.max_norm is not None:
                # Both run inside FSDP2's hooks, while the weight is gathered.
                stack.callback(table.register_forward_pre_hook(save, with_kwargs=True).remove)
                stack.callback(table.register_forward_hook(restore, prepend=True).remove)
        yield
