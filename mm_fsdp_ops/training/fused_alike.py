"""Keeps a reference model fused as its policy is.

Fused operators round differently in 16 bits. With only one of them fused, equal weights would give unequal log-probs.
"""

from __future__ import annotations

from torch import nn

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.patches.fusion.swap import fused_ops
from mm_fsdp_ops.training.fuse import EXAMINERS, FuseHandle, fuse_model


class FusedAlike:
    def __init__(self, policy: nn.Module, reference: nn.Module) -> None:
        self._policy, self._reference = policy, reference
        self._handle: FuseHandle | None = None

    def follow(self) -> None:
        """Call this before the two are compared, since the policy may have been fused or restored meanwhile."""
        wanted = _fused_layers(self._policy)
        if _fused_layers(self._reference) == wanted:
            return
        if self._handle is not None:
            self._handle.undo()
        present = _fused_layers(self._reference)
        if present - wanted:
            raise UnsupportedError(
                f"The reference model has fused {', '.join(sorted(present - wanted))} and the policy has not, so they "
                "would round differently. Call fuse_model on the policy alone: the reference follows it."
            )
        self._handle = fuse_model(self._reference, wanted - present)


def _fused_layers(model: nn.Module) -> set[str]:
    """The loss is left out, since the trainer scores both models with a head of its own."""
    return fused_ops(model) & EXAMINERS.keys()
