"""Each token's log-probability and entropy, with no logits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.exactness import guard
from mm_fsdp_ops.ops.loss import tiles
from mm_fsdp_ops.ops.loss.deferred import DeferredLogits
from mm_fsdp_ops.patches.fusion.head import deferring
from mm_fsdp_ops.patches.fusion.swap import swapped
from mm_fsdp_ops.patches.transformers import loss
from mm_fsdp_ops.patches.transformers.structure import submodels, without_balancing_loss
from mm_fsdp_ops.sequence.cpu_copies import one_forward_pass
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.record import record_of


class TokenLogProbs(NamedTuple):
    """Both are fp32, `[rows, tokens]`, and 0 where a token has no target."""

    log_probs: Tensor
    """Of the target that each token predicts."""
    entropy: Tensor | None
    """Of the distribution that each token predicts, if it was asked for."""


def token_log_probs(
    model: nn.Module, batch: Mapping[str, Any], *, temperature: float | Tensor = 1.0, entropy: bool = False
) -> TokenLogProbs:
    """Run the model, and score each token's target without holding the logits. Under FSDP2 every rank calls this.

    It works with or without `fuse_model`, in training or eval mode. The results are differentiable.

    Args:
        model: A transformers causal language model. It may be wrapped by PEFT or DDP, compiled, or sharded.
        batch: A result of `shard_batch`, for a batch with labels.
        temperature: Divides the logits. For one per token, put a `[rows, tokens]` tensor in the batch before
            `shard_batch`, and pop it from the result.
        entropy: Whether to compute the entropy too.

    Returns:
        `log_probs` and `entropy`, shaped like the local `input_ids`. Entry `t` is for the target that token `t`
        predicts, and 0 where it has none. `gather_sequence` puts them back in the batch's order.

    Raises:
        InputError: If the batch has no targets' tensor, a label is outside the vocabulary, a temperature is not
            positive or has the wrong shape, or the model has no language-model head.
        UnsupportedError: If a wrapper round the model does not return the model's result.
    """
    if not isinstance(batch, Mapping) or batch.get("shift_labels") is None:
        raise InputError("The batch has no shift_labels. Give it labels, and pass it through shard_batch.")
    temperature = _checked_temperature(temperature, batch["shift_labels"])
    host = next(submodels(model), None) if isinstance(model, nn.Module) else None
    generates = host is not None and host.can_generate() and not host.config.is_encoder_decoder
    if host is None or not generates or host.get_output_embeddings() is None:
        raise InputError(f"Got a {type(model).__name__}. Pass a transformers causal language model.")
    keywords = {name: batch[name] for name in batch if name not in ("labels", *loss.KEYS, *loss.WEIGHT_KEYS)}
    keywords |= without_balancing_loss(host, keywords)
    guard.check_before_call(model, keywords)
    scored = partial(_scored, batch["shift_labels"], temperature, bool(entropy))
    with one_forward_pass(), swapped(host, scored):
        record = record_of(batch)
        if record is not None:
            record.require_unedited_labels(batch)
            record.provide_copies(batch)
        output = model(**keywords)
    if not isinstance(output, Mapping) or "log_probs" not in output:
        raise UnsupportedError(f"{type(model).__name__} does not return its model's result. Pass the model inside.")
    return TokenLogProbs(output["log_probs"], output.get("entropy"))


def _checked_temperature(temperature: object, targets: Tensor) -> float | Tensor:
    """A number, or a column with a value for each token."""
    if not isinstance(temperature, Tensor):
        if not isinstance(temperature, Real) or not 0 < float(temperature) < math.inf:
            raise InputError(f"temperature is {temperature!r}. Pass a finite number above 0.")
        return float(temperature)
    if temperature.shape != targets.shape:
        raise InputError(
            f"temperature is {tuple(temperature.shape)}, but this rank's tokens are {tuple(targets.shape)}. Pass a "
            "number, or a tensor that went through shard_batch with the tokens."
        )
    if temperature.requires_grad:
        raise InputError("temperature requires a gradient, and would get none. Detach it.")
    if not ((temperature > 0) & temperature.isfinite()).all():
        raise InputError("temperature has a value that is not a finite number above 0. Use 1 on padding.")
    return temperature.to(targets.device, torch.float32).reshape(-1, 1)


def _scored(
    targets: Tensor, temperature: float | Tensor, entropy: bool, model: Any, stock: Any, *args: Any, **kwargs: Any
) -> dict[str, Tensor]:
    """This is the model's forward, so FSDP2 still has the head gathered, and puts its hooks on the results."""
    with deferring(model):
        output = stock(*args, **kwargs)
        return _scores(output["logits"] if isinstance(output, Mapping) else output[0], targets, temperature, entropy)


@torch.compiler.disable
def _scores(logits: Tensor, targets: Tensor, temperature: float | Tensor, entropy: bool) -> dict[str, Tensor]:
    if len(logits) != len(targets) or logits.shape[1] < targets.shape[1]:
        raise InputError(f"The logits are {tuple(logits.shape)}, for {tuple(targets.shape)} tokens. Keep them all.")
    logits = logits[:, logits.shape[1] - targets.shape[1] :].flatten(0, 1)  # Prompt tuning puts tokens in front.
    per_token = None
    if isinstance(temperature, Tensor) and isinstance(logits, DeferredLogits):
        per_token = temperature  # Deferred logits follow no arithmetic that differs by token, so the tiles divide.
    elif isinstance(temperature, Tensor) or temperature != 1:
        logits = logits.float() / temperature
    if isinstance(logits, DeferredLogits):
        logits.tape.require_unchanged()
        chosen, entropies = tiles.log_probs(logits.formula, targets.flatten(), IGNORED, entropy, per_token)
    else:
        chosen, entropies = tiles.log_probs_of_whole(logits, targets.flatten(), IGNORED, entropy)
    results = {"log_probs": chosen, "entropy": entropies}
    return {
        name: values.view(targets.shape).to(torch.float32, copy=True)
        for name, values in results.items()
        if values is not None
    }
