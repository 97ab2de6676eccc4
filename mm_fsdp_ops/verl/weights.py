"""The weights that leave the engine whole: for the rollout, and for a checkpoint's `huggingface` folder."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager
from verl.utils.fsdp_utils import replace_lora_wrapper
from verl.workers.engine.fsdp.utils import unfuse_moe_params

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.patches.transformers.saved import is_peft
from mm_fsdp_ops.training.storage.export import export_model
from mm_fsdp_ops.training.storage.folders import on_first_rank
from mm_fsdp_ops.training.storage.whole_weights import named_weights

RolloutWeights = tuple[Iterator[tuple[str, Tensor]], dict[str, Any] | None]
"""The weights, and the adapter's config if the rollout keeps that apart from its base model."""


def rollout_weights(model: Any, merge: bool, base_sync_done: bool | None) -> RolloutWeights:
    """A rollout that keeps the adapter apart asks once for the base model, and from then on for the adapter."""
    if merge or not is_peft(model):
        return _model_weights(model), None
    if base_sync_done is None:
        raise UnsupportedError(
            "This checkpoint engine sends no adapter, so the rollout would never see what was learnt. Set "
            "model.lora.merge=true."
        )
    config = model.peft_config["default"]
    if base_sync_done:
        # Gather the adapter now. With SGLang, only the first rank of each tensor-parallel group iterates it.
        adapter = list(named_weights(model, merge_adapters=False))
        return iter(adapter), config.to_dict()
    with model.disable_adapter():  # named_weights decides what to merge in this call, and not as it yields.
        base = _model_weights(model)
    return ((_name_in_rollout(name, config), weight) for name, weight in base), config.to_dict()


def _model_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Experts go one by one, as from verl's own engine. A rollout would transpose Qwen3-VL-MoE's stacked ones."""
    return unfuse_moe_params(named_weights(model), model.config.model_type)


def _name_in_rollout(name: str, config: Any) -> str:
    """The rollout wraps its linear layers for LoRA. verl's own engine leaves a single expert's weights as they are."""
    if re.search(r"\.experts\.\d+\.", name):
        return name
    return replace_lora_wrapper(name, config)


class CheckpointManager(FSDPCheckpointManager):
    """verl's checkpoints, but `hf_model` comes from `export_model`.

    verl would gather the whole model on rank 0, and save a LoRA model under names that `from_pretrained` does not load.
    """

    should_save_hf_model = False

    def save_checkpoint(self, local_path: str | None, **options: Any) -> None:
        if local_path is None or "hf_model" not in self.checkpoint_save_contents:
            super().save_checkpoint(local_path, **options)
            return
        # The export comes first, because verl deletes older checkpoints once it has saved.
        export = Path(local_path, "export")
        if dist.get_rank() == 0:  # A run that was cut short may have left one.
            shutil.rmtree(export, ignore_errors=True)
        export_model(self.model, export, processor=self.processing_class, merge_adapters=True)
        super().save_checkpoint(local_path, **options)

        def put_in_place() -> None:
            shutil.rmtree(Path(local_path, "huggingface"))
            export.rename(Path(local_path, "huggingface"))

        on_first_rank(put_in_place)
