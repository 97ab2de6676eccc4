"""Gathers sharded weights in batches of about one layer, with one collective for each mesh dimension of a batch.

A weight in a checkpoint may be a part of a weight in memory, or be computed from several. So each is a lazy tensor, and
a first reading on the meta device shows which rows of which weights it needs.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from mm_fsdp_ops.training.storage import shards
from mm_fsdp_ops.training.storage.lazy import Lazy, values_of

T = TypeVar("T")
BATCH_BYTES = 2**30
"""A larger layer comes in several batches."""
ALIGNMENT = 8


class Rows(NamedTuple):
    weight: int
    """Its place in `Gatherer.weights`."""
    start: int
    stop: int


class Gatherer:
    """Makes lazy tensors of sharded weights. Every rank must read the same ones, in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.weights: list[Tensor] = []
        self._lazy: dict[Tensor, Tensor] = {}
        self._trace: list[Rows] | None = None
        self._gathered: dict[Rows, Tensor] = {}
        self._computed: dict[Any, Any] = {}

    def lazy(self, weight: Tensor) -> Tensor:
        """The weight with all of its shards. A tied weight gives the same object each time."""
        if weight not in self._lazy:
            fetch = functools.partial(self._rows, len(self.weights))
            self.weights.append(weight)
            self._lazy[weight] = Lazy.of(weight.shape or (1,), weight.dtype, fetch).view(weight.shape)
        return self._lazy[weight]

    def cached_for_batch(self, key: Any, compute: Callable[[], T]) -> T:
        if not self._gathered or self._trace is not None:
            return compute()
        if key not in self._computed:
            self._computed[key] = compute()
        return self._computed[key]

    def rows_needed(self, tensor: Tensor) -> list[Rows]:
        """The rows that reading it would fetch."""
        traced: list[Rows] = []
        self._trace = traced
        try:
            values_of(tensor)
        finally:
            self._trace = None
        return traced

    def batches(self, tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """The values in order, on the device. A batch's tensors share memory, and are dropped before the next."""
        needs = {name: self.rows_needed(tensor) for name, tensor in tensors.items()}
        for names in self._in_batches(needs):
            self._gathered = self._gather(rows for name in names for rows in needs[name])
            batch = {name: values_of(tensors[name]).to(self.device) for name in names}
            self._gathered, self._computed = {}, {}
            yield batch
            batch.clear()

    def _in_batches(self, needs: Mapping[str, list[Rows]]) -> Iterator[list[str]]:
        layers: dict[str, set[Rows]] = defaultdict(set)
        for name, rows in needs.items():
            layer = re.match(r".*?\.\d+\.", name)  # Such as "model.layers.3."
            layers[layer[0] if layer else name].update(rows)
        limit = min(BATCH_BYTES, max(map(self._bytes, layers.values()), default=0))

        names: list[str] = []
        held: set[Rows] = set()
        size = 0
        for name, rows in needs.items():
            added = self._bytes(set(rows) - held)
            if names and added and size + added > limit:
                yield names
                names, held, size = [], set(), 0
                added = self._bytes(set(rows))
            names.append(name)
            held.update(rows)
            size += added
        if names:
            yield names

    def _shape(self, rows: Rows) -> torch.Size:
        return torch.Size([rows.stop - rows.start, *self.weights[rows.weight].shape[1:]])

    def _bytes(self, wanted: Iterable[Rows]) -> int:
        sizes = (self._shape(rows).numel() * self.weights[rows.weight].itemsize for rows in wanted)
        return sum(size + -size % ALIGNMENT for size in sizes)

    def _rows(self, weight: int, start: int, stop: int) -> Tensor:
        rows = Rows(weight, start, stop)
        if self._trace is not None:
            self._trace.append(rows)
            return torch.empty(self._shape(rows), dtype=self.weights[weight].dtype, device="meta")
        if rows in self._gathered:
            return self._gathered[rows]
        # transformers or PEFT computes with this weight while it names the weights, so it cannot wait for a batch.
        return self._gather([rows])[rows].cpu()

    @torch.no_grad()
    def _gather(self, wanted: Iterable[Rows]) -> dict[Rows, Tensor]:
        by_groups: dict[tuple[dist.ProcessGroup, ...], list[Rows]] = defaultdict(list)
        for rows in dict.fromkeys(wanted):
            by_groups[_groups_of(self.weights[rows.weight])].append(rows)

        gathered: dict[Rows, Tensor] = {}
        for groups, members in by_groups.items():
            sizes = [self._bytes([rows]) for rows in members]
            buffer = torch.zeros(sum(sizes), dtype=torch.int8, device=self.device)
            for rows, memory in zip(members, buffer.split(sizes), strict=True):
                weight, shape = self.weights[rows.weight], self._shape(rows)
                gathered[rows] = memory.view(weight.dtype)[: shape.numel()].view(shape)
                shards.copy_own_rows(weight, rows.start, gathered[rows])
            # Each byte is 0 on all ranks but one, so the sum is exact. An all-gather would need a second buffer.
            for group in groups:
                dist.all_reduce(buffer.view(torch.int32), group=group)
        return gathered


def _groups_of(weight: Tensor) -> tuple[dist.ProcessGroup, ...]:
    """The groups over which the weight is sharded."""
    if not isinstance(weight, DTensor):
        return ()
    sharded = [dim for dim, placement in enumerate(weight.placements) if not placement.is_replicate()]
    return tuple(weight.device_mesh.get_group(dim) for dim in sharded if weight.device_mesh.size(dim) > 1)
