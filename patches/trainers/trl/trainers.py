"""Which of TRL's trainers are served, what stands in the way, and what is changed on one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import torch.distributed as dist
from torch import nn

from mm_fsdp_ops.core.errors import InputError, PatchError, UnsupportedError
from mm_fsdp_ops.core.patching import locate
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.patches.trainers import replicas
from mm_fsdp_ops.patches.trainers.trl import generation_size, head, rollouts
from mm_fsdp_ops.patches.trainers.trl.by_replica import ByReplica, Preferences, Rewards
from mm_fsdp_ops.patches.trainers.trl.distillation import Distillation
from mm_fsdp_ops.patches.trainers.trl.rollouts import Rollouts
from mm_fsdp_ops.patches.transformers.names import is_ours
from mm_fsdp_ops.patches.transformers.structure import submodels

RELEASE_THAT_HAS_RUN = "1.21.0"
_GENERATING = "_generate_and_score_completions"
_SCORING = "_get_per_token_logps_and_entropies"
_SERVED: dict[str, tuple[type[ByReplica], tuple[str, ...]]] = {
    # The mixin, and the methods of TRL's that it relies on.
    "DPOTrainer": (Preferences, ("_compute_loss", "_precompute_ref_logps")),
    "KTOTrainer": (Preferences, ("_compute_loss", "_precompute_ref_logps")),
    "RewardTrainer": (Rewards, ()),
    "GRPOTrainer": (Rollouts, ("_compute_loss", _GENERATING, _SCORING)),
    "RLOOTrainer": (Rollouts, ("_compute_loss", _GENERATING, _SCORING)),
    "DistillationTrainer": (Distillation, ("_compute_loss", _GENERATING, "_get_last_hidden_state")),
}
_MUST_BE_TRLS_OWN = (
    *("compute_loss", "_compute_loss", "_prepare_inputs", _SCORING, "_get_last_hidden_state"),
    *("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"),
)
_PATCH_ALONE = "Leave out parallelize_trainer: the patch alone serves it, with no context parallelism."


def served_class(trainer: Any) -> type | None:
    """The class of TRL's that this trainer is or derives from, if that is one of those served here."""
    for parent in type(trainer).__mro__:
        if parent.__module__.startswith("trl.trainer.") and parent.__name__ in _SERVED:
            return parent
    return None


def models_of(trainer: Any) -> list[nn.Module]:
    """The model that learns, then its reference or its teachers."""
    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()]
    models = [model for model in (trainer.model, *others) if model is not None]
    return [trainer.accelerator.unwrap_model(model, keep_torch_compile=False) for model in models]


def check_trainer(trainer: Any, ranks_per_replica: int) -> None:
    """Raise unless `attach` can serve this trainer. Nothing is changed."""
    if isinstance(trainer, replicas.TrainerMixin):
        raise InputError(f"Got a {type(trainer).__name__} that was passed before. Call parallelize_trainer only once.")
    _require_known_release(trainer)
    replicas.refuse_first(_obstacles(trainer, ranks_per_replica))


def use_policys_attention(trainer: Any) -> None:
    """TRL loads teachers with SDPA, which can take no shard."""
    policy, *others = (next(submodels(model)) for model in models_of(trainer))
    for model in others:
        if not is_ours(model.config._attn_implementation):
            model.set_attn_implementation(policy.config._attn_implementation)
        if not is_ours(model.config._attn_implementation):
            raise UnsupportedError(
                f"The reference or teacher {type(model).__name__} cannot switch to this package's attention. Load it "
                "with attn_implementation='flash_attention_2'."
            )


def attach(trainer: Any, state: ParallelState, get_ready: Callable[[], None]) -> None:
    """`get_ready` is called before the first batch of each training run and evaluation."""
    first_rank = state.dp_rank * state.cp_size
    if dist.get_process_group_ranks(state.cp_group) != list(range(first_rank, first_rank + state.cp_size)):
        raise InputError(
            "TRL's trainers need replicas of consecutive ranks. Leave init_parallel_state to parallelize_trainer."
        )
    mixin = _mixin_of(trainer)
    if mixin in (Preferences, Rollouts):
        for model in models_of(trainer):
            head.shard_scoring(model)
    if issubclass(mixin, Rollouts) and state.cp_size > 1:
        generation_size.resize(trainer, state.dp_size)
    replicas.put_in_front(trainer, mixin, state)
    trainer._get_ready = get_ready


def _mixin_of(trainer: Any) -> type[ByReplica]:
    served = served_class(trainer)
    assert served is not None
    return _SERVED[served.__name__][0]


def _require_known_release(trainer: Any) -> None:
    served = served_class(trainer)
    assert served is not None
    mixin, methods = _SERVED[served.__name__]
    missing = []
    for name in ("_get_dataloader", *methods):
        if not hasattr(served, name):
            missing.append(name)
        elif hasattr(mixin, name) and not _takes_same_arguments(getattr(mixin, name), getattr(served, name)):
            missing.append(f"{name} with the arguments that we know")
    add_head = getattr(locate("trl.trainer:utils"), "add_fused_lm_head", None)
    if add_head is None or "shift_labels" not in inspect.getsource(add_head):
        missing.append("add_fused_lm_head that takes shift_labels")
    if missing:
        raise PatchError(
            f"TRL {version('trl')} has no {missing[0]}, by which {served.__name__} is served. The release that we have "
            f"run is {RELEASE_THAT_HAS_RUN}: install that. Or else: {_PATCH_ALONE}"
        )


def _takes_same_arguments(ours: Callable[..., Any], theirs: Callable[..., Any]) -> bool:
    """Whether our method can be called with just the arguments that TRL's requires."""
    parameters = inspect.signature(theirs).parameters.values()
    required = [item for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD and item.default is item.empty]
    try:
        inspect.signature(ours).bind(*required)
    except TypeError:
        return False
    return True


def _obstacles(trainer: Any, ranks_per_replica: int) -> Iterator[str]:
    yield from replicas.obstacles(trainer)
    arguments, parents = trainer.args, type(trainer).__mro__
    for subclass in parents[: parents.index(served_class(trainer))]:
        for name in _MUST_BE_TRLS_OWN:
            if name in vars(subclass):
                yield f"{subclass.__name__}'s own {name}, which has not been shown to be exact. {_PATCH_ALONE}"

    columns = getattr(trainer.train_dataset, "column_names", None) or ()
    if getattr(trainer, "_is_vision_dataset", False) or {"image", "images"} & set(columns):
        yield f"a dataset with images in this trainer. {_PATCH_ALONE}"
    adapter = getattr(trainer.model, "active_peft_config", None)
    if getattr(adapter, "is_prompt_learning", False) or getattr(adapter, "alora_invocation_tokens", None):
        yield f"prompt tuning or aLoRA, which work on rows and not on packed documents. {_PATCH_ALONE}"
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1:
        yield "FSDP1 in this trainer. Set fsdp_config={'version': 2}."
    if any(len(set(getattr(model, "hf_device_map", {}).values())) > 1 for model in models_of(trainer)):
        yield (
            "a model that is spread over several devices, as TRL loads it on Ascend. Pass {'device_map': None} as the "
            "config's model_init_kwargs, or as teacher_model_init_kwargs for a teacher."
        )
    is_ddp = arguments.world_size > 1 and not trainer.is_fsdp_enabled
    if arguments.torch_compile and is_ddp and issubclass(_mixin_of(trainer), Rollouts):
        yield (
            "torch_compile under DDP in a trainer that generates. TRL unwraps the compiled model in place, after which "
            "each rank would learn by itself, in a stock run too. Leave out torch_compile, or use FSDP2."
        )
    if arguments.auto_find_batch_size and arguments.world_size > 1:
        yield "auto_find_batch_size on several ranks, since only some may run out of memory. Set the batch size."
    if arguments.neftune_noise_alpha:
        yield "NEFTune, whose noise depends on the length of the padded rows. Leave out neftune_noise_alpha."
    if ranks_per_replica == 1:
        return

    if arguments.eval_use_gather_object:
        yield "eval_use_gather_object, which would gather a replica's results once for each rank. Leave it out."
    if arguments.include_num_input_tokens_seen not in (False, "no"):
        yield "include_num_input_tokens_seen, which would count each rank's copy. Leave it out: TRL logs num_tokens."
    if issubclass(_mixin_of(trainer), Rollouts) and arguments.world_size % ranks_per_replica == 0:
        replica_count = arguments.world_size // ranks_per_replica
        yield from generation_size.obstacles(arguments, ranks_per_replica)
        rows = arguments.per_device_train_batch_size * generation_size.steps_per_generation(arguments, replica_count)
        yield from rollouts.obstacles(trainer, rows, replica_count, ranks_per_replica)
