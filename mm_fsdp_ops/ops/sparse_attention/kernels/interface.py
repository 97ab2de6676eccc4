"""What a kernel for picked keys is. It is a kernel of attention that also reads `Scoring.picks`.

A call's picks count from the first key that the call gets. Every query has at least one.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Kernel, KernelCall, Scoring
from mm_fsdp_ops.ops.sparse_attention.buffers import Span


class Picking(NamedTuple):
    """What a kernel must know of a sparse layer, beside its `AttentionSpec`."""

    picks: int
    heads: int = 1
    """1, or the KV heads if each has picks of its own."""
    shared_values: bool = False
    """Whether each value is the first channels of its key."""
    has_gaps: bool = False
    """Whether a query may have fewer `picks`, although it has more keys to see."""


class SparseKernel(Kernel):
    def gap(self, spec: AttentionSpec) -> None:
        return None

    def lacks(self, spec: AttentionSpec, picking: Picking) -> str | None:
        """What keeps it from such a layer, if anything does."""
        return None

    def pick(self, q: Tensor, keys: Tensor, weights: Tensor, span: Span, picks: Tensor) -> bool:
        """Do as `indexer.pick_entries` does for single tokens, or return False. `keys` has the model's dtype."""
        return False

    def head_dims(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        return head_dim, value_dim


def picks_of(call: KernelCall, scoring: Scoring) -> Tensor:
    assert scoring.picks is not None
    return call.queries.take(scoring.picks, 0)
