"""MiniMax-M3. Each KV head picks whole blocks of keys, and a block scores as the best key in it does."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.patching import Editor, names_used_by
from mm_fsdp_ops.patches.transformers.sparse import divert, indexers_in
from mm_fsdp_ops.patches.transformers.sparse_functions import Stock
from mm_fsdp_ops.patches.transformers.sparse_layer import CatchingProduct, SparseLayer

_USED_BY_ITS_INDEXER = {"matmul", "amax", "block_size", "local_blocks", "topk_blocks", "select_topk_indices"}


def hook_indexer(editor: Editor, module: ModuleType) -> bool:
    indexer, *others = indexers_in(module)
    if others or not _USED_BY_ITS_INDEXER <= set(names_used_by(indexer.forward)):
        return False
    divert(editor, indexer, "forward", _pick_blocks)
    return True


@torch.no_grad()
def _pick_blocks(
    layer: SparseLayer, stock: Stock, indexer: Any, hidden: Tensor, rotary: tuple[Tensor, Tensor], *_: Any, **__: Any
) -> tuple[None, None]:
    """The stock forward makes the queries and keys. It gets each token as a row, so that it builds nothing square."""

    def as_rows(tensor: Tensor) -> Tensor:
        return tensor.expand(*layer.shape, -1).flatten(0, 1)[:, None]

    layer.entry_size, counts = 1, torch.arange(2, device=hidden.device).expand(layer.shape[0] * layer.shape[1], -1)
    with CatchingProduct(layer, lambda q: q[..., :1]):
        stock(indexer, as_rows(hidden), tuple(map(as_rows, rotary)), counts)
    if layer.operands is None:
        raise layer.refusal("has an indexer that does not multiply its queries by one head of keys")
    q, keys = (layer.real(operand.unflatten(0, layer.shape)).flatten(2) for operand in layer.operands)
    layer.picks = layer.batch.pick_blocks(q, keys[:, 0], indexer.topk_blocks, indexer.block_size, indexer.local_blocks)
    return None, None
