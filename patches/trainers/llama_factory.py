"""What LLaMA-Factory's trainers need besides. They use the `Trainer`'s own data loaders and loss."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mm_fsdp_ops.patches.trainers import replicas

PACKAGE = "llamafactory"
ATTENTION_REMEDY = "Add flash_attn=fa2 after LLaMA-Factory's YAML file, or --flash_attn fa2 to its options."


def obstacles(trainer: Any) -> Iterator[str]:
    if trainer.finetuning_args.stage not in ("pt", "sft"):
        yield (
            f"LLaMA-Factory's stage {trainer.finetuning_args.stage}, whose loss is no sum over tokens. Leave out "
            "--ring and --ulysses."
        )
    elif not trainer.model_accepts_loss_kwargs:
        yield (
            "a model for which LLaMA-Factory averages the micro-batches' own means, as it does for multimodal ones. "
            "Leave out --ring and --ulysses."
        )


class Mixin(replicas.TrainerMixin):
    """It goes in front of the methods for the causal-LM loss."""

    def _divisor_of(self, targets: int, first_labels: int) -> int:
        """The transformers releases that it accepts also count a document's first label, which stage pt has."""
        return targets + first_labels
