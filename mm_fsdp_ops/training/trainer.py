"""Context parallelism for a transformers `Trainer`."""

from __future__ import annotations

from typing import Any, TypeVar

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.exactness import guard
from mm_fsdp_ops.patches.trainers.trainer_packs import check_sampler
from mm_fsdp_ops.patches.trainers.transformers_trainer import attach, check_trainer
from mm_fsdp_ops.patches.transformers.refusals import check_shardable
from mm_fsdp_ops.sequence.sampler import PackingSampler, for_replica
from mm_fsdp_ops.training.dtypes import warn_of_lost_updates
from mm_fsdp_ops.training.parallel_state import init_parallel_state

Trainer = TypeVar("Trainer", bound=Any)


def parallelize_trainer(
    trainer: Trainer,
    ulysses_size: int = 1,
    ring_size: int = 1,
    *,
    check: bool = True,
    sampler: PackingSampler | None = None,
) -> Trainer:
    """Make groups of `ulysses_size * ring_size` ranks share each training batch. Every rank calls this.

    `per_device_train_batch_size` then counts for a group. The loss is the causal-LM token mean over a whole step. The
    trainer keeps its own wrapping (DDP, or FSDP through its arguments), optimiser, saving and resuming.

    Args:
        trainer: A transformers `Trainer` or TRL's `SFTTrainer`, whose model runs on this package's attention.
        ulysses_size, ring_size: As for `init_parallel_state`, which this calls unless a state exists.
        check: As for `parallelize_model`. If the weights are not on the device yet, or not yet the same on all ranks,
            the test waits for the first step.
        sampler: A `PackingSampler` over the lengths of `trainer.train_dataset`, with no `dp_rank` or `dp_size`. Each
            training batch is then one of its packs, whatever `per_device_train_batch_size` is. The trainer collates,
            sets the epochs and resumes by itself, on a copy of the sampler.

    Returns:
        The same trainer, changed in place.

    Raises:
        InputError: If it is no `Trainer` or was passed before, the sizes fit neither the world nor the state, or
            the sampler does not fit the dataset.
        UnsupportedError: If its model, its loss or one of its settings would not be exact. The message names it.
    """
    check_trainer(trainer)
    if sampler is not None:
        check_sampler(trainer, sampler)
    if ulysses_size * ring_size > 1:
        check_shardable(trainer.model)
    state = parallel.current or init_parallel_state(
        ulysses_size, ring_size, device_type=trainer.args.device.type, timeout=trainer.args.ddp_timeout
    )
    if (state.ulysses_size, state.ring_size) != (ulysses_size, ring_size):
        raise InputError(
            f"The parallel state has ulysses_size={state.ulysses_size} and ring_size={state.ring_size}. Pass those, or "
            "leave init_parallel_state to parallelize_trainer."
        )
    packs = None if sampler is None else for_replica(sampler, state.dp_rank, state.dp_size)
    warn_of_lost_updates(trainer.model)
    if check:
        with trainer.accelerator.autocast():
            guard.check_if_possible(trainer.model)
    else:
        guard.watch(trainer.model, thorough=False)
    attach(trainer, state, packs)
    return trainer
