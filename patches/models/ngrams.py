"""Qwen4's n-gram embedding, which looks up each token together with the few before it, as a convolution would."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mm_fsdp_ops.core.patching import Editor, Patch, locate
from mm_fsdp_ops.patches.transformers import mixers
from mm_fsdp_ops.patches.transformers.hooks import RECURRENCE, Family

FAMILIES = Family("qwen4_moe", "Qwen4Moe"), Family("qwen4_exp", "Qwen4Exp")


def patches() -> list[Patch]:
    return [patch for family in FAMILIES for patch in family.patch(RECURRENCE, _install)]


def _install(editor: Editor, family: Family) -> None:
    editor.wrap(family.path("TextNGramEmbedding.forward"), _within_documents)
    mixers.add_mixer(editor, locate(family.path("TextPLELayer")), calls=1)  # It convolves the embeddings too.


def _within_documents(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def embedding_forward(module: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        recurrence = mixers.running_recurrence()
        if recurrence is None:
            return forward(module, input_ids, *args, **kwargs)

        # Zeros stand before a document's start, where the model expects its end-of-text token.
        def embed(spaced: Tensor) -> Tensor:
            return forward(module, spaced[None] + module.eos_token_id, None)[0]

        ids = input_ids.flatten().int() - module.eos_token_id
        return recurrence.with_preceding(ids, module.context_len, embed).unflatten(0, input_ids.shape)

    return embedding_forward
