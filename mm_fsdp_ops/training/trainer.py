"""Context parallelism for a transformers `Trainer`."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.exactness import guard
from mm_fsdp_ops.patches.trainers.tools import tool_of
from mm_fsdp_ops.patches.trainers.trainer_packs import check_sampler
from mm_fsdp_ops.patches.trainers.transformers_trainer import attach, check_trainer
from mm_fsdp_ops.patches.trainers.trl import trainers as trl_trainers
from mm_fsdp_ops.patches.transformers.refusals import check_shardable
from mm_fsdp_ops.patches.transformers.shared_prefixes import turn_default_sharing_off
from mm_fsdp_ops.sequence.sampler import PackingSampler, for_replica
from mm_fsdp_ops.training.dtypes import warn_of_lost_updates
from mm_fsdp_ops.training.fused_alike import FusedAlike
from mm_fsdp_ops.training.parallel_state import init_parallel_state

Trainer = TypeVar("Trainer", bound=Any)


def parallelize_trainer(
    trainer: Trainer,
    ulysses_size: int = 1,
    ring_size: int = 1,
    *,
    check: bool = True,
    sampler: PackingSampler | None = None,
    share_prefixes: bool = True,
) -> Trainer:
    """Make groups of `ulysses_size * ring_size` ranks share each training batch. Every rank calls this.

    `per_device_train_batch_size` then counts for a group. The trainer keeps its own wrapping (DDP, or FSDP through its
    arguments), optimiser, saving and resuming. For `Trainer` and `SFTTrainer`, the loss is the causal-LM token mean
    over a whole step. TRL's other trainers keep their own loss, and every pass that scores tokens is packed too.

    Args:
        trainer: A transformers `Trainer`, or TRL's SFT, DPO, KTO, reward, GRPO, RLOO or distillation trainer. Its model
            runs on this package's attention, and a reference or a teacher is switched to that.
        ulysses_size, ring_size: As for `init_parallel_state`, which this calls unless a state exists.
        check: As for `parallelize_model`. If the weights are not on the device yet, or not yet the same on all ranks,
            the test waits for the first step.
        sampler: A `PackingSampler` over the lengths of `trainer.train_dataset`, with no `dp_rank` or `dp_size`. Each
            training batch is then one of its packs, whatever `per_device_train_batch_size` is. The trainer collates,
            sets the epochs and resumes by itself, on a copy of the sampler. For the causal-LM loss only.
        share_prefixes: In TRL's DPO, KTO, reward, GRPO and RLOO trainers, rows that start alike share those tokens
            wherever that is exact and saves work. False turns it off.

    Returns:
        The same trainer, changed in place.

    Raises:
        InputError: If it is no `Trainer` or was passed before, the sizes fit neither the world nor the state, or
            the sampler does not fit the dataset.
        UnsupportedError: If its model, its loss or one of its settings would not be exact. The message names it.
    """
    if trl_trainers.served_class(trainer) is not None and tool_of(trainer) is None:
        _parallelize_trl(trainer, ulysses_size, ring_size, check, sampler)
        for model in () if share_prefixes else trl_trainers.models_of(trainer):
            turn_default_sharing_off(model)
        return trainer
    check_trainer(trainer)
    if sampler is not None:
        check_sampler(trainer, sampler)
    if ulysses_size * ring_size > 1:
        check_shardable(trainer.model)
    state = _state_for(trainer, ulysses_size, ring_size)
    packs = None if sampler is None else for_replica(sampler, state.dp_rank, state.dp_size)
    _look_at_models(trainer, [trainer.model], check)
    attach(trainer, state, packs)
    return trainer


def _parallelize_trl(
    trainer: Any, ulysses_size: int, ring_size: int, check: bool, sampler: PackingSampler | None
) -> None:
    trl_trainers.check_trainer(trainer, ulysses_size * ring_size)
    if sampler is not None:
        raise InputError(
            f"{type(trainer).__name__}'s loss depends on the rows in a batch, so it keeps its own sampler. Leave out "
            "sampler: each batch is packed all the same."
        )
    models = trl_trainers.models_of(trainer)
    for model in models:
        check_shardable(model)
    state = _state_for(trainer, ulysses_size, ring_size)
    trl_trainers.use_policys_attention(trainer)
    _look_at_models(trainer, models, check)
    reference = None if getattr(trainer, "ref_model", None) is None else FusedAlike(*models)

    def get_ready() -> None:
        if reference is not None:
            reference.follow()
        with trainer.accelerator.autocast():
            for model in models:
                guard.check_if_untested(model)

    trl_trainers.attach(trainer, state, get_ready)


def _state_for(trainer: Any, ulysses_size: int, ring_size: int) -> ParallelState:
    state = parallel.current or init_parallel_state(
        ulysses_size, ring_size, device_type=trainer.args.device.type, timeout=trainer.args.ddp_timeout
    )
    if (state.ulysses_size, state.ring_size) != (ulysses_size, ring_size):
        raise InputError(
            f"The parallel state has ulysses_size={state.ulysses_size} and ring_size={state.ring_size}. Pass those, or "
            "leave init_parallel_state to parallelize_trainer."
        )
    return state


def _look_at_models(trainer: Any, models: list[nn.Module], check: bool) -> None:
    warn_of_lost_updates(trainer.model)
    for model in models:
        if check:
            with trainer.accelerator.autocast():
                guard.check_if_possible(model)
        else:
            guard.watch(model, thorough=False)
