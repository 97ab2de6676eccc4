"""NEFTune scales its noise by the length of a row. On a shard, it must still be the whole row's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.patching import Editor, locate
from mm_fsdp_ops.distributed.randomness import draw_seed, own_stream
from mm_fsdp_ops.patches.transformers.hooks import HOOKS
from mm_fsdp_ops.sequence.scope import SCOPE, Scope


def install(editor: Editor) -> None:
    editor.set(HOOKS, (locate("transformers.modeling_utils:PreTrainedModel"), "neftune"), _with_whole_row_noise)


@contextmanager
def _with_whole_row_noise(model: Any, scope: Scope, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if scope.outer is None and scope.boundaries.shard is not None and model.training:
        _wrap_hooks(model)
    yield {}


@torch.compiler.disable
def _wrap_hooks(model: Any) -> None:
    """The wrapper takes the hook's own place, so the trainer's handle still removes it."""
    for embeddings in (x for x in model.modules() if "neftune_noise_alpha" in vars(x)):
        for key, hook in embeddings._forward_hooks.items():
            if getattr(hook, "__name__", "") == "neftune_post_forward_hook":
                embeddings._forward_hooks[key] = _Noise(hook)


class _Noise:
    def __init__(self, hook: Callable[..., Tensor]) -> None:
        self._hook = hook

    @torch.compiler.disable
    def __call__(self, module: Any, inputs: Any, output: Tensor) -> Tensor:
        scope = SCOPE.get()
        if scope is None or scope.boundaries.shard is None or not module.training:
            return self._hook(module, inputs, output)
        alpha = module.neftune_noise_alpha * math.sqrt(output.shape[1] / scope.boundaries.shard.shape[1])
        with own_stream(output.device, int(draw_seed())):
            return self._hook(SimpleNamespace(training=True, neftune_noise_alpha=alpha), inputs, output)
