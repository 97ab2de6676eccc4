"""verl's FSDP engine, with this package's groups, model and forward pass.

Micro-batches, losses, optimisers, schedules, offloading and the checkpoint format stay verl's. verl scales a loss for a
mean over its data-parallel group. Every rank of a replica computes that loss from gathered results, so FSDP2's mean
over all ranks gives the same gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from tensordict import TensorDict
from torch import Tensor
from verl.utils.device import get_device_id
from verl.utils.model import get_hf_auto_model_class
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.engine import EngineRegistry, FSDPEngine

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.log import logger
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.patches.transformers.shared_prefixes import turn_default_sharing_off
from mm_fsdp_ops.training.clipping import clip_grad_norm
from mm_fsdp_ops.training.fuse import fuse_model
from mm_fsdp_ops.training.startup import apply_transformers_attention_patch
from mm_fsdp_ops.training.storage.loading import load_model
from mm_fsdp_ops.verl import batches
from mm_fsdp_ops.verl.config import STRATEGY, EngineConfig, require_served
from mm_fsdp_ops.verl.groups import groups_for
from mm_fsdp_ops.verl.model_patches import without_verls_model_patches
from mm_fsdp_ops.verl.offload import wait_for_copies_to_host
from mm_fsdp_ops.verl.weights import CheckpointManager, RolloutWeights, rollout_weights

DEVICES = ["npu", "cuda", "cpu"]


@EngineRegistry.register(model_type="language_model", backend=STRATEGY, device=DEVICES)
class Engine(FSDPEngine):
    """For SFT, an actor and a reference."""

    def __init__(self, model_config: Any, engine_config: EngineConfig, **configs: Any) -> None:
        if not isinstance(engine_config, EngineConfig):
            raise InputError(
                f"strategy is {STRATEGY}, but the engine's settings are a {type(engine_config).__name__}. Set their "
                "_target_ to mm_fsdp_ops.verl.EngineConfig, for the reference and the critic too."
            )
        require_served(engine_config, model_config)
        if settings.active is None:  # `mm-fsdp-ops run` may have applied it with another backend.
            apply_transformers_attention_patch()
        with without_verls_model_patches():
            super().__init__(model_config, engine_config, **configs)

    def _init_device_mesh(self) -> None:
        self.state, self._data_parallel_group = groups_for(self.engine_config)
        self.device_mesh = self.state.fsdp_mesh
        self.ulysses_parallel_group = None  # verl must slice no sequence itself.
        self.ulysses_sequence_parallel_size = self.state.cp_size  # verl multiplies a rank's token budget by this.

    def get_data_parallel_rank(self) -> int:
        return self.state.dp_rank

    def get_data_parallel_size(self) -> int:
        return self.state.dp_size

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self._data_parallel_group

    def is_mp_src_rank_with_outputs(self) -> bool:
        return self.state.cp_rank == 0

    def initialize(self) -> None:
        with parallel.using(self.state):
            super().initialize()
        self.checkpoint_manager = CheckpointManager(
            self.module, self.optimizer, self.lr_scheduler, self.model_config.get_processor(), self.checkpoint_config
        )

    def _model_class(self) -> Any:
        return get_hf_auto_model_class(self.model_config.hf_config)

    def _build_model_optimizer(self) -> None:
        engine, model = self.engine_config, self.model_config
        # As in verl's FSDP2 engine, a reference stays on the host, and this kind of offloading replaces the other two.
        self._uses_fsdp2_cpu_offload_policy = engine.offload_policy or engine.forward_only
        if self._uses_fsdp2_cpu_offload_policy:
            self._is_offload_param = self._is_offload_optimizer = False
        self.module = load_model(
            model.local_path,
            dtype=PrecisionType.to_dtype(engine.model_dtype or ("bf16" if engine.forward_only else "fp32")),
            model_class=self._model_class(),
            config=model.hf_config,  # verl has put the tokenizer's special tokens and the user's overrides in it.
            prepare=self._prepare,
            basic_modules=engine.wrap_policy.get("transformer_layer_cls_to_wrap") or (),
            param_dtype=engine.precision("param_dtype", "bf16"),
            reduce_dtype=engine.precision("reduce_dtype", "fp32"),
            activation_checkpointing=model.enable_gradient_checkpointing,
            skip_flash_attn_recompute=engine.skip_flash_attn_recompute,
            reshard_after_forward=engine.reshard_after_forward,
            expert_parallel=engine.expert_parallel_size > 1,
            offload_activations=model.enable_activation_offload,
            offload_weights=self._uses_fsdp2_cpu_offload_policy,
        )
        wait_for_copies_to_host(self.module)
        if not engine.share_prefixes:
            turn_default_sharing_off(self.module)
        logger.info("%s", fuse_model(self.module, mlp_tile_tokens=engine.mlp_tile_tokens))
        self.optimizer = self.lr_scheduler = None
        if not engine.forward_only:
            self.optimizer = self._build_optimizer(self.module)
            self.lr_scheduler = self._build_lr_scheduler(self.optimizer)

    def _prepare(self, model: Any) -> Any:
        if self.model_config.lora_rank > 0:
            model = self._build_lora_module(model)
        if self.engine_config.forward_only:
            model.requires_grad_(False)
        return model

    def forward_backward_batch(self, *args: Any, **kwargs: Any) -> Any:
        with parallel.using(self.state):
            return super().forward_backward_batch(*args, **kwargs)

    def _outputs(self, micro_batch: TensorDict) -> dict[str, Tensor]:
        return batches.policy_outputs(self.module, micro_batch, self.engine_config.replays_routes)

    def forward_step(
        self, micro_batch: TensorDict, loss_function: Callable[..., Any] | None, forward_only: bool
    ) -> tuple[Tensor, dict[str, Any]]:
        flat = self._outputs(micro_batch)  # The planner reads the batch on the host, so it is moved only afterwards.
        micro_batch = micro_batch.to(get_device_id())
        offsets = micro_batch["input_ids"].offsets()
        outputs = {name: torch.nested.nested_tensor_from_jagged(values, offsets) for name, values in flat.items()}
        if loss_function is None:
            loss, metrics = torch.ones(()), {}  # verl's own engines report this too.
        else:
            loss, metrics = loss_function(model_output=outputs, data=micro_batch, dp_group=self._data_parallel_group)
        detached = {name: values.detach() for name, values in outputs.items()}
        return loss, {"model_output": detached, "loss": loss.item(), "metrics": metrics}

    def optimizer_step(self) -> float:
        """verl's own clipping needs all gradients on one mesh, and split experts lie on another."""
        assert self.optimizer is not None
        norm = clip_grad_norm(self.module, self.optimizer_config.clip_grad)
        if norm.isfinite():
            self.optimizer.step()
        else:
            logger.warning("The gradient norm is %s, so this step is skipped.", norm.item())
            self.optimizer.zero_grad()
        return norm.item()

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with parallel.using(self.state):
            super().save_checkpoint(*args, **kwargs)

    def get_per_tensor_param(self, base_sync_done: bool | None = None, **_: Any) -> RolloutWeights:
        """Layers are always gathered one at a time, which is what verl's `layered_summon` asks for."""
        return rollout_weights(self.module, self.model_config.lora.get("merge", False), base_sync_done)

    def get_per_tensor_param_shard(self, **_: Any) -> RolloutWeights:
        raise UnsupportedError(
            "The engine of mm_fsdp_ops sends whole weights. Set rollout.checkpoint_engine.backend to one that takes "
            "those, such as naive or nccl."
        )


@EngineRegistry.register(model_type="value_model", backend=STRATEGY, device=DEVICES)
class CriticEngine(Engine):
    """A token classifier with one output, as in verl's FSDP engine."""

    def _model_class(self) -> Any:
        config = self.model_config.hf_config
        if type(config) not in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
            raise UnsupportedError(
                f"transformers has no token classifier for {config.model_type}. Set critic.model.path to a model that "
                "has one, such as Qwen3 or Llama."
            )
        config.num_labels = 1
        config.classifier_dropout = config.hidden_dropout = config.summary_dropout_prob = 0.0
        return transformers.AutoModelForTokenClassification

    def _outputs(self, micro_batch: TensorDict) -> dict[str, Tensor]:
        return batches.critic_outputs(self.module, micro_batch)
