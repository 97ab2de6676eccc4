"""Packs and shards the calls `model(..., labels=, fused_lm_head=True)`, by which TRL scores tokens without logits.

The hooks keep nothing on the model, so they can stay on it. Any other call, such as one to generate, passes unchanged.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.patches.transformers.shared_prefixes import default_sharing
from mm_fsdp_ops.patches.transformers.structure import media_in, submodels, windows_of
from mm_fsdp_ops.sequence.batch import shard_batch
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.gather import gather_sequence
from mm_fsdp_ops.sequence.record import RECORD_KEY, BatchRecord, record_of
from mm_fsdp_ops.sequence.rows import Padding, pack_rows
from mm_fsdp_ops.sequence.selection import among_zeros

_CANDIDATE_KEYS = "support_ids", "score_ids"
"""Further tokens to score for each label, shaped `[rows, columns, candidates]`."""
_PER_TOKEN_FIELDS = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs"


class _Pass(NamedTuple):
    """What the hooks of one call share."""

    padding: Padding
    scored: Tensor
    """This rank's tokens that have a target. Only these go through the head."""
    label_mask: Tensor


_passes: WeakKeyDictionary[BatchRecord, _Pass] = WeakKeyDictionary()


def shard_scoring(model: nn.Module) -> None:
    """`model` is the outermost module, so that an adapter's wrapper sees the same tokens as the layers do."""
    if _shard_inputs not in model._forward_pre_hooks.values():  # Two trainers may share a model.
        model.register_forward_pre_hook(_shard_inputs, with_kwargs=True)
        backbone_of(model).register_forward_hook(_keep_scored_tokens, with_kwargs=True)
        model.register_forward_hook(_gather_outputs, with_kwargs=True, prepend=True)


def backbone_of(model: nn.Module) -> nn.Module:
    host = next(submodels(model))
    return host.model if host.base_model is host else host.base_model


def packed_text(batch: dict[str, Any]) -> tuple[dict[str, Any], Padding]:
    if media := media_in(batch, tuple(batch["input_ids"].shape)):
        raise UnsupportedError(
            f"The batch has {media[0]}, and this trainer is served for text only. Leave out parallelize_trainer: the "
            "patch alone serves it."
        )
    return pack_rows(batch)


def sharded_for(model: nn.Module, packed: dict[str, Any], may_share: bool = True) -> dict[str, Any]:
    windows = windows_of(next(submodels(model)).config)
    return shard_batch(packed, windows=windows, share_prefixes=may_share and default_sharing(model))


@torch.compiler.disable
def _shard_inputs(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not kwargs.get("fused_lm_head") or RECORD_KEY in kwargs:
        return None
    packed, padding = packed_text({name: value for name, value in kwargs.items() if name not in _CANDIDATE_KEYS})
    # Each copy of a token would have candidates of its own.
    local = sharded_for(model, packed, may_share=all(kwargs.get(name) is None for name in _CANDIDATE_KEYS))
    for name in "labels", "num_items_in_batch", "shift_weights":
        local.pop(name, None)
    record, device = local[RECORD_KEY], local["input_ids"].device

    targets = record.on_host("shift_labels")[0].numpy()
    scored = np.flatnonzero(targets != IGNORED)
    own_tokens = padding.kept if record.shard is None else padding.kept[record.shard.own_tokens]
    local["shift_labels"] = _with_filler(sent_to(device, targets[scored]))
    for name in _CANDIDATE_KEYS:
        if kwargs.get(name) is not None:
            label_places = sent_to(kwargs[name].device, own_tokens[scored] + 1)
            local[name] = _with_filler(kwargs[name].flatten(0, 1)[label_places])

    _passes[record] = _Pass(padding, sent_to(device, scored), kwargs["labels"][:, 1:] != IGNORED)
    return args, local


def _with_filler(rows: Tensor) -> Tensor:
    """A rank may have no target. One more row, whose result is dropped, keeps its head in the backward pass."""
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[None]


def _pass_of(kwargs: dict[str, Any]) -> _Pass | None:
    record = record_of(kwargs)
    return None if record is None else _passes.get(record)


@torch.compiler.disable
def _keep_scored_tokens(backbone: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """Without Triton, as on Ascend, TRL's head would work through the prompts too."""
    current = _pass_of(kwargs)
    if current is not None:
        output["last_hidden_state"] = _with_filler(output.last_hidden_state[0].index_select(0, current.scored))


@torch.compiler.disable
def _gather_outputs(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    current = _pass_of(kwargs)
    if current is None:
        return None
    fields = {}
    for name in _PER_TOKEN_FIELDS:
        own = getattr(output, name)
        if own is not None:
            as_numbers = own[0, :-1].float()  # HCCL sends no booleans.
            local = among_zeros(as_numbers, current.scored, kwargs["input_ids"].shape[1])[None]
            # The last column predicts nothing, and TRL's head has none for it.
            fields[name] = current.padding.restore(gather_sequence(local, kwargs, of_targets=True))[:, :-1].to(
                own.dtype
            )
    return type(output)(**fields, label_mask=current.label_mask, aux_loss=output.aux_loss)
