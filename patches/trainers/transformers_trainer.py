"""Packed and context-parallel training in transformers' `Trainer` and its subclasses, TRL's `SFTTrainer` among them."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.patching import locate
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.patches.trainers import trainer_packs
from mm_fsdp_ops.patches.transformers.names import is_ours
from mm_fsdp_ops.patches.transformers.structure import windows_of
from mm_fsdp_ops.sequence.batch import shard_batch
from mm_fsdp_ops.sequence.counts import count_targets
from mm_fsdp_ops.sequence.documents import read_documents
from mm_fsdp_ops.sequence.sampler import PackingSampler

CAUSAL_LOSSES = ("transformers", "Trainer"), ("trl", "SFTTrainer")
_AVERAGING = DistributedDataParallel, FSDPModule, FullyShardedDataParallel


def check_trainer(trainer: Any) -> None:
    """Raise unless `attach` can serve this trainer. Nothing is changed."""
    if not isinstance(trainer, locate("transformers:Trainer")) or isinstance(trainer, _Sharding):
        raise InputError(f"Got a {type(trainer).__name__}. Pass a transformers Trainer, and only once.")
    for name in vars(_Sharding):
        if not name.startswith("_"):
            locate(f"transformers:Trainer.{name}")
    if obstacle := next(_obstacles(trainer), None):
        raise UnsupportedError(f"parallelize_trainer cannot serve {obstacle}")


def attach(trainer: Any, state: ParallelState, sampler: PackingSampler | None) -> None:
    """Make the trainer distribute its batches by replica, and shard each one over the replica's ranks.

    `sampler` has the packs of this rank's replica.
    """
    if trainer.args.device.type == "cpu":
        # Ranks get "cpu:0", which transformers 5.17 and older hand to torch.load on resuming, and which it refuses.
        trainer.args._setup_devices = torch.device("cpu")
    trainer.__class__ = type(type(trainer).__name__, (_Sharding, type(trainer)), {})
    trainer._parallel_state, trainer._packs = state, sampler
    trainer._windows = windows_of(trainer.model.config)
    # The patch makes every head take the divisor. See compute_loss for the averaging.
    trainer.model_accepts_loss_kwargs, trainer.args.average_tokens_across_devices = True, False


def _obstacles(trainer: Any) -> Iterator[str]:
    args, config = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    if not is_ours(name := trainer.model.config._attn_implementation):
        yield f"{name} attention. Apply the patch, then load the model with attn_implementation='flash_attention_2'."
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
    if isinstance(trainer.model, FSDPModule):
        yield "a model that is sharded already. Leave out parallelize_model, and set fsdp in TrainingArguments."
    if args.n_gpu > 1:
        yield "several devices in one process. Launch one rank for each with torchrun."
    if args.world_size != int(os.environ.get("WORLD_SIZE", args.world_size)):
        yield "ranks that the Trainer has not joined. On CPUs, set use_cpu=True in TrainingArguments."
    if getattr(config, "non_data_parallel_size", 1) > 1 or trainer.is_deepspeed_enabled:
        yield "DeepSpeed, or accelerate's own tensor or context parallelism. Use DDP or FSDP."
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        yield "the batch_rebalance sampler, which deals by global rank. Choose another train_sampling_strategy."


class _Stream(IterableDataset):
    """Hides a streamed dataset's files from accelerate, which would deal those and leave the replicas uneven."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def set_epoch(self, epoch: int) -> None:
        self._dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._dataset)


class _Sharding:
    """The methods that change. This class is put in front of the trainer's own, as a mixin."""

    _parallel_state: ParallelState
    _windows: list[int | None] | None
    _packs: PackingSampler | None
    accelerator: Any
    args: Any
    compute_metrics: Any
    is_fsdp_enabled: bool
    model: Any
    model_wrapped: Any
    train_dataset: Any

    def _stock(self) -> Any:
        return super()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """After an evaluation, accelerate takes the model for prepared, and would train it with no DDP around it."""
        if self.model_wrapped is self.model and not self.is_fsdp_enabled:
            vars(self.model).pop("_is_accelerate_prepared", None)
        return self._stock().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        dataset = self.train_dataset
        self.train_dataset = _Stream(dataset) if hasattr(dataset, "n_shards") else dataset
        self.accelerator.prepare_data_loader = self._dealt_by_replica
        try:
            return self._stock().get_train_dataloader()
        finally:
            self.train_dataset = dataset
            del self.accelerator.prepare_data_loader

    def _dealt_by_replica(self, loader: Any, **_: Any) -> Any:
        accelerator, state = self.accelerator, self._parallel_state
        if "rank" in getattr(loader.worker_init_fn, "keywords", ()):  # A group's workers must draw alike.
            loader.worker_init_fn = functools.partial(loader.worker_init_fn, rank=state.dp_rank)
        if self._packs is not None:
            return trainer_packs.loader_of(loader, self._packs)
        names = "split_batches", "even_batches", "use_seedable_sampler", "use_stateful_dataloader", "data_seed"
        return locate("accelerate.data_loader:prepare_data_loader")(
            loader,
            num_processes=state.dp_size,
            process_index=state.dp_rank,
            rng_types=accelerator.rng_types.copy(),
            **{name: getattr(accelerator.dataloader_config, name) for name in names},
        )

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

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._stock().get_total_train_batch_size(args) // self._parallel_state.cp_size

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], int]:
        batches, _ = self._stock().get_batch_samples(*args, **kwargs)
        count = max(int(count_targets(batches)), 1)
        return [_without_divisor(shard_batch(batch, windows=self._windows)) for batch in batches], count

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """In training the divisor counts the targets of all ranks, whose gradients are then averaged."""
        if model.training and self.args.world_size > 1 and not any(isinstance(x, _AVERAGING) for x in model.modules()):
            raise UnsupportedError(
                "The trainer has wrapped the model in neither DDP nor FSDP, so each rank would learn by itself. Make a "
                "new trainer, and call train() before evaluate()."
            )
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
