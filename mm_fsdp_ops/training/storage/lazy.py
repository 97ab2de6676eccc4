"""Tensors whose values are fetched only when they are read, a few rows at a time.

transformers renames, stacks, splits and casts weights on their way to and from a file, by rules that differ for each
family and release. Its own code does that to these tensors too, at no cost. Reading rows of a result then fetches just
the rows that they come from.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mm_fsdp_ops.core.errors import UnsupportedError

aten = torch.ops.aten
BLOCK_BYTES = 2**25


@dataclass
class Source:
    shape: torch.Size
    rows: Callable[[int, int], Tensor]
    """Gives `[start:stop]` of the values. That range is not empty."""
    overwritten: Tensor | None = None
    """All of the values, once something has been copied into them."""


class Lazy(Tensor):
    """A view of a source. Views, casts, `cat` and `stack` of it stay lazy, and any other operator reads it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    source: Source
    window: Tensor
    """On the meta device: the same view of a contiguous tensor that is shaped like the source."""

    def __new__(cls, source: Source, window: Tensor) -> Any:
        layout = {"strides": window.stride(), "storage_offset": window.storage_offset(), "dtype": window.dtype}
        self = Tensor._make_wrapper_subclass(cls, window.shape, device="cpu", **layout)  # type: ignore[arg-type]
        self.source, self.window = source, window
        return self

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, rows: Callable[[int, int], Tensor]) -> Lazy:
        """The shape has at least one dimension."""
        return cls(Source(torch.Size(shape), rows), torch.empty(shape, dtype=dtype, device="meta"))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"a {self.dtype} tensor of shape {tuple(self.shape)} that has not been read"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A copy is made to be changed, as by PEFT's `modules_to_save`, so it is real."""
        values = self.read().clone()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        """`self[start:stop]`, as a real tensor. It may share memory with a file, so do not write to it."""
        window = self.window[start:stop] if self.dim() else self.window
        if not window.numel():
            return torch.empty(window.shape, dtype=self.dtype, device="cpu")
        row_size = self.source.shape[1:].numel()
        first = int(window.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(window.shape, window.stride(), strict=True))
        block = self.source.rows(first // row_size, last // row_size + 1).contiguous()
        return block.as_strided(window.shape, window.stride(), block.storage_offset() + first % row_size)

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, Tensor]]:
        """Rows `[start:stop]` in parts of about `BLOCK_BYTES`, each with the number of its first row."""
        if stop is None:
            stop = len(self) if self.dim() else 1
        step = max(BLOCK_BYTES // max(self.shape[1:].numel() * self.itemsize, 1), 1)
        return ((first, self.read(first, min(first + step, stop))) for first in range(start, stop, step))

    def _snapshot(self) -> Lazy:
        """The same view, which a later `_overwrite` does not change."""
        return Lazy(replace(self.source), self.window)

    def _overwrite(self, new: Tensor) -> None:
        """The source changes, so that every view of it sees the new values."""
        source, window = self.source, self.window
        values = source.rows(0, source.shape[0]).clone(memory_format=torch.contiguous_format)
        values.as_strided(window.shape, window.stride(), window.storage_offset()).copy_(new)
        source.overwritten = values
        source.rows = lambda start, stop: values[start:stop]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """torch's own setter would keep the old source."""
        new = nn.Parameter(value.detach(), self.requires_grad) if isinstance(self, nn.Parameter) else value.detach()
        torch.utils.swap_tensors(self, new)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        schema = func._schema.arguments
        given = dict(zip([argument.name for argument in schema], args, strict=False)) | kwargs
        if func is aten.copy_.default and isinstance(first, Lazy):  # As in `load_state_dict`.
            first._overwrite(values_of(args[1]))
            return first
        written = (argument.name for argument in schema if argument.alias_info and argument.alias_info.is_write)
        if any(isinstance(given.get(name), Lazy) for name in written):
            raise UnsupportedError(
                f"{func.__name__} would change a weight in place before it has been read from its file. Change it "
                "after load_model, or assign a new tensor to its .data. Merge PEFT adapters in a stock model."
            )
        if (func.is_view or func is aten._unsafe_view.default) and func is not aten.view.dtype:
            windows = func(first.window, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda window: Lazy(first.source, window), windows)
        stays_on_cpu = given.get("device") in (None, torch.device("cpu"))
        if func in (aten._to_copy.default, aten.clone.default) and first.dim() and stays_on_cpu:
            dtype = given.get("dtype") or first.dtype
            snapshot = first._snapshot()
            return Lazy.of(first.shape, dtype, lambda start, stop: snapshot.read(start, stop).to(dtype))
        if func is aten.cat.default and _are_alike(first):
            return _concatenated([part._snapshot() for part in first], given.get("dim", 0) % first[0].dim())
        if func is aten.stack.default and _are_alike(first):
            dim = given.get("dim", 0) % (first[0].dim() + 1)
            return _concatenated([Lazy(replace(part.source), part.window.unsqueeze(dim)) for part in first], dim)
        if func is aten.equal.default and _are_alike(args) and first.shape == args[1].shape:
            pairs = zip(first.blocks(), args[1].blocks(), strict=True)
            return all(torch.equal(left, right) for (_, left), (_, right) in pairs)
        args, kwargs = tree_map_only(Lazy, lambda tensor: tensor.read().clone(), (args, kwargs))
        return func(*args, **kwargs)


def values_of(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, Lazy) else tensor


def _are_alike(parts: Sequence[Tensor]) -> bool:
    return all(
        isinstance(part, Lazy) and part.dtype == parts[0].dtype and part.dim() == parts[0].dim() > 0 for part in parts
    )


def _concatenated(parts: list[Lazy], dim: int) -> Lazy:
    shape = torch.cat([part.window for part in parts], dim).shape
    firsts = list(itertools.accumulate(map(len, parts), initial=0)) if dim == 0 else [0] * len(parts)

    def rows(start: int, stop: int) -> Tensor:
        pairs = zip(parts, firsts, strict=False)
        inside = [(part, first) for part, first in pairs if first < stop and start < first + len(part)]
        return torch.cat([part.read(max(start - first, 0), stop - first) for part, first in inside], dim)

    return Lazy.of(shape, parts[0].dtype, rows)
