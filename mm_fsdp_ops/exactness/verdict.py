"""What the checker has found out about a model, and which batches that rules out."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.exactness.outputs import Shapes
from mm_fsdp_ops.patches.transformers.loss import OwnLoss, is_right_as_it_is
from mm_fsdp_ops.sequence.cpu_copies import values_on_cpu
from mm_fsdp_ops.sequence.record import SHARES_PREFIXES, record_of
from mm_fsdp_ops.sequence.scope import Scope


class Batches(Enum):
    """The packed or sharded batches on which a fault shows."""

    ALL = auto()
    WITH_PADDING = auto()
    WITHOUT_OFFSETS = auto()
    """Those whose boundaries are only in `position_ids`."""
    WITH_SHARED_PREFIXES = auto()


@dataclass
class Verdict:
    """It refuses nothing by itself. A model that mixes tokens is right on rows that hold one document each."""

    untested: Exception | None = None
    """Why the check could not be finished."""
    faults: dict[Batches, str] = field(default_factory=dict)
    """Where results or gradients differ from those of each document alone, with the message for each."""
    own_losses: dict[str, OwnLoss | None] = field(default_factory=dict)
    """For each model class whose loss does not come straight from the loss function. None if it is not exact."""
    shapes: defaultdict[str, Shapes] = field(default_factory=lambda: defaultdict(Shapes))
    """Of each model class's outputs."""

    # The loss as a wrapper, a hook or an instance's forward makes it.
    outer_loss_fault: str | None = None
    """Given if it is no sum over targets."""
    outer_loss_is_extra_term: bool = False
    """Whether most of the loss is such a sum."""
    outer_loss_survives_packing: bool = True

    def raise_any_fault(self) -> None:
        for message in *self.faults.values(), self.outer_loss_fault:
            if message:
                raise UnsupportedError(message)

    def require_exact_layers(self, scope: Scope) -> None:
        if not (self.faults or self.untested) or scope.rows_are_documents():
            return
        if self.untested:
            warn_once(f"{scope.model} was not checked on packed or sharded batches. {self.untested}")
        for batches, message in self.faults.items():
            if batches is Batches.WITHOUT_OFFSETS and scope.boundaries.q_offsets is not None:
                continue
            if batches is Batches.WITH_PADDING and (scope.padding is None or values_on_cpu(scope.padding).all()):
                continue
            if batches is Batches.WITH_SHARED_PREFIXES and SHARES_PREFIXES not in getattr(scope.record, "options", ()):
                continue
            raise UnsupportedError(message)

    def require_exact_outer_loss(self, arguments: dict[str, Any]) -> None:
        record = record_of(arguments)
        if self.outer_loss_fault is None or record is None or arguments.get("labels") is None:
            return
        documents, divisor = record.documents, arguments.get("num_items_in_batch")
        if documents.document_labels is not None:  # Every rank of a replica has the scores of all its documents.
            is_right = divisor is None or math.isclose(divisor * record.ranks, max(documents.target_count, 1))
        elif record.shard is not None or (documents.is_packed and not self.outer_loss_survives_packing):
            is_right = False
        else:
            is_extra_term = self.outer_loss_is_extra_term and not documents.is_packed
            is_right = is_right_as_it_is(record, record.on_host("shift_labels"), divisor, is_extra_term)
        if not is_right:
            raise UnsupportedError(self.outer_loss_fault)
