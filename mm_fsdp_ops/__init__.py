"""Exact, layout-routed attention for transformers, under FSDP2 and context parallelism.

Names load on first use, so that importing this package does not import torch, which would import torch_npu.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mm_fsdp_ops import emulator as emulator
    from mm_fsdp_ops.attention.boundaries import prepare_flash_attention_kwargs as prepare_flash_attention_kwargs
    from mm_fsdp_ops.attention.entry import flash_attention_forward as flash_attention_forward
    from mm_fsdp_ops.attention.keep import keep_attention as keep_attention
    from mm_fsdp_ops.attention.routing import Route as Route
    from mm_fsdp_ops.attention.routing import record_routes as record_routes
    from mm_fsdp_ops.errors import InputError as InputError
    from mm_fsdp_ops.errors import MMError as MMError
    from mm_fsdp_ops.errors import PatchError as PatchError
    from mm_fsdp_ops.errors import UnsupportedError as UnsupportedError
    from mm_fsdp_ops.parallel.batch import count_targets as count_targets
    from mm_fsdp_ops.parallel.batch import shard_batch as shard_batch
    from mm_fsdp_ops.parallel.fsdp import parallelize_model as parallelize_model
    from mm_fsdp_ops.parallel.gather import gather_sequence as gather_sequence
    from mm_fsdp_ops.parallel.plan import plan_sequence as plan_sequence
    from mm_fsdp_ops.parallel.state import destroy_parallel_state as destroy_parallel_state
    from mm_fsdp_ops.parallel.state import init_parallel_state as init_parallel_state
    from mm_fsdp_ops.patches.qwen_vl_inputs import pack_samples as pack_samples
    from mm_fsdp_ops.patches.transformers_names import resolve_attn_implementation as resolve_attn_implementation
    from mm_fsdp_ops.patches.transformers_trainer import parallelize_trainer as parallelize_trainer
    from mm_fsdp_ops.patching import patch_status as patch_status
    from mm_fsdp_ops.startup import apply_transformers_attention_patch as apply_transformers_attention_patch

__version__ = "0.1.0"

_MODULE_OF = {
    "InputError": "errors",
    "MMError": "errors",
    "PatchError": "errors",
    "Route": "attention.routing",
    "UnsupportedError": "errors",
    "apply_transformers_attention_patch": "startup",
    "count_targets": "parallel.batch",
    "destroy_parallel_state": "parallel.state",
    "flash_attention_forward": "attention.entry",
    "gather_sequence": "parallel.gather",
    "init_parallel_state": "parallel.state",
    "keep_attention": "attention.keep",
    "pack_samples": "patches.qwen_vl_inputs",
    "parallelize_model": "parallel.fsdp",
    "parallelize_trainer": "patches.transformers_trainer",
    "patch_status": "patching",
    "plan_sequence": "parallel.plan",
    "prepare_flash_attention_kwargs": "attention.boundaries",
    "record_routes": "attention.routing",
    "resolve_attn_implementation": "patches.transformers_names",
    "shard_batch": "parallel.batch",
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
