"""What a model's forward knows about its batch, and the mask object that carries that to each attention layer.

Many models drop positions or custom keywords on the way down, but every one hands its mask to its layers, and
activation checkpointing keeps it for the recomputation. So the mask is the carrier, and the scope, which ends with
the forward, only fills it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from mm_fsdp_ops.ops.attention.kernels.interface import Band

if TYPE_CHECKING:
    from mm_fsdp_ops.sequence.shard import Shard

Offsets = Tensor | Sequence[int]
OFFSET_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
SHARD_KEY = "sequence_shard"
"""The model keyword under which `shard_batch` passes this rank's part of the plan."""


class BatchFacts:
    """Where the documents of a batch end. A plain class, since FSDP2 takes tuples and dataclasses apart."""

    def __init__(
        self,
        positions: Tensor | None = None,
        q_offsets: Offsets | None = None,
        k_offsets: Offsets | None = None,
        shard: Shard | None = None,
    ) -> None:
        self.positions, self.q_offsets, self.k_offsets = positions, q_offsets, k_offsets
        self.shard = shard


class LayerMask:
    """What a dense mask would have said, in a few numbers."""

    ndim = 0
    """generate() feeds a prepared mask back into mask creation, which asks every mask for this."""

    def __init__(
        self, band: Band, padding: Tensor | None, first_key: int, filled: int | None, facts: BatchFacts | None
    ) -> None:
        self.band = band
        self.padding = padding
        """`[B, tokens so far]`, False on padding."""
        self.first_key = first_key
        """The column of `padding` that describes key 0. A sliding cache has dropped the keys before it."""
        self.filled = filled
        """The number of keys that a static cache has written, or None for all."""
        self.facts = facts
        """None if the mask was made outside a model's forward. The call's own keywords then count."""

    # Some convolution layers are handed the attention layers' mask, and read it as flash attention's padding mask.
    @property
    def shape(self) -> tuple[int, ...]:
        return (0, 0) if self.padding is None else self.padding.shape

    def __getitem__(self, index: Any) -> Tensor:
        assert self.padding is not None
        return self.padding[index]


@dataclass
class Scope:
    """One model's forward. A model inside another gets a scope of its own, which shares `shared`."""

    model: str
    facts: BatchFacts
    padding: Tensor | None = None
    shared: dict[str, Any] = field(default_factory=dict)


SCOPE: ContextVar[Scope | None] = ContextVar("mm_fsdp_ops.scope", default=None)
