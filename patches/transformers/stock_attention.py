"""A packed batch from `shard_batch` in a model on stock attention, which keeps documents apart only in some cases."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.patches.transformers.hooks import shard_of
from mm_fsdp_ops.patches.transformers.mask_patterns import pattern_of
from mm_fsdp_ops.patches.transformers.structure import media_in
from mm_fsdp_ops.patches.transformers.support import remedy_for_stock_attention
from mm_fsdp_ops.sequence.cpu_copies import values_on_cpu
from mm_fsdp_ops.sequence.scope import SCOPE, Scope


def install(editor: Editor) -> None:
    def noting(find: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
        @functools.wraps(find)
        def find_documents(position_ids: Tensor) -> Tensor | None:
            return _note(find(position_ids) if torch.compiler.is_compiling() else _on_the_host(find, position_ids))

        return find_documents

    def noting_overlays(remap: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(remap)
        def remap_positions(mask_function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            _note_overlay(mask_function)
            return remap(mask_function, *args, **kwargs)

        return remap_positions

    editor.wrap("transformers.masking_utils:find_packed_sequence_indices", noting)
    if hasattr(masking_utils, "remap_positions_for_packed_sequence"):
        editor.wrap("transformers.masking_utils:remap_positions_for_packed_sequence", noting_overlays)


def _on_the_host(find: Callable[[Tensor], Tensor | None], positions: Tensor) -> Tensor | None:
    """transformers would wait for the device, to learn whether there is more than one document."""
    scope = SCOPE.get()
    if positions.is_cpu or scope is None or scope.outermost.record is None:
        return find(positions)
    documents = find(torch.tensor(values_on_cpu(positions), device="cpu"))
    return None if documents is None else sent_to(positions.device, documents)


@torch.compiler.disable
def _note_overlay(mask_function: Callable[..., Any]) -> None:
    """transformers asks the function about positions in a document, so an overlay reads the first document's marks."""
    scope = SCOPE.get()
    pattern = pattern_of(mask_function)
    if scope is not None and (pattern is None or pattern.groups is not None):
        scope.outermost.misplaces_overlay = True


@torch.compiler.disable
def _note(documents: Tensor | None) -> Tensor | None:
    if scope := SCOPE.get():
        scope.outermost.stock_documents = documents
    return documents


def require_documents_found(model: Any, implementation: str, scope: Scope, arguments: dict[str, Any]) -> None:
    """Call this after the forward pass."""
    if scope.rows_are_documents():
        return
    found = scope.stock_documents
    if found is None or int((found[:, -1] + 1).sum()) != len(shard_of(scope, arguments).plan.lengths):
        raise UnsupportedError(
            f"{scope.model} runs {implementation} attention, which did not keep the packed documents apart: it looks "
            "for them only in position_ids, and only if there is no attention_mask and no cache. "
            + remedy_for_stock_attention(model)
        )
    if scope.misplaces_overlay and _marks_tokens(scope, arguments):
        raise UnsupportedError(
            f"{scope.model} cannot take packed rows, because it lays a pattern of its own over the attention mask "
            "(image blocks, say), which transformers puts on the wrong tokens there. Pass one document in each row."
        )


def _marks_tokens(scope: Scope, arguments: dict[str, Any]) -> bool:
    """Whether an overlay may treat some tokens unlike others. On plain text, it does not matter where it lies."""
    types = [value for name, value in arguments.items() if name.endswith("_type_ids") and isinstance(value, Tensor)]
    return bool(media_in(arguments, scope.shape)) or any(value.min() != value.max() for value in types)
