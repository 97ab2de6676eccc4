"""All that `shard_batch` knows of a batch. It travels in the model's keywords, so several batches can be in flight."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.sequence.counts import Count
from mm_fsdp_ops.sequence.cpu_copies import provide_copy
from mm_fsdp_ops.sequence.documents import Documents, tokens_of
from mm_fsdp_ops.sequence.shard import Shard

RECORD_KEY = "batch_record"
"""The model keyword under which `shard_batch` passes the record."""
READ_ON_HOST = (
    *("input_ids", "position_ids", "attention_mask", "cu_seq_lens_q", "cu_seq_lens_k"),
    *("labels", "shift_labels", "shift_weights"),
)
SHARES_PREFIXES = "shared prefixes"
"""It is among a record's `options` if any replica's batch shares them."""
_NO_OPTIONS = *READ_ON_HOST, "routed_experts", "inputs_embeds", "num_items_in_batch", "use_cache", "return_dict"


class _Returned(NamedTuple):
    """A tensor as `shard_batch` returned it."""

    tensor: Tensor
    version: int
    on_host: Tensor


class BatchRecord:
    """This is a plain class, since FSDP2 rebuilds dataclasses and tuples, and rounds the tensors in them."""

    def __init__(self, documents: Documents, shard: Shard | None = None) -> None:
        self.documents = documents
        """The whole batch."""
        self.shard = shard
        """This rank's part of it, under context parallelism or with shared prefixes."""
        self.own_targets: int | None = None
        """With shared prefixes, how many of the batch's targets this rank's tokens stand for."""
        self.weighted_loss: tuple[weakref.ref[Tensor], int] | None = None
        """The last loss that is known to follow `shift_weights`, and its version."""
        self.divisor: float | None = None
        """This rank's `num_items_in_batch`, if the batch has labels."""
        self.divisor_with_first_labels = 1.0
        """The divisor for a model that also predicts each document's first label."""
        self.share_of_step = 1.0
        """The part of the step's targets that this batch has on all replicas. It is below 1 under accumulation."""
        self.step: Count | None = None
        """Under accumulation, what `count_targets` has returned for the step."""
        self.unshifted_labels: Tensor | None = None
        """What a loss that does not shift needs, where `labels` has lost each document's first label."""
        self.options: frozenset[str] = frozenset()
        """The switches and further inputs that any rank's batch has."""
        self._returned: dict[str, _Returned] = {}

    def __repr__(self) -> str:
        return f"BatchRecord({len(self.documents.lengths)} documents, {self.shard or 'not sharded'})"

    def __deepcopy__(self, memo: dict[int, Any]) -> BatchRecord:
        return self  # A copy of the batch is still compared with what was returned.

    @property
    def ranks(self) -> int:
        """How many share this batch."""
        return len(self.shard.held) if self.shard else 1

    def exact_values(self, name: str, given: Tensor) -> Tensor:
        """FSDP2 may have rounded a float tensor to its `param_dtype`. This undoes that, but no edit."""
        returned = self._returned.get(name)
        if returned is None or (returned.tensor.dtype, returned.tensor.shape) == (given.dtype, given.shape):
            return given
        exact = returned.tensor.to(given.device)
        return torch.where(exact.to(given.dtype) == given, exact, given) if exact.shape == given.shape else given

    def note_returned(self, name: str, tensor: Tensor, on_host: Tensor) -> None:
        self._returned[name] = _Returned(tensor, tensor._version, on_host.clone())

    def has_returned(self, name: str) -> bool:
        return name in self._returned

    def on_host(self, name: str) -> Tensor:
        """The values that `shard_batch` returned under this name."""
        return self._returned[name].on_host

    def is_untouched(self, name: str, tensor: object) -> bool:
        """Whether this is surely what `shard_batch` returned under that name. It never waits for a device."""
        returned = self._returned.get(name)
        if returned is None or returned.tensor is not tensor:
            return False
        if returned.tensor.is_cpu:  # A write through NumPy counts no version.
            return torch.equal(returned.tensor, returned.on_host)
        return returned.tensor._version == returned.version

    def has_divisor(self, arguments: Mapping[str, Any]) -> bool:
        """False if the caller, such as a trainer, has put in a count of its own."""
        given = arguments.get("num_items_in_batch")
        return isinstance(given, float) and given in (self.divisor, self.divisor_with_first_labels)

    def provide_copies(self, arguments: Mapping[str, Any], stand_ins: Mapping[str, Any] | None = None) -> None:
        """Spare this forward pass from copying these arguments, or their `stand_ins`, back from the device."""
        for name, returned in self._returned.items():
            if self.is_untouched(name, arguments.get(name)):
                provide_copy((stand_ins or arguments)[name], returned.on_host)

    def require_unedited_labels(self, arguments: Mapping[str, Any]) -> None:
        """The loss reads `shift_labels`, so an edit of `labels` alone would be lost. Only the editing rank raises."""
        if "shift_labels" not in self._returned:
            return
        if self._is_edited("labels", arguments) and not self._is_edited("shift_labels", arguments):
            raise InputError(
                "labels was changed after shard_batch had shifted and counted it, so the loss would not follow the "
                "change. Edit the batch's labels before shard_batch."
            )

    def _is_edited(self, name: str, arguments: Mapping[str, Any]) -> bool:
        given = arguments.get(name)
        if not isinstance(given, Tensor) or self.is_untouched(name, given):
            return False
        original = self.on_host(name)
        return not torch.equal(given[..., -original.shape[-1] :], original.to(given))  # Prompt tuning adds in front.


def record_of(arguments: Mapping[str, Any]) -> BatchRecord | None:
    return arguments.get(RECORD_KEY)


def shard_in(arguments: Mapping[str, Any]) -> Shard | None:
    record = arguments.get(RECORD_KEY)
    return None if record is None else record.shard


def options_in(arguments: Mapping[str, Any]) -> list[str]:
    """The switches and the further per-token inputs among these keywords. Each may bring a term to a loss."""
    tokens = tokens_of(arguments)
    options = []
    for name, value in arguments.items():
        is_per_token = isinstance(value, Tensor) and tokens is not None and value.shape[:2] == tokens.shape[:2]
        if name not in _NO_OPTIONS and (is_per_token or isinstance(value, bool | float | str)):
            options.append(name)
    return options


def option_names(arguments: Mapping[str, Any]) -> frozenset[str]:
    """They also say which switches are off."""
    names = options_in(arguments)
    off = [f"not {name}" for name in names if not isinstance(arguments[name], Tensor) and not arguments[name]]
    return frozenset(names + off)
