"""Catches a model that loses its batch's boundaries on the way to an attention layer."""

from __future__ import annotations

import numpy as np

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops.attention.prepare import Inputs
from mm_fsdp_ops.sequence.boundaries import document_starts
from mm_fsdp_ops.sequence.cpu_copies import to_host
from mm_fsdp_ops.sequence.scope import SCOPE, BatchFacts, Scope


def is_packed(scope: Scope, rows: int) -> bool:
    """Whether one of the batch's `rows` holds several documents."""
    facts = scope.facts
    offsets, positions, padding = to_host(facts.q_offsets, facts.positions, scope.padding)
    if offsets is not None:
        return len(np.union1d(offsets.values, [0])) - 1 > rows
    if positions is None:
        return False
    visible = None if padding is None else padding.values[:, -positions.values.shape[-1] :] != 0
    return bool(document_starts(positions.values, visible)[:, 1:].any())


def check_delivery(inputs: Inputs, facts: BatchFacts) -> None:
    """`facts` is what reached the layer."""
    scope = SCOPE.get()
    if scope is None:
        return
    sent = scope.facts
    if sent.shard is not None:
        if facts.shard is None:
            raise UnsupportedError(
                f"{scope.model} hands neither its mask nor its keywords to its attention layers, so they cannot know "
                "that the sequence is sharded. Pass **kwargs down to the attention call, or train it unsharded."
            )
        scope.shared["attended"] = True
    elif inputs.q_offsets is None and (inputs.mask is None or inputs.mask.dim() == 2):
        lost = sent.q_offsets is not None or (sent.positions is not None and facts.positions is None)
        if lost and is_packed(scope, len(inputs.query)):
            raise UnsupportedError(
                f"{scope.model} hands neither its mask nor the document boundaries to its attention layers, so packed "
                "documents would read each other. Pass **kwargs down to the attention call, or do not pack."
            )
