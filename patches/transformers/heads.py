"""A classifier gives one result for a whole row. Here it gets one for each document."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import SequenceClassifierOutputWithPast

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.patches.transformers.hooks import add_step, shard_of
from mm_fsdp_ops.patches.transformers.structure import is_stock
from mm_fsdp_ops.sequence.cpu_copies import cpu_copies, queue_for_copy, values_of
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.fetch import Fetch
from mm_fsdp_ops.sequence.record import BatchRecord
from mm_fsdp_ops.sequence.scope import Scope
from mm_fsdp_ops.sequence.shard import Shard


def install(editor: Editor) -> None:
    add_step(editor, "classifier", _score_documents_if_needed)


def _pools_last_token(forward: Callable[..., Any] | None) -> bool:
    """Whether this is transformers' classifier for decoders, which applies `score` to a row's last real token.

    Nothing public says so, and some classes of the same name pool in another way. If the variable is renamed, packed
    rows are refused, and the sweep's `scores` column fails.
    """
    if not inspect.isfunction(forward) or not is_stock(forward):
        return False
    code = inspect.unwrap(forward).__code__
    return "last_non_pad_token" in code.co_varnames and "score" in code.co_names


def is_classifier(model: Any) -> bool:
    if model.config.is_encoder_decoder or not hasattr(model, "score"):
        return False
    return any(_pools_last_token(vars(parent).get("forward")) for parent in type(model).__mro__)


def _score_documents_if_needed(model: Any, scope: Scope, arguments: dict[str, Any]) -> None:
    if scope.shape is None or scope.sliced or not (is_classifier(model) and _pools_last_token(scope.forward)):
        return
    queue_for_copy(arguments.get("input_ids"))
    record = scope.outermost.record
    needs_weighted_loss = record is not None and record.has_divisor(arguments)
    if needs_weighted_loss or scope.outermost.in_check or not scope.rows_are_documents():
        scope.instead_of_forward = functools.partial(_score_documents, model, scope)


def _score_documents(model: Any, scope: Scope, arguments: dict[str, Any]) -> Any:
    """In place of the classifier's forward. Every rank of a group gets all the scores, in the documents' order."""
    shard, labels = shard_of(scope, arguments), arguments.get("labels")
    pooled = _pooled_tokens(shard, arguments, model.config.get_text_config().pad_token_id)
    if labels is not None and "shift_labels" in arguments:
        raise InputError(
            f"{scope.model} needs one label for each document, but labels is shaped like input_ids, so shard_batch "
            "took it for a label for each token. Pass [documents] or [documents, outputs]; if that is the shape of "
            "input_ids by chance, pad the rows by one more masked token."
        )
    if labels is not None and len(labels) != len(pooled):
        raise InputError(
            f"{scope.model} gives a score to each of the batch's {len(pooled)} documents, but labels is "
            f"{tuple(labels.shape)}. Pass one label for each document."
        )
    for_the_head = "labels", "num_items_in_batch", "return_dict"
    inner = model.base_model(**{name: value for name, value in arguments.items() if name not in for_the_head})
    hidden = inner[0].flatten(0, 1)
    if shard.group is None:
        chosen = hidden.index_select(0, sent_to(hidden.device, shard.places[pooled]))
    else:
        chosen = Fetch(shard.held, [pooled] * len(shard.held), shard.group, hidden.device)(hidden)
    scores = model.score(chosen)
    scope.outermost.scored_documents = len(pooled)
    loss = None if labels is None else _loss(model, scores, arguments, scope.outermost.record)
    output = SequenceClassifierOutputWithPast(loss, scores, hidden_states=getattr(inner, "hidden_states", None))
    as_dictionary = model.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
    return output if as_dictionary else output.to_tuple()


@torch.compiler.disable
def _pooled_tokens(shard: Shard, arguments: dict[str, Any], pad_token: int | None) -> np.ndarray:
    """Each document's last token that is not the padding token or, if it has none, its first."""
    offsets = shard.offsets
    (ids,) = values_of(cpu_copies((shard.whole_batch or arguments).get("input_ids")))
    if ids is None or pad_token is None:
        return shard.sources[offsets[1:] - 1]
    candidates = np.append(-1, np.flatnonzero(ids.ravel()[shard.real] != pad_token))
    return shard.sources[np.maximum(candidates[np.searchsorted(candidates, offsets[1:]) - 1], offsets[:-1])]


def _loss(model: Any, scores: Tensor, arguments: dict[str, Any], record: BatchRecord | None) -> Tensor:
    """The model's own mean, weighted so that the mean over the ranks is that over all the step's documents."""
    labels = arguments["labels"]
    if record is None or not record.has_divisor(arguments):  # The stock head ignores a trainer's count too.
        return model.loss_function(logits=scores, labels=labels, pooled_logits=scores, config=model.config)
    scores, counted = scores.float(), labels != IGNORED
    if labels.is_floating_point():
        labels, counted = record.exact_values("labels", labels).float(), torch.ones_like(counted)
    share = counted.reshape(len(labels), -1)[:, 0].sum() / (arguments["num_items_in_batch"] * record.ranks)
    mean = model.loss_function(logits=scores, labels=labels, pooled_logits=scores, config=model.config)
    return torch.where(share > 0, mean, 0) * share  # With no label at all, the mean is NaN.
