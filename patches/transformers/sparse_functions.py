"""The functions by which transformers' indexers pick keys, each turned into our operator.

Every family has its own copy of them, under the same names. Between two of them, an indexer multiplies all its queries
by all its keys, and reduces the products over its heads. We catch the two operands, and hand the indexer a few made-up
products instead. What it makes of those tells us each head's weight, so no family's formula is written out here.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.ops.sparse_attention import indexer
from mm_fsdp_ops.patches.fusion.probe import in_clean_thread
from mm_fsdp_ops.patches.transformers.sparse_layer import CatchingProduct, SparseLayer

Stock = Callable[..., Any]
_has_the_usual_scores: set[str] = set()
"""The layers' classes that have been tested. The test waits for the device, so it runs once."""


def run_indexer(layer: SparseLayer, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Picks have no gradient, so nothing that leads to them needs one."""
    with torch.no_grad(), CatchingProduct(layer, _made_up_products):
        return stock(*args, **kwargs)


def _made_up_products(q: Tensor) -> Tensor:
    """For each head a key that only it matches. Then a key at -1 in all heads, and one at 2."""
    heads = torch.eye(q.shape[2], dtype=q.dtype, device=q.device)
    ones = torch.ones_like(heads[:, :1])
    return torch.cat([heads, -ones, 2 * ones], 1).expand(*q.shape[:2], -1, -1)


def operands_of(layer: SparseLayer, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, this rank's own keys and the heads' weights. `scores` are those of the made-up products."""
    if layer.operands is None or scores.shape != (*layer.shape, layer.operands[0].shape[2] + 2):
        raise layer.refusal("has an indexer that does not multiply its queries by one head of keys")
    weights, negative, doubled = scores.float().split([scores.shape[2] - 2, 1, 1], 2)
    if layer.name not in _has_the_usual_scores:
        error = negative.abs() + (doubled - 2 * weights.sum(2, keepdim=True)).abs()
        if (error > 0.05 * weights.abs().sum(2, keepdim=True)).any():
            raise layer.refusal("has an indexer whose score is no weighted sum of ReLUs")
        _has_the_usual_scores.add(layer.name)

    (q, keys), layer.operands = layer.operands, None
    keys = keys[:, 0].mT
    own_keys = layer.real(keys) if layer.entry_size == 1 else keys[0]
    return layer.real(q), own_keys.to(layer.key_dtype), layer.real(weights)


def prepare_keys(layer: SparseLayer, stock: Stock, keys: Tensor, attention_mask: Any, **_: Any) -> Tensor:
    layer.entry_size, layer.key_dtype = 1, keys.dtype
    return keys


def prepare_groups(
    layer: SparseLayer, stock: Stock, states: Tensor, attention_mask: Any, group_size: int, tail: None = None, **_: Any
) -> tuple[Tensor, None]:
    layer.entry_size = group_size
    if group_size == 1:
        return states[:, :, None], None
    return layer.batch.groups(group_size).of(layer.real(states))[None], None


def select_tokens(
    layer: SparseLayer, stock: Stock, scores: Tensor, attention_mask: Any, budget: int, **_: Any
) -> Tensor:
    return select_groups(layer, stock, scores, attention_mask, budget, 1)


def select_groups(
    layer: SparseLayer,
    stock: Stock,
    scores: Tensor,
    attention_mask: Any,
    budget: int,
    group_size: int,
    include_tail: bool = True,
    **_: Any,
) -> Tensor:
    """The result is `[1, real tokens, picks]`. Stock code only hands it on, to attention and to later layers."""
    if not include_tail or budget < group_size:
        raise layer.refusal("has an indexer that leaves some queries no key (see index_kpool_always_select_tail)")
    return layer.batch.pick_tokens(*operands_of(layer, scores), budget, group_size).transpose(0, 1)


PAIRS: dict[tuple[str, str], tuple[Stock, Stock]] = {
    ("prepare_indexer_keys", "select_indexer_tokens"): (prepare_keys, select_tokens),
    ("prepare_compression_groups", "select_compression_indices"): (prepare_groups, select_groups),
}
"""A family has one of these pairs."""


def takes_same_arguments(stock: Stock, ours: Stock) -> bool:
    def names(function: Stock) -> list[str]:
        return [name for name, item in inspect.signature(function).parameters.items() if item.kind != item.VAR_KEYWORD]

    return names(stock) == names(ours)[2:]


@functools.cache
def picks_as_we_do(select: Stock, size: int, expands: bool = True) -> bool:
    """Whether a family's function picks what ours would, on a small example with entries of `size` tokens."""

    def agrees() -> bool:
        scores = torch.rand(9, 9 // size, generator=torch.Generator().manual_seed(0))
        positions = torch.arange(9, dtype=torch.int32)[:, None]
        is_hidden = indexer.all_entries(positions, 9 // size, size) < 0
        ours = indexer.best(scores.masked_fill(is_hidden, -torch.inf), 2)
        if expands and size > 1:
            ours = indexer.with_tail(ours, size, positions)
        theirs = select(scores[None], torch.arange(10)[None], 2 * size if expands else 2, *[size] * (size > 1))[0]
        return theirs.sort().values.tolist() == ours.sort().values.tolist()

    return in_clean_thread(agrees)
