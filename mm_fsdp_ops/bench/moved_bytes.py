"""Counts the bytes that torch's operators read and write."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class ByteCounter(TorchDispatchMode):
    """Adds up the bytes that operators read and write."""

    bytes = 0

    def make_contiguous(self, *operands: Tensor) -> None:
        """The operator copies a strided operand before its kernel runs."""
        self.bytes += sum(2 * x.nbytes for x in operands if not x.is_contiguous())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if operator.is_view or "empty" in name or name == "_unsafe_view":
            return result
        read, written = ([x for x in tree_leaves(y) if isinstance(x, Tensor)] for y in (args, result))
        if name == "index_select":
            read[0] = written[0]
        elif name in ("index_copy_", "index_add_"):
            read, written = read[1:] + read[2:] * (name == "index_add_"), read[2:]
        elif name == "copy_" or name.startswith("new_") or name.endswith("_like"):
            read = read[1:]
        self.bytes += sum(map(_stored_bytes, read + written))
        return result


def _stored_bytes(x: Tensor) -> int:
    """An expanded dimension is read once."""
    return x.itemsize * torch.Size(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride).numel()
