"""Packed and context-parallel training in transformers' `Trainer` and its subclasses, TRL's `SFTTrainer` among them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import IterableDataset

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.patching import locate
from mm_fsdp_ops.distributed.randomness import keeping_library_generators
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.patches.models.text_inputs import FILLINGS
from mm_fsdp_ops.patches.trainers import own_compute_loss, replicas, tools, trainer_packs
from mm_fsdp_ops.patches.trainers.own_compute_loss import LossWatch, owner_of_loss, stock_owner_of_loss
from mm_fsdp_ops.patches.transformers.structure import windows_of
from mm_fsdp_ops.sequence.batch import shard_batch
from mm_fsdp_ops.sequence.counts import count_targets
from mm_fsdp_ops.sequence.documents import read_documents
from mm_fsdp_ops.sequence.record import RECORD_KEY
from mm_fsdp_ops.sequence.sampler import PackingSampler

CAUSAL_LOSSES = ("transformers", "Trainer"), ("trl", "SFTTrainer")
"""The stock losses. A subclass's own `compute_loss` is tested against them as it runs."""


def check_trainer(trainer: Any) -> None:
    """Raise unless `attach` can serve this trainer. Nothing is changed."""
    if not isinstance(trainer, locate("transformers:Trainer")) or isinstance(trainer, replicas.TrainerMixin):
        raise InputError(f"Got a {type(trainer).__name__}. Pass a transformers Trainer, and only once.")
    for name in vars(replicas.TrainerMixin) | vars(_Sharding):
        if not name.startswith("_"):
            locate(f"transformers:Trainer.{name}")
    replicas.refuse_first(_obstacles(trainer))


def attach(trainer: Any, state: ParallelState, sampler: PackingSampler | None) -> None:
    """Make the trainer distribute its batches by replica, and shard each one over the replica's ranks.

    `sampler` has the packs of this rank's replica.
    """
    tool, stock_class = tools.tool_of(trainer), type(trainer)
    mixin = _Sharding if tool is None else type("_Sharding", (tool.mixin, _Sharding), {})
    replicas.put_in_front(trainer, mixin, state)
    trainer._stock_class = stock_class
    trainer._packs = sampler
    trainer._columns = _columns_of(trainer.train_dataset)
    trainer._windows = windows_of(trainer.model.config)
    # The patch makes every head take the divisor. See compute_loss for the averaging.
    trainer.model_accepts_loss_kwargs, trainer.args.average_tokens_across_devices = True, False


def _columns_of(dataset: Any) -> set[str]:
    """Those that it names, or else those of its first sample. Reading that must use up no random numbers."""
    if names := getattr(dataset, "column_names", None):
        return set(names)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
        return set()
    with torch.random.fork_rng([]), keeping_library_generators():
        first = dataset[0]
    return {name for name, value in first.items() if value is not None} if isinstance(first, Mapping) else set()


def _replaced_losses(trainer: Any) -> Iterator[str]:
    if trainer.label_smoother is not None or trainer.compute_loss_func is not None:
        yield "label smoothing or a compute_loss_func, which shift labels inside a shard. Leave them out."
    if "compute_loss" in vars(trainer):
        yield "a compute_loss that is set on the trainer itself. Define it in a subclass."


def _obstacles(trainer: Any) -> Iterator[str]:
    if tool := tools.tool_of(trainer):
        tool.require_hooks()
        yield from tool.obstacles_to_sharding(trainer)
        yield from tool.obstacles_to_the_patch(trainer)
    if not hasattr(trainer, "label_smoother"):  # As in PPO trainers, which never call Trainer.__init__.
        yield f"{type(trainer).__name__}, which has a training loop of its own. {own_compute_loss.REMEDY}"
    yield from replicas.obstacles(trainer)
    yield from _replaced_losses(trainer)
    owner = stock_owner_of_loss(type(trainer))
    if (owner.__module__.partition(".")[0], owner.__name__) not in CAUSAL_LOSSES:
        yield f"{owner.__name__}'s own compute_loss, which may not be a sum over tokens. {own_compute_loss.REMEDY}"
    if trainer.model.config.is_encoder_decoder or not trainer.model.can_generate():
        yield f"{type(trainer.model).__name__}, whose loss is not the causal-LM one. Use the patch alone."


class _Sharding(replicas.TrainerMixin):
    """The methods that change for the causal-LM loss."""

    _windows: list[int | None] | None
    _packs: PackingSampler | None
    _stock_class: type
    _columns: set[str]
    _is_repeated_batch = False
    """Whether the batch being evaluated only fills the last round."""
    compute_metrics: Any
    gather_function: Any

    def train(self, *args: Any, **kwargs: Any) -> Any:
        replicas.refuse_first(_replaced_losses(self))  # A program may have changed its trainer since.
        return super().train(*args, **kwargs)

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
        generates = getattr(self.args, "predict_with_generate", False)
        if self.gather_function == self.accelerator.gather and not generates:  # Seq2SeqTrainer's, which keeps repeats.
            has_metrics = self.compute_metrics is not None
            self.gather_function = self.accelerator.gather_for_metrics if has_metrics else self._gather_real_batches
        if (
            self.compute_metrics is None
            and hasattr(dealer, "even_batches")
            and not (dealer.split_batches or dealer.drop_last)
        ):
            # With persistent workers the loader comes back at each evaluation, and has been filled before.
            batches = vars(dealer).setdefault("_unfilled_batches", list(dealer.batch_sampler))
            repeats = batches[:1] * (-len(batches) % dealer.num_processes)
            dealer.batch_sampler, dealer.even_batches = batches + repeats, False
        return loader

    def _gather_real_batches(self, losses: Tensor) -> Tensor:
        """As in one process, a short last batch weighs as much as the others. Batches that only fill a round do not."""
        ranks = range(self.accelerator.num_processes)
        by_rank = self.accelerator.gather(losses).unflatten(0, (len(ranks), -1))
        return by_rank[: sum(not self._only_fills_last_round(rank) for rank in ranks)].flatten(0, 1)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], int]:
        batches, _ = self._stock().get_batch_samples(*args, **kwargs)
        if self._has_own_loss() and any(batch.get("labels") is None for batch in batches):
            own_compute_loss.refuse(self._stock_class, "takes batches that have no labels")
        self._require_weights_to_count(batches)
        targets: Any = count_targets(batches)
        count = max(self._divisor_of(int(targets), targets.first_labels), 1)
        return [
            _without_divisor(shard_batch(batch, windows=self._windows, extra_keys=batch)) for batch in batches
        ], count

    def _require_weights_to_count(self, batches: list[Any]) -> None:
        arrived = {name for batch in batches for name in batch}
        if (
            "loss_weights" in arrived | self._columns
            and stock_owner_of_loss(self._stock_class).__name__ == "SFTTrainer"
        ):
            raise UnsupportedError("SFTTrainer's own loss would ignore loss_weights. Use transformers' Trainer.")
        if batches and (lost := self._columns.intersection(FILLINGS) - arrived):
            raise UnsupportedError(
                f"The dataset has {min(lost)}, which the Trainer has removed or its collator ignores. Set "
                "remove_unused_columns=False and collate with pack_samples, or remove the column."
            )

    def _divisor_of(self, targets: int, first_labels: int) -> int:
        return targets

    def _has_own_loss(self) -> bool:
        return owner_of_loss(self._stock_class) is not stock_owner_of_loss(self._stock_class)

    def _loss_of_shard(self, model: Any, inputs: Any, return_outputs: bool, count: float) -> Any:
        scale = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
        compute = functools.partial(self._call_compute_loss, model, inputs, return_outputs, count, scale)
        if not self._has_own_loss():
            return compute()
        return LossWatch(self._stock_class, inputs, count, scale).run(model, compute)

    def _call_compute_loss(self, model: Any, inputs: Any, return_outputs: bool, count: float, scale: int) -> Any:
        """Returns `scale` times the sum over this rank's targets, divided by `count`."""
        options = {"return_outputs": True} if return_outputs else {}  # As the Trainer calls it.
        return self._stock().compute_loss(model, inputs, num_items_in_batch=count, **options)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """In training the divisor counts the targets of all ranks, whose gradients are then averaged."""
        if model.training:
            self._require_averaged_gradients(model)
        self.args.average_tokens_across_devices = model.training
        try:
            if RECORD_KEY in inputs and num_items_in_batch is not None:
                return self._loss_of_shard(model, inputs, return_outputs, num_items_in_batch)
            if RECORD_KEY in inputs:
                raise UnsupportedError(
                    f"{type(self).__name__} calls compute_loss with no num_items_in_batch, so the loss would be each "
                    "shard's own. Pass it on in training_step."
                )
            return self._stock().compute_loss(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )
        finally:
            self.args.average_tokens_across_devices = False

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Given a divisor, TRL also divides its balancing loss by the micro-batches of the last training step."""
        steps, self.current_gradient_accumulation_steps = getattr(self, "current_gradient_accumulation_steps", 1), 1
        try:
            return self._predict(*args, **kwargs)
        finally:
            self.current_gradient_accumulation_steps, self._is_repeated_batch = steps, False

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
                self._is_repeated_batch = self._only_fills_last_round(state.dp_rank * state.cp_size + number)
                local = self._stock()._prepare_inputs(_without_divisor(shard_batch(batch, extra_keys=batch)))
                documents = read_documents(batch)
                # The ranks' mean is the loss, also with a term that each of them adds whole, as TRL's balancing loss.
                count = max(self._divisor_of(documents.target_count, documents.first_labels), 1) / state.cp_size
                losses[number] = self._loss_of_shard(model, local, False, count)
        dist.all_reduce(losses, group=state.cp_group)
        return losses[state.cp_group.rank()] / state.cp_size, None, None

    def _only_fills_last_round(self, rank: int) -> bool:
        progress = self.accelerator.gradient_state
        return progress.end_of_dataloader and 0 < progress.remainder <= rank * self.args.eval_batch_size


def _without_divisor(local: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in local.items() if name != "num_items_in_batch"}
