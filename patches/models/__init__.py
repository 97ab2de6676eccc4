"""The model families that need hooks of their own, a file for each kind of layer."""

from mm_fsdp_ops.patches.models import deepseek_v4, llama4, minimax_m3, ngrams, qwen_vl

MODULES = (llama4, ngrams, qwen_vl)
"""Each has `FAMILIES`, and `patches()` for those that the installed transformers has."""
INDEXERS = {"deepseek_v4": deepseek_v4.hook_indexer, "minimax_m3_vl": minimax_m3.hook_indexer}
"""The sparse families whose indexers differ from the form that the others share."""
