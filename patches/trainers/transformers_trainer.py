"""Packed and context-parallel training in transformers' `Trainer` and its subclasses, TRL's `SFTTrainer` among them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.patching import locate
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.patches.trainers import replicas, trainer_packs
from mm_fsdp_ops.patches.transformers.structure import windows_of
from mm_fsdp_ops.sequence.batch import shard_batch
from mm_fsdp_ops.sequence.counts import count_targets
from mm_fsdp_ops.sequence.documents import read_documents
from mm_fsdp_ops.sequence.sampler import PackingSampler

CAUSAL_LOSSES = ("transformers", "Trainer"), ("trl", "SFTTrainer")


def check_trainer(trainer: Any) -> None:
    """Raise unless `attach` can serve this trainer. Nothing is changed."""
    if not isinstance(trainer, locate("transformers:Trainer")) or isinstance(trainer, replicas.TrainerMixin):
        raise InputError(f"Got a {type(trainer).__name__}. Pass a transformers Trainer, and only once.")
    for name in vars(replicas.TrainerMixin) | vars(_Sharding):
        if not name.startswith("_"):
            locate(f"transformers:Trainer.{name}")
    if obstacle := next(_obstacles(trainer), None):
        raise UnsupportedError(f"parallelize_trainer cannot serve {obstacle}")


def attach(trainer: Any, state: ParallelState, sampler: PackingSampler | None) -> None:
    """Make the trainer distribute its batches by replica, and shard each one over the replica's ranks.

    `sampler` has the packs of this rank's replica.
    """
    replicas.put_in_front(trainer, _Sharding, state)
    trainer._packs = sampler
    trainer._windows = windows_of(trainer.model.config)
    # The patch makes every head take the divisor. See compute_loss for the averaging.
    trainer.model_accepts_loss_kwargs, trainer.args.average_tokens_across_devices = True, False


def _obstacles(trainer: Any) -> Iterator[str]:
    yield from replicas.obstacles(trainer)
    if trainer.label_smoother is not None or trainer.compute_loss_func is not None:
        yield "label smoothing or a compute_loss_func, which shift labels inside a shard. Leave them out."
    owner = next(parent for parent in type(trainer).__mro__ if "compute_loss" in vars(parent))
    if (owner.__module__.partition(".")[0], owner.__name__) not in CAUSAL_LOSSES:
        yield (
            f"{owner.__name__}'s own compute_loss, which may not be a sum over tokens. Leave out parallelize_trainer: "
            "the patch alone serves it, with no context parallelism. For that, write the loop with shard_batch."
        )
    if trainer.model.config.is_encoder_decoder or not trainer.model.can_generate():
        yield f"{type(trainer.model).__name__}, whose loss is not the causal-LM one. Use the patch alone."


class _Sharding(replicas.TrainerMixin):
    """The methods that change for the causal-LM loss."""

    _windows: list[int | None] | None
    _packs: PackingSampler | None
    compute_metrics: Any

    def _distribute_by_replica(self, loader: Any, **options: Any) -> Any:
        if self._packs is None:
            return super()._distribute_by_replica(loader, **options)
        self._seed_workers_by_replica(loader)
        return trainer_packs.loader_of(loader, self._packs)

    def _save_rng_state(self, output_dir: str) -> None:
        self._stock()._save_rng_state(output_dir)
        if self._packs is not None and self.args.should_save:
            trainer_packs.save_order(output_dir, self._packs, self.args)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and not self.args.ignore_data_skip:
            trainer_packs.require_same_order(checkpoint, self._packs, self.args)
            if self._packs is not None:
                # Early releases of transformers 5 set no epoch on the loader that skips the batches already trained on.
                self._packs.set_epoch(trainer_packs.epoch_of(checkpoint, self._packs, self.args))
        self._stock()._load_optimizer_and_scheduler(checkpoint)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """accelerate fills the last round with repeated rows, which would enter a loss. Repeat whole batches."""
        loader = self._stock().get_eval_dataloader(*args, **kwargs)
        dealer: Any = getattr(loader, "batch_sampler", None)
        if (
            self.compute_metrics is None
            and hasattr(dealer, "even_batches")
            and not (dealer.split_batches or dealer.drop_last)
        ):
            batches = list(dealer.batch_sampler)
            dealer.batch_sampler, dealer.even_batches = (
                batches + batches[:1] * (-len(batches) % dealer.num_processes),
                False,
            )
        return loader

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], int]:
        batches, _ = self._stock().get_batch_samples(*args, **kwargs)
        count = max(int(count_targets(batches)), 1)
        return [_without_divisor(shard_batch(batch, windows=self._windows)) for batch in batches], count

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """In training the divisor counts the targets of all ranks, whose gradients are then averaged."""
        if model.training:
            self._require_averaged_gradients(model)
        self.args.average_tokens_across_devices = model.training
        try:
            return self._stock().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        finally:
            self.args.average_tokens_across_devices = False

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Given a divisor, TRL also divides its balancing loss by the micro-batches of the last training step."""
        steps, self.current_gradient_accumulation_steps = getattr(self, "current_gradient_accumulation_steps", 1), 1
        try:
            return self._predict(*args, **kwargs)
        finally:
            self.current_gradient_accumulation_steps = steps

    def _predict(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        """Evaluation deals a batch to every rank. For a loss alone, a group shards its ranks' batches in turn."""
        state = self._parallel_state
        if state.cp_size == 1 or not prediction_loss_only or inputs.get("labels") is None:
            return self._stock().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        batches: list[Any] = [None] * state.cp_size
        on_cpu = {name: x.cpu() if isinstance(x, Tensor) else x for name, x in inputs.items()}
        dist.all_gather_object(batches, on_cpu, group=state.cp_group)
        losses = torch.zeros(state.cp_size, device=state.device)
        with torch.no_grad(), self._stock().compute_loss_context_manager():
            for number, batch in enumerate(batches):
                local = self._stock()._prepare_inputs(_without_divisor(shard_batch(batch)))
                # The ranks' mean is the loss, also with a term that each of them adds whole, as TRL's balancing loss.
                count = max(read_documents(batch).target_count, 1) / state.cp_size
                losses[number] = self._stock().compute_loss(model, local, num_items_in_batch=count)
        dist.all_reduce(losses, group=state.cp_group)
        return losses[state.cp_group.rank()] / state.cp_size, None, None


def _without_divisor(local: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in local.items() if name != "num_items_in_batch"}
