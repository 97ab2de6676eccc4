"""The engine's settings, and those of verl's that it refuses."""

from dataclasses import dataclass
from typing import Any

import torch
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.config import FSDPEngineConfig

from mm_fsdp_ops.core.errors import InputError, UnsupportedError

STRATEGY = "mm_fsdp_ops"


@dataclass
class EngineConfig(FSDPEngineConfig):
    """The settings of verl's FSDP engine, and a few more. Naming this class as `_target_` chooses the engine."""

    ring_size: int = 1
    expert_parallel_size: int = 1
    skip_flash_attn_recompute: bool = False
    mlp_tile_tokens: int | None = None
    share_prefixes: bool = True
    timeout: float = 600

    def __post_init__(self) -> None:
        """The parent would refuse the strategy's name."""

    @property
    def strategy(self) -> str:
        """verl finds the engine by this name."""
        return STRATEGY

    @strategy.setter
    def strategy(self, name: str) -> None:
        """The actor and the critic write their own strategy here, which would choose verl's engine and no ring."""
        if name not in ("fsdp", "fsdp2", STRATEGY):
            raise InputError(f"strategy is {name!r}, but _target_ chooses the engine of mm_fsdp_ops. Set it to fsdp2.")

    @property
    def replays_routes(self) -> bool:
        """A reference routes by itself, as in verl's own engines."""
        return self.router_replay.get("mode") == "R3" and not self.forward_only

    def precision(self, name: str, default: str) -> torch.dtype:
        """One of the dtypes in `mixed_precision`."""
        return PrecisionType.to_dtype((self.mixed_precision or {}).get(name, default))


def require_served(engine: EngineConfig, model: Any) -> None:
    """Raise for the settings that the engine would otherwise ignore. `model` is verl's `HFModelConfig`."""
    attention = model.hf_config._attn_implementation
    is_critic = model.model_type == "value_model"
    remote_classes = getattr(model.hf_config, "auto_map", None) or ()
    has_remote_code = any(name.startswith(("AutoConfig", "AutoModel")) for name in remote_classes)
    refusals = [
        (
            engine.dtype != "bfloat16" or engine.precision("param_dtype", "bf16") == torch.float16,
            "float16 needs a loss scale. Leave dtype at bfloat16, and set mixed_precision.param_dtype to bf16 or fp32",
        ),
        (engine.qat.enable, "Quantisation-aware training is not served. Set qat.enable=false"),
        (engine.pad_to_length, "The planner pads no batch. Set pad_to_length=false"),
        (engine.forward_prefetch, "FSDP2's own prefetching is used. Set forward_prefetch=false"),
        (
            engine.router_replay.get("mode") == "R2",
            "Only the rollout's routes are replayed. Set router_replay.mode to R3 or disabled",
        ),
        (model.use_liger, "The engine fuses the model itself, with Liger if installed. Set model.use_liger=false"),
        (model.mtp.enable, "Multi-token prediction is not served. Set model.mtp.enable=false"),
        (
            model.tiled_mlp.get("enabled"),
            "Set model.tiled_mlp.enabled=false, and give the engine mlp_tile_tokens in its place",
        ),
        (model.lora.get("rank"), "model.lora.rank is for Megatron. Set it to 0, and use model.lora_rank"),
        (
            model.lora_adapter_path is not None and model.lora_rank <= 0,
            "verl loads no adapter while model.lora_rank is 0. Set that to the adapter's rank",
        ),
        (is_critic and model.lora_rank > 0, "A critic's new head must train. Set critic.model.lora_rank=0"),
        (
            model.enable_activation_offload and not model.enable_gradient_checkpointing,
            "enable_activation_offload moves what checkpointing saves. Set model.enable_gradient_checkpointing=true",
        ),
        (
            not attention.startswith("flash_attention"),
            f"The engine has its own attention, not {attention}. Leave model.override_config.attn_implementation out",
        ),
        (
            model.trust_remote_code and has_remote_code,
            "Remote code is not loaded. Set model.trust_remote_code=false if transformers has this model",
        ),
    ]
    reasons = [reason for applies, reason in refusals if applies]
    if reasons:
        raise UnsupportedError(f"The engine of mm_fsdp_ops refuses these settings. {'. '.join(reasons)}.")
