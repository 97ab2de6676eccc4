"""DeepSeek-V4. It attends to a window of tokens and to pooled entries, which it appends to its keys.

Its own code would say which entries a query sees in a mask of queries by entries. Here that code runs on no queries.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.patches.transformers import sparse_functions as functions
from mm_fsdp_ops.patches.transformers.sparse import divert
from mm_fsdp_ops.patches.transformers.sparse_functions import Stock
from mm_fsdp_ops.patches.transformers.sparse_layer import SparseLayer


def hook_indexer(editor: Editor, module: ModuleType) -> bool:
    replacements: dict[str, Stock] = {"compress_kv": _compress, "select_compression_indices": _select}
    for name, replacement in replacements.items():
        if not (hasattr(module, name) and functions.takes_same_arguments(getattr(module, name), replacement)):
            return False
    if not functions.picks_as_we_do(module.select_compression_indices, 2, expands=False):
        return False
    for name, replacement in replacements.items():
        divert(editor, module, name, replacement)
    divert(editor, module.DeepseekV4Indexer, "forward", functions.run_indexer)
    divert(editor, module.DeepseekV4Attention, "forward", _with_empty_masks)
    divert(editor, module.DeepseekV4Compressor, "forward", _keeping_entries)
    return True


def _with_empty_masks(layer: SparseLayer, stock: Stock, module: Any, hidden_states: Tensor, **kwargs: Any) -> Any:
    rows = len(hidden_states)
    counts = torch.zeros(rows, 1, dtype=torch.int32, device=hidden_states.device)
    masks = {"sliding_attention": hidden_states.new_empty(rows, 1, 0, 0), "compression": counts}
    return stock(module, hidden_states, **kwargs | {"attention_mask": masks})


def _keeping_entries(layer: SparseLayer, stock: Stock, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The entries of all rows come as one row, so the model gets none to append."""
    entries, mask = stock(*args, **kwargs)
    layer.entries = entries[0].transpose(0, 1)
    return entries.new_empty(layer.shape[0], 1, 0, entries.shape[3]), mask


def _compress(
    layer: SparseLayer,
    stock: Stock,
    kv: Tensor,
    gate: Tensor,
    position_bias: Tensor,
    attention_mask: Any,
    tail: None = None,
    overlap_groups: int = 0,
    **_: Any,
) -> tuple[Tensor, Tensor, None, None]:
    """The stock function pools each entry as a row of its own, which continues from the group before it."""
    layer.entry_size = size = len(position_bias)
    groups = layer.batch.groups(size, lead=overlap_groups * size)
    earlier, own = groups.of(layer.real(torch.cat([kv, gate], -1))).split([overlap_groups * size, size], 1)
    counts = groups.starts[:, None] + torch.arange(size + 1, device=kv.device)
    history = F.pad(earlier, (0, 0, 0, size))
    entries, positions, *_others = stock(*own.chunk(2, -1), position_bias, counts, history, overlap_groups)
    return entries.transpose(0, 1), positions.T, None, None


def _select(
    layer: SparseLayer, stock: Stock, scores: Tensor, attention_mask: Any, budget: int, group_size: int, **_: Any
) -> Tensor:
    layer.picks = layer.batch.pick_entries(*functions.operands_of(layer, scores), budget, group_size)
    return layer.picks.new_empty(layer.shape[0], 0, budget)
