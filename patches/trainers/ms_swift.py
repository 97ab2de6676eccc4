"""What ms-swift's trainer needs besides: it builds its own data loaders, and reads the labels itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.patching import locate
from mm_fsdp_ops.patches.trainers import replicas
from mm_fsdp_ops.patches.trainers.tool import WITHOUT_RING, Tool
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.record import RECORD_KEY

_SAMPLER = "swift.dataloader:BatchSamplerShard"
_DISPATCHER = "swift.dataloader:DataLoaderDispatcher"
_SFT_TRAINER = "swift.trainers:Seq2SeqTrainer"


def _obstacles_to_the_patch(trainer: Any) -> Iterator[str]:
    if trainer.template.sequence_parallel_size > 1:
        yield (
            "ms-swift's own sequence parallelism, which replaces the attention function. Set --sequence_parallel_size "
            "1, and give run --ring or --ulysses instead."
        )
    if trainer.args.optimizer == "muonclip":
        yield (
            "ms-swift's MuonClip, which clips by the scores that it sees in SDPA or flash-attn, and would miss ours. "
            "Choose another --optimizer."
        )


def _obstacles_to_sharding(trainer: Any) -> Iterator[str]:
    args, template = trainer.args, trainer.template
    if not isinstance(trainer, locate(_SFT_TRAINER)):
        yield (
            f"ms-swift's {type(trainer).__name__}, whose loss is no sum over tokens. Use swift sft or swift pt on a "
            f"causal LM, {WITHOUT_RING}"
        )
    if len(set(getattr(trainer.model, "hf_device_map", {}).values())) > 1:
        yield (
            "a model that ms-swift has spread over several devices, as it does if it sees two or more for each rank. "
            f"Set NPROC_PER_NODE to the number of visible devices and give no --device_map, {WITHOUT_RING}"
        )
    if trainer.model_meta.is_multimodal or not trainer.model_accepts_loss_kwargs:
        yield f"a multimodal model in ms-swift, which embeds a batch as a whole. Use a text model, {WITHOUT_RING}"
    for option in "enable_dft_loss", "enable_channel_loss", "loss_type":
        if getattr(args, option):
            yield f"ms-swift's --{option}, which shifts labels inside a shard. Leave it out, {WITHOUT_RING}"
    is_binary = template.is_binary_loss_scale
    if not (template.loss_scale.is_binary_loss_scale if is_binary is None else is_binary):
        yield f"a --loss_scale with weights other than 0 and 1 in ms-swift. Set --loss_scale default, {WITHOUT_RING}"
    if trainer.model_info.is_moe_model and args.router_aux_loss_coef:
        yield f"ms-swift's own weighting of the balancing loss. Set --router_aux_loss_coef 0, {WITHOUT_RING}"
    if args.tuner_type == "adalora" or args.optimizer == "galore":
        yield f"AdaLoRA or GaLore in ms-swift, which count each rank as a replica. Use LoRA, {WITHOUT_RING}"


class _Mixin(replicas.TrainerMixin):
    custom_metrics: Any
    _is_repeated_batch: bool
    _packs: Any
    _targets: torch.Tensor | None = None
    """Of the batch whose loss is being computed, if that came from `shard_batch`."""

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        if self._packs is not None:
            raise UnsupportedError("ms-swift builds its own data loader. Leave out sampler, and use its --packing.")
        loader, state = self._stock().get_train_dataloader(*args, **kwargs), self._parallel_state
        if isinstance(loader, locate(_DISPATCHER)):
            loader.base_dataloader = _ForEachRank(loader.base_dataloader, state.cp_size)
            return loader
        sampler = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # Resuming wraps it.
        # ms-swift gives the same batches to each run of tp_size ranks, which is how a replica's ranks lie too.
        sampler.tp_size = state.cp_size
        if (getattr(sampler, "rank", None), getattr(sampler, "world_size", None)) != (state.dp_rank, state.dp_size):
            raise TOOL.has_changed(_SAMPLER)
        sampler.total_samples = len(loader.dataset) // state.dp_size
        self._seed_workers_by_replica(loader)
        return loader

    def prepare_logits_to_keep(self, inputs: dict[str, Any]) -> None:
        """Keep the tokens that have a target. In a shard, the next token's label does not tell which those are."""
        if RECORD_KEY not in inputs:
            self._stock().prepare_logits_to_keep(inputs)
            return
        kept = (inputs["shift_labels"] != IGNORED).any(0)
        kept[-1] = True  # A rank with no targets still needs a loss to take the gradient of.
        inputs.update(
            logits_to_keep=kept, labels=inputs["labels"][:, kept], shift_labels=inputs["shift_labels"][:, kept]
        )

    def _call_compute_loss(self, model: Any, inputs: Any, return_outputs: bool, count: float, scale: int) -> Any:
        """Given a count, ms-swift would weight the model's mean by the labels that it sees. So the model divides."""
        self._targets = inputs["shift_labels"]
        try:
            return self._stock().compute_loss(model, inputs | {"num_items_in_batch": count / scale}, return_outputs)
        finally:
            self._targets = None

    def _compute_acc(self, outputs: Any, *args: Any, **kwargs: Any) -> None:
        """ms-swift adds up the ranks' hits and counts. No rank sees a whole sequence, so `seq_acc` is left out."""
        if self._targets is None:
            self._stock()._compute_acc(outputs, *args, **kwargs)
        elif self.args.acc_strategy == "token" and not self._is_repeated_batch:
            hits = outputs.logits.argmax(-1) == self._targets
            metrics = self.custom_metrics["train" if self.model.training else "eval"]
            metrics["token_acc"].update(hits[self._targets != IGNORED])


class _ForEachRank:
    """For a stream, ms-swift's rank 0 sends each rank the next batch. This repeats a batch for a replica's ranks."""

    def __init__(self, loader: Any, ranks: int) -> None:
        self._loader, self._ranks = loader, ranks
        self.dataset = loader.dataset

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            yield from [batch] * self._ranks


TOOL = Tool(
    name="ms-swift",
    package="swift",
    release="4.6.0",
    hooks=(
        f"{_SFT_TRAINER}.prepare_logits_to_keep",
        f"{_SFT_TRAINER}._compute_acc",
        "swift.trainers.mixin:DataLoaderMixin.get_train_dataloader",
        "swift.loss_scale:LossScale.is_binary_loss_scale",
        _SAMPLER,
        _DISPATCHER,
    ),
    attention_remedy="Add --attn_impl flash_attn to ms-swift's arguments.",
    obstacles_to_the_patch=_obstacles_to_the_patch,
    obstacles_to_sharding=_obstacles_to_sharding,
    mixin=_Mixin,
)
