"""What the engine overrides or calls in verl. An override of a method that has moved would be skipped in silence."""

from mm_fsdp_ops.core.errors import PatchError
from mm_fsdp_ops.core.patching import locate

RELEASES = "0.9.1"
_NAMES_IN = {
    "verl.workers.engine:FSDPEngine": (
        "_build_lora_module _build_lr_scheduler _build_model_optimizer _build_optimizer _init_device_mesh "
        "forward_backward_batch forward_step get_data_parallel_group get_data_parallel_rank get_data_parallel_size "
        "get_per_tensor_param get_per_tensor_param_shard initialize is_mp_src_rank_with_outputs optimizer_step"
    ),
    "verl.utils.checkpoint.fsdp_checkpoint_manager:FSDPCheckpointManager": "save_checkpoint should_save_hf_model",
    "verl.utils.device:": "get_device_id get_device_name get_torch_device",
    "verl.utils.fsdp_utils:": "replace_lora_wrapper",
    "verl.utils.model:": "extract_multi_modal_inputs get_hf_auto_model_class",
    "verl.utils.tensordict_utils:": "get_non_tensor_data",
    "verl.utils.torch_dtypes:": "PrecisionType",
    "verl.workers.config:": "FSDPEngineConfig",
    "verl.workers.engine:": "EngineRegistry",
    "verl.workers.engine.fsdp.utils:": "apply_npu_fsdp_patches unfuse_moe_params",
}


def require_hooks() -> None:
    for owner, names in _NAMES_IN.items():
        for name in names.split():
            try:
                locate(f"{owner}.{name}")
            except PatchError as error:
                raise PatchError(
                    f"The engine needs verl's {name}: {error.__cause__}. Install a release of verl that it has run "
                    f"with: {RELEASES}."
                ) from error
