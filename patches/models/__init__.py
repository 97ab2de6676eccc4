"""The model families that need hooks of their own, a file for each kind of layer."""

from mm_fsdp_ops.patches.models import llama4, qwen_vl

MODULES = (llama4, qwen_vl)
"""Each has `FAMILIES`, and `patches()` for those that the installed transformers has."""
