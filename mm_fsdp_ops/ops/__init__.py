"""The operators. Each has a file or a folder with its entry, its kernels, and its part of the commands.

Importing this package does not import torch.
"""

from mm_fsdp_ops.core.registry import Registry
from mm_fsdp_ops.ops import attention, experts, loss, recurrence, rms_norm, rope, sparse_attention, swiglu

REGISTRY = Registry(
    attention.OPERATOR,
    rms_norm.OPERATOR,
    rope.OPERATOR,
    swiglu.OPERATOR,
    experts.OPERATOR,
    loss.OPERATOR,
    recurrence.OPERATOR,
    sparse_attention.OPERATOR,
)
"""Attention stays first: `doctor` takes the effective backend from the first operator."""
