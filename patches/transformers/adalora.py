"""AdaLoRA adds a regulariser to each call's loss. A step of several calls must count it once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.record import record_of


def counting_once(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `AdaLoraModel.forward`."""

    @functools.wraps(forward)
    def weighted_forward(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        share = _share_of_the_step(kwargs)
        if share is None and not _is_sharded(tuner):
            return forward(tuner, *args, **kwargs)
        output = tuner.model.forward(*args, **kwargs)
        if isinstance(getattr(output, "loss", None), Tensor):
            output.loss = output.loss + (1 if share is None else share) * _regulariser(forward, tuner, output.loss)
        return output

    return weighted_forward


def _share_of_the_step(arguments: dict[str, Any]) -> float | Tensor | None:
    """These add up to 1 in the same way as the losses do, whether ranks are averaged or summed."""
    record, count, targets = record_of(arguments), arguments.get("num_items_in_batch"), arguments.get("shift_labels")
    if record is not None and record.has_divisor(arguments):
        return record.share_of_step
    if record is None or count is None or targets is None:
        return None
    return (targets != IGNORED).sum() / count


def _is_sharded(tuner: Any) -> bool:
    return any(isinstance(weight, DTensor) for name, weight in tuner.model.named_parameters() if "lora_A" in name)


def _regulariser(forward: Callable[..., Any], tuner: Any, loss: Tensor) -> Tensor:
    """PEFT's own code computes it, round a stand-in for the model whose loss is zero."""
    if _is_sharded(tuner):
        raise UnsupportedError(
            "AdaLoRA's regulariser and its rank allocator read whole weights, and FSDP2 has sharded them. Use LoRA, or "
            "leave out parallelize_model and wrap the model in DistributedDataParallel, as a Trainer does."
        )
    nothing = SimpleNamespace(loss=torch.zeros_like(loss))
    model = SimpleNamespace(forward=lambda: nothing, named_parameters=tuner.model.named_parameters)
    settings = {name: getattr(tuner, name) for name in ("peft_config", "trainable_adapter_name")}
    return forward(SimpleNamespace(model=model, **settings)).loss
