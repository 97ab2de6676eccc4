"""A packed batch from `shard_batch` in a model on stock attention, which keeps documents apart only in some cases."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.patches.transformers.hooks import shard_of
from mm_fsdp_ops.sequence.scope import SCOPE, Scope


def install(editor: Editor) -> None:
    def noting(find: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
        @functools.wraps(find)
        def find_documents(*args: Any, **kwargs: Any) -> Tensor | None:
            return _note(find(*args, **kwargs))

        return find_documents

    editor.wrap("transformers.masking_utils:find_packed_sequence_indices", noting)


@torch.compiler.disable
def _note(documents: Tensor | None) -> Tensor | None:
    if scope := SCOPE.get():
        scope.outermost.stock_documents = documents
    return documents


def require_documents_found(implementation: str, scope: Scope, arguments: dict[str, Any]) -> None:
    """Call this after the forward pass."""
    if scope.rows_are_documents():
        return
    found = scope.stock_documents
    if found is None or int((found[:, -1] + 1).sum()) != len(shard_of(scope, arguments).plan.lengths):
        raise UnsupportedError(
            f"{scope.model} runs {implementation} attention, which did not keep the packed documents apart: it looks "
            "for them only in position_ids, and only if there is no attention_mask and no cache. Load it with "
            "attn_implementation='flash_attention_2'."
        )
