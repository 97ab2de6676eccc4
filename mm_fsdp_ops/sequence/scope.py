"""What the forward pass of a model knows about its batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
from torch import Tensor

from mm_fsdp_ops.sequence.boundaries import Offsets, document_starts
from mm_fsdp_ops.sequence.cpu_copies import cpu_copies, queue_for_copy, values_of
from mm_fsdp_ops.sequence.record import BatchRecord
from mm_fsdp_ops.sequence.shard import Shard


class Boundaries:
    """Where the documents of a batch end, in each form that the caller gave.

    This is a plain class, since FSDP2 takes tuples and dataclasses apart on their way into a layer.
    """

    def __init__(
        self,
        positions: Tensor | None = None,
        q_offsets: Offsets | None = None,
        k_offsets: Offsets | None = None,
        shard: Shard | None = None,
    ) -> None:
        self.positions, self.q_offsets, self.k_offsets = positions, q_offsets, k_offsets
        self.shard = shard


@dataclass
class Scope:
    """One model's forward call. A model inside another, such as a backbone or a vision tower, has its own."""

    model: str
    """The model's class name, for messages."""
    boundaries: Boundaries
    padding: Tensor | None = None
    """The 2-D attention mask, if the model was given one."""
    outer: Scope | None = None
    shape: tuple[int, int] | None = None
    """The rows and columns of the tokens that the model was given, if it reads text."""
    sliced: bool = False
    """Whether the caller has sharded the sequence for itself."""
    dense_mask: bool = False
    """Whether the model was given a 4-D mask, which replaces the boundaries."""
    record: BatchRecord | None = None
    """Given if the batch comes from `shard_batch`. Every rank then makes this call."""
    forward: Callable[..., Any] | None = None
    """The class's own function, whose `parameters` follow."""
    parameters: dict[str, inspect.Parameter] = field(default_factory=dict)

    # What a hook can do besides changing the arguments.
    instead_of_forward: Callable[[dict[str, Any]], Any] | None = None
    """Takes the arguments, and gives the output."""
    after_forward: list[Callable[[Any], Any]] = field(default_factory=list)
    """Each takes the output and returns it, changed or not. The last one runs first."""

    # What the hooks and layers of one call tell each other. These are set on the outermost scope.
    in_check: bool = False
    """The checker makes this call, and each replica is on its own."""
    own_loss: Enum | None = None
    """The checker's verdict on the head's own loss."""
    innermost: Scope | None = None
    """The last scope with tokens, which is the backbone's."""
    scored_documents: int = 0
    """How many documents a classifier has given a score to."""
    has_exact_balancing_loss: bool = False
    stock_documents: Tensor | None = None
    """Each token's document, if transformers' own mask has numbered them."""
    misplaces_overlay: bool = False
    """transformers' own mask looks up a model's overlay by the position in a document."""
    attended_across_ranks: bool = False
    """An attention layer has received the shard."""
    handles_media: bool = False
    """Some model in the call has a hook that shares out images."""

    # These are set on the scope of a model that has towers.
    encodes_media: bool = False
    """The model runs on one sample alone, only as far as its language model."""
    groups: np.ndarray | None = None
    """For each token of the whole flattened batch, the group whose tokens all see each other, or -1."""

    @property
    def outermost(self) -> Scope:
        return self if self.outer is None else self.outer.outermost

    def and_outer(self) -> Iterator[Scope]:
        yield self
        if self.outer is not None:
            yield from self.outer.and_outer()

    @property
    def is_sharded(self) -> bool:
        return self.boundaries.shard is not None or self.sliced

    def rows_are_documents(self) -> bool:
        """False if the batch is packed or sharded. This may copy the boundaries to the CPU, so ask it last."""
        return not self.is_sharded and (self.shape is None or self.dense_mask or not self.is_packed(self.shape[0]))

    def is_packed(self, rows: int) -> bool:
        """Whether one of the batch's `rows` holds several documents."""
        given = self.boundaries
        if given.q_offsets is None and given.positions is None:
            return False
        offsets, positions, padding = values_of(cpu_copies(given.q_offsets, given.positions, self.padding))
        if offsets is not None:
            return len(np.union1d(offsets, [0])) - 1 > rows
        assert positions is not None
        visible = None if padding is None else padding[:, -positions.shape[-1] :] != 0
        return bool(document_starts(positions, visible)[:, 1:].any())

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = SCOPE.set(self)
        try:
            given = self.boundaries
            queue_for_copy(given.positions, given.q_offsets, given.k_offsets, self.padding)
            yield
        finally:
            SCOPE.reset(token)
            # These refer back to the scope, and a cycle would keep the batch on the device until a collection.
            self.innermost = self.instead_of_forward = None
            self.after_forward.clear()


SCOPE: ContextVar[Scope | None] = ContextVar("mm_fsdp_ops.scope", default=None)
"""The innermost forward call that is running. It is unset during a recomputation in the backward pass."""
