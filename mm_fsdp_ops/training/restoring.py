"""Puts back what trial forward passes change in a model and in the process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from mm_fsdp_ops.distributed.randomness import keeping_library_generators, own_stream

LARGEST_RESTORED_BUFFER = 2**20


@contextmanager
def left_as_found(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    # Running statistics and counters change in training mode. Larger buffers are constant tables.
    small = [(x, x.detach().clone()) for x in model.buffers() if x.numel() <= LARGEST_RESTORED_BUFFER]
    try:
        with own_stream(device, 0), keeping_library_generators(), _keeping_embeddings(model):
            yield
    finally:
        for buffer, values in small:
            buffer.data.copy_(values)
        for module, training in modes.items():
            module.training = training
            if isinstance(module, FSDPModule):  # Or an optimiser that is made next would get gathered weights.
                module.reshard()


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
