"""The mask object that carries a batch's boundaries to each attention layer, and the check that they arrived.

Many models drop positions or custom keywords on the way down, but every one hands its mask to its layers, and
activation checkpointing keeps the mask for the recomputation. So the boundaries travel in the mask.
"""

from typing import Any

from torch import Tensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops.attention.arguments import Arguments
from mm_fsdp_ops.ops.attention.kernels.interface import Band
from mm_fsdp_ops.ops.attention.overlay import Overlay
from mm_fsdp_ops.sequence.scope import SCOPE, Boundaries
from mm_fsdp_ops.sequence.shard import Shard


class LayerMask:
    """What a dense mask would have said, in a few numbers."""

    ndim = 0
    """generate() feeds a prepared mask back into mask creation, which asks every mask for this."""

    def __init__(
        self,
        band: Band,
        padding: Tensor | None,
        first_key: int,
        filled: int | None,
        boundaries: Boundaries | None,
        overlay: Overlay | None,
    ) -> None:
        self.band, self.overlay = band, overlay
        self.padding = padding
        """`[B, tokens so far]`, False on padding."""
        self.first_key = first_key
        """The column of `padding` that describes key 0. A sliding cache has dropped the keys before it."""
        self.filled = filled
        """The number of keys that a static cache has written, or None for all."""
        self.boundaries = boundaries
        """None if the mask was made outside a model's forward. The call's own keywords then count."""

    # Some convolution layers are handed the attention layers' mask, and read it as flash attention's padding mask.
    @property
    def shape(self) -> tuple[int, ...]:
        return (0, 0) if self.padding is None else self.padding.shape

    def __getitem__(self, index: Any) -> Tensor:
        assert self.padding is not None
        return self.padding[index]


def check_delivery(arguments: Arguments, shard: Shard | None) -> None:
    """Raise if the model was given a shard or several documents, and that news did not reach this layer."""
    scope = SCOPE.get()
    if scope is None:
        return
    sent = scope.boundaries
    if sent.shard is not None:
        if shard is None:
            raise UnsupportedError(
                f"{scope.model} hands neither its mask nor its keywords to its attention layers, so they cannot know "
                "that the sequence is sharded. Pass **kwargs down to the attention call, or train it unsharded."
            )
        scope.outermost.attended_across_ranks = True
    elif arguments.q_offsets is None and not arguments.has_dense_mask:
        lost = sent.q_offsets is not None or (sent.positions is not None and arguments.positions is None)
        if lost and scope.is_packed(len(arguments.query)):
            raise UnsupportedError(
                f"{scope.model} hands neither its mask nor the document boundaries to its attention layers, so packed "
                "documents would read each other. Pass **kwargs down to the attention call, or do not pack."
            )
