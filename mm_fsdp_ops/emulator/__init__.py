"""Ascend's operators on the CPU, with the vendor's signatures, rules and traps.

What the vendor rejects raises `RuntimeError`. What the vendor leaves undefined is NaN. The emulator checks results:
its run time says nothing about an NPU.
"""

from mm_fsdp_ops.emulator.fusion_attention.operators import npu_fusion_attention, npu_fusion_attention_grad
from mm_fsdp_ops.emulator.grouped_matmul import npu_grouped_matmul
from mm_fsdp_ops.emulator.rms_norm import npu_rms_norm, npu_rms_norm_backward
from mm_fsdp_ops.emulator.rotary_mul import npu_rotary_mul, npu_rotary_mul_backward
from mm_fsdp_ops.emulator.sparse_attention import (
    npu_lightning_indexer,
    npu_sparse_flash_attention,
    npu_sparse_flash_attention_grad,
)
from mm_fsdp_ops.emulator.swiglu import npu_swiglu, npu_swiglu_backward
from mm_fsdp_ops.emulator.token_permute import (
    npu_moe_token_permute,
    npu_moe_token_permute_grad,
    npu_moe_token_unpermute,
    npu_moe_token_unpermute_grad,
)
from mm_fsdp_ops.emulator.torch_ops.operators import emulate_torch_ops

__all__ = [
    "emulate_torch_ops",
    "npu_fusion_attention",
    "npu_fusion_attention_grad",
    "npu_grouped_matmul",
    "npu_lightning_indexer",
    "npu_moe_token_permute",
    "npu_moe_token_permute_grad",
    "npu_moe_token_unpermute",
    "npu_moe_token_unpermute_grad",
    "npu_rms_norm",
    "npu_rms_norm_backward",
    "npu_rotary_mul",
    "npu_rotary_mul_backward",
    "npu_sparse_flash_attention",
    "npu_sparse_flash_attention_grad",
    "npu_swiglu",
    "npu_swiglu_backward",
]
