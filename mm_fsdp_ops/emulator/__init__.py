"""Ascend's operators on the CPU, with the vendor's signatures, rules and traps.

What the vendor rejects raises `RuntimeError`. What the vendor leaves undefined is NaN. The emulator checks results:
its run time says nothing about an NPU.
"""

from mm_fsdp_ops.emulator.fusion_attention.operators import npu_fusion_attention, npu_fusion_attention_grad
from mm_fsdp_ops.emulator.torch_ops.operators import emulate_torch_ops

__all__ = ["emulate_torch_ops", "npu_fusion_attention", "npu_fusion_attention_grad"]
