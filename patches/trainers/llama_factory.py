"""What LLaMA-Factory's trainers need besides. They use the `Trainer`'s own data loaders and loss."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.patches.fusion.swap import is_fused
from mm_fsdp_ops.patches.trainers import replicas
from mm_fsdp_ops.patches.trainers.tool import WITHOUT_RING, Tool
from mm_fsdp_ops.patches.transformers.structure import submodels
from mm_fsdp_ops.sequence.documents import IGNORED

_OWN_LOSSES = "use_dft_loss", "use_eaft_loss", "use_asft_loss"


def _obstacles_to_the_patch(trainer: Any) -> Iterator[str]:
    has_neat_packs = getattr(getattr(trainer, "data_collator", None), "neat_packing", False)
    has_fused_model = any(map(is_fused, submodels(trainer.model)))
    if _has_packs(trainer) and not has_neat_packs:
        yield (
            "LLaMA-Factory's packing without neat_packing: on SDPA the samples of a pack see each other, and here they "
            "would not. Add packing=false, or neat_packing=true per_device_train_batch_size=1 "
            "per_device_eval_batch_size=1."
        )
    if hasattr(trainer.model, "v_head") and has_fused_model:
        yield "LLaMA-Factory's value head on a fused model, because it reads the logits. Leave out --fuse."
    if getattr(getattr(trainer, "finetuning_args", None), "use_asft_loss", False):
        if has_fused_model:
            yield "use_asft_loss on a fused model: with no logits, LLaMA-Factory uses the plain loss. Leave out --fuse."
        if has_neat_packs:
            yield (
                "use_asft_loss with neat_packing: LLaMA-Factory does not tell the reference model where the samples "
                "of a pack start. Add neat_packing=false packing=false."
            )


def _has_packs(trainer: Any) -> bool:
    """Only stage sft's packing gives samples positions. The setting itself does not reach the trainer."""
    dataset = getattr(trainer, "train_dataset", None)
    if dataset is None:
        dataset = getattr(trainer, "eval_dataset", None)
    datasets = dataset.values() if isinstance(dataset, dict) else [dataset]
    return any(each is not None and "position_ids" in next(iter(each), ()) for each in datasets)


def _obstacles_to_sharding(trainer: Any) -> Iterator[str]:
    settings = trainer.finetuning_args
    if settings.stage not in ("pt", "sft"):
        yield f"LLaMA-Factory's stage {settings.stage}, whose loss is no sum over tokens. Use pt or sft, {WITHOUT_RING}"
    for option in _OWN_LOSSES:
        if getattr(settings, option):
            yield f"LLaMA-Factory's {option}, which shifts labels inside a shard. Add {option}=false, {WITHOUT_RING}"
    if getattr(trainer.data_collator, "label_pad_token_id", IGNORED) != IGNORED:
        yield f"a loss on padding, which a shard does not have. Add ignore_pad_token_for_loss=true, {WITHOUT_RING}"
    if getattr(trainer.model.config, "output_router_logits", False):
        yield (
            "a balancing loss in LLaMA-Factory, which adds it whole for each micro-batch. Leave out moe_aux_loss_coef, "
            f"and set output_router_logits to false in the model's config, {WITHOUT_RING}"
        )
    if not trainer.model_accepts_loss_kwargs:
        yield (
            "a model for which LLaMA-Factory averages the micro-batches' own means, as it does for multimodal ones. "
            f"Use a text model, {WITHOUT_RING}"
        )


class _Mixin(replicas.TrainerMixin):
    data_collator: Any

    def _divisor_of(self, targets: int, first_labels: int) -> int:
        """The transformers releases that it accepts also count a row's first label, which stage pt has."""
        if first_labels and getattr(self.data_collator, "neat_packing", False):
            raise UnsupportedError(
                "With neat_packing and train_on_prompt, LLaMA-Factory predicts a sample's first token from the sample "
                f"before it, which a shard does not. Turn one of the two off, {WITHOUT_RING}"
            )
        return targets + first_labels


TOOL = Tool(
    name="LLaMA-Factory",
    package="llamafactory",
    release="0.9.5",
    hooks=(
        "llamafactory.data.collator:SFTDataCollatorWith4DAttentionMask.neat_packing",
        *(f"llamafactory.hparams:FinetuningArguments.{option}" for option in ("stage", *_OWN_LOSSES)),
    ),
    attention_remedy="Add flash_attn=fa2 after LLaMA-Factory's YAML file, or --flash_attn fa2 to its options.",
    obstacles_to_the_patch=_obstacles_to_the_patch,
    obstacles_to_sharding=_obstacles_to_sharding,
    mixin=_Mixin,
)
