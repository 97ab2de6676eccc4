"""Exact training of transformers models on long, packed sequences, under FSDP2 and context parallelism.

Names load on first use, so that importing this package does not import torch, which would import torch_npu.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mm_fsdp_ops import emulator as emulator
    from mm_fsdp_ops.core.errors import InputError as InputError
    from mm_fsdp_ops.core.errors import MMError as MMError
    from mm_fsdp_ops.core.errors import PatchError as PatchError
    from mm_fsdp_ops.core.errors import UnsupportedError as UnsupportedError
    from mm_fsdp_ops.core.patching import patch_status as patch_status
    from mm_fsdp_ops.exactness.guard import check_model as check_model
    from mm_fsdp_ops.ops.attention.entry import flash_attention_forward as flash_attention_forward
    from mm_fsdp_ops.ops.attention.routing import Route as Route
    from mm_fsdp_ops.ops.attention.routing import record_routes as record_routes
    from mm_fsdp_ops.ops.attention.selective_checkpoint import keep_attention as keep_attention
    from mm_fsdp_ops.patches.models.samples import pack_samples as pack_samples
    from mm_fsdp_ops.patches.transformers.names import resolve_attn_implementation as resolve_attn_implementation
    from mm_fsdp_ops.sequence.batch import shard_batch as shard_batch
    from mm_fsdp_ops.sequence.boundaries import prepare_flash_attention_kwargs as prepare_flash_attention_kwargs
    from mm_fsdp_ops.sequence.counts import count_targets as count_targets
    from mm_fsdp_ops.sequence.gather import gather_sequence as gather_sequence
    from mm_fsdp_ops.sequence.plan import plan_sequence as plan_sequence
    from mm_fsdp_ops.sequence.sampler import PackingSampler as PackingSampler
    from mm_fsdp_ops.training.clipping import clip_grad_norm as clip_grad_norm
    from mm_fsdp_ops.training.fsdp import parallelize_model as parallelize_model
    from mm_fsdp_ops.training.fuse import fuse_model as fuse_model
    from mm_fsdp_ops.training.log_probs import token_log_probs as token_log_probs
    from mm_fsdp_ops.training.meter import StepMeter as StepMeter
    from mm_fsdp_ops.training.parallel_state import destroy_parallel_state as destroy_parallel_state
    from mm_fsdp_ops.training.parallel_state import init_parallel_state as init_parallel_state
    from mm_fsdp_ops.training.startup import apply_transformers_attention_patch as apply_transformers_attention_patch
    from mm_fsdp_ops.training.storage.checkpoints import load_checkpoint as load_checkpoint
    from mm_fsdp_ops.training.storage.checkpoints import save_checkpoint as save_checkpoint
    from mm_fsdp_ops.training.storage.export import export_model as export_model
    from mm_fsdp_ops.training.storage.loading import load_model as load_model
    from mm_fsdp_ops.training.storage.whole_weights import named_weights as named_weights
    from mm_fsdp_ops.training.trainer import parallelize_trainer as parallelize_trainer

__version__ = "0.1.0"

_MODULE_OF = {
    "InputError": "core.errors",
    "MMError": "core.errors",
    "PackingSampler": "sequence.sampler",
    "PatchError": "core.errors",
    "Route": "ops.attention.routing",
    "StepMeter": "training.meter",
    "UnsupportedError": "core.errors",
    "apply_transformers_attention_patch": "training.startup",
    "check_model": "exactness.guard",
    "clip_grad_norm": "training.clipping",
    "count_targets": "sequence.counts",
    "destroy_parallel_state": "training.parallel_state",
    "export_model": "training.storage.export",
    "flash_attention_forward": "ops.attention.entry",
    "fuse_model": "training.fuse",
    "gather_sequence": "sequence.gather",
    "init_parallel_state": "training.parallel_state",
    "keep_attention": "ops.attention.selective_checkpoint",
    "load_checkpoint": "training.storage.checkpoints",
    "load_model": "training.storage.loading",
    "named_weights": "training.storage.whole_weights",
    "pack_samples": "patches.models.samples",
    "parallelize_model": "training.fsdp",
    "parallelize_trainer": "training.trainer",
    "patch_status": "core.patching",
    "plan_sequence": "sequence.plan",
    "prepare_flash_attention_kwargs": "sequence.boundaries",
    "record_routes": "ops.attention.routing",
    "resolve_attn_implementation": "patches.transformers.names",
    "save_checkpoint": "training.storage.checkpoints",
    "shard_batch": "sequence.batch",
    "token_log_probs": "training.log_probs",
}
__all__ = ["emulator", *_MODULE_OF]


def __getattr__(name: str) -> Any:
    if name == "emulator":
        return importlib.import_module(f"{__name__}.emulator")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
