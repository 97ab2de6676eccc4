"""What the rest of the package knows about a kernel.

Tensors cross this boundary as `[B, S, N, D]` views with any strides: B rows, S tokens, N heads of size D. Packed
documents are one row. The log-sum-exp (LSE) is `[B, N, S]`, in natural log and at least fp32.
"""

from __future__ import annotations

import enum
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.sequence.selection import Selection

T = TypeVar("T")


class KernelLayout(enum.Enum):
    BNSD = "BNSD"
    BSND = "BSND"
    SBH = "SBH"
    TND = "TND"


class Band(NamedTuple):
    """How many keys a query sees to the left and to the right of its own key. None means all of them.

    If there are more keys than queries, the last query's own key is the last key.
    """

    left: int | None
    right: int | None

    @property
    def windowed(self) -> bool:
        return self not in (FULL, CAUSAL)


FULL = Band(None, None)
CAUSAL = Band(None, 0)


class Segments(NamedTuple):
    """Cumulative query and key offsets of packed documents, from 0."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]

    @classmethod
    def from_lengths(cls, queries: Iterable[int], keys: Iterable[int]) -> Segments:
        return cls((0, *itertools.accumulate(queries)), (0, *itertools.accumulate(keys)))

    def bounds(self) -> Iterator[tuple[int, int, int, int]]:
        """Each segment's query start and stop, and key start and stop."""
        return zip(self.queries, self.queries[1:], self.keys, self.keys[1:], strict=False)


@dataclass(frozen=True, eq=False)
class KernelCall:
    """Which queries meet which keys in one call of a kernel. Every layer of a batch uses the same ones.

    A kernel may assume that no segment is empty, that every query sees a key, and that a segment under any band but
    FULL has no more queries than keys. Vendors disagree, or crash, on the rest.
    """

    queries: Selection
    """No query occurs twice. The kernel is handed these tokens, and no others."""
    keys: Selection
    layout: KernelLayout
    band: Band
    segments: Segments | None = None
    spans: tuple[np.ndarray, np.ndarray] | None = None
    """In place of band and segments: each query's first key and last key + 1, `[B, S]`. For the fallback alone."""
    kernel: Kernel | None = None
    """If this call needs another kernel than the rest of its layer."""
    _memo: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def memo(self, key: Hashable, build: Callable[[], T]) -> T:
        """Build offset and index tensors once for the batch, not once for each layer."""
        if key not in self._memo:
            with torch.inference_mode(False):
                self._memo[key] = build()
        return self._memo[key]


class Scoring(NamedTuple):
    """What turns `q . k` into weights."""

    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    deterministic: bool = False
    mask: Tensor | None = None
    """Broadcasts to `[B, N, Sq, Sk]`. Boolean (True attends) or additive."""
    bias: Tensor | None = None
    """Like an additive mask, but it receives a gradient."""
    sinks: Tensor | None = None
    """`[N]`. A kernel gets them only if `has_sinks`; for the others they are folded in afterwards."""
    picks: Tensor | None = None
    """`[queries, 1 or KV heads, keys picked]`, for all of a sparse layer's calls. Other kernels ignore it."""

    def of_heads(self, heads: slice) -> Scoring:
        """For some query heads, where there is no mask and no bias."""
        return self if self.sinks is None else self._replace(sinks=self.sinks[heads])


class AttentionSpec(NamedTuple):
    """The sizes and features of an attention call, with no tensors. They decide which kernel can run it."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    longest: int
    """The most tokens of one document that a kernel call will hold."""
    batch: int = 1
    q_len: int = 0
    k_len: int = 0
    """These two may differ between the ranks of a group, so the choice of a kernel must not depend on them."""
    band: Band = FULL
    softcap: bool = False
    dropout: bool = False
    deterministic: bool = False
    mask: torch.dtype | None = None
    """The dtype of the 4-D mask, if there is one."""


class Partial(NamedTuple):
    """The result of attention over some of the keys."""

    out: Tensor
    lse: Tensor
    state: Any = None
    """What the kernel needs to repeat its dropout in the backward pass. Without dropout, it must accept None."""


class Gradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None


Shortcut = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From `[B, N, S, D]` q, k and v to the output, `[B, S, N, D]`, and the LSE."""


class Kernel(ABC):
    backend: str
    name: str
    dense_layout: KernelLayout | None = None
    """The layout of its dense calls, if it has only one. None follows the routing table."""
    copies_strided = False
    """Whether it copies an operand that is not contiguous, in each call."""

    @abstractmethod
    def gap(self, spec: AttentionSpec) -> str | None:
        """Name the feature that this kernel lacks for such a call, or return None. Raise past the device's limits."""

    def has_sinks(self, device: torch.device) -> bool:
        return False

    def head_dims(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        """The sizes that the caller must pad the heads of q and k, and of v, to."""
        return (max(head_dim, value_dim),) * 2

    def shortcut(self, call: KernelCall, scoring: Scoring) -> Shortcut | None:
        """`forward` for one call that has no state, if the kernel can take transformers' layout with no transposes."""
        return None

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Partial: ...

    @abstractmethod
    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: KernelCall, scoring: Scoring
    ) -> Gradients:
        """This call's share of the gradients. `merged` has the output and LSE over all keys, and this call's state."""


def unit_stride(x: Tensor) -> Tensor:
    """Fused kernels need a last stride of 1, and torch's CPU kernel returns wrong numbers without it."""
    return x if x.stride(-1) == 1 else x.contiguous()


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
