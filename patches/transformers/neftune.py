"""NEFTune scales its noise by the length of a row. On a shard, it must still be the whole row's."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.distributed.randomness import draw_seed, own_stream
from mm_fsdp_ops.patches.transformers.hooks import add_step
from mm_fsdp_ops.sequence.scope import SCOPE, Scope


def install(editor: Editor) -> None:
    add_step(editor, "neftune", _wrap_noise_hooks)


def _wrap_noise_hooks(model: Any, scope: Scope, arguments: dict[str, Any]) -> None:
    """The wrapper takes the hook's own place, so the trainer's handle still removes it."""
    if scope.outer is not None or scope.boundaries.shard is None or not model.training:
        return
    for embeddings in [module for module in model.modules() if "neftune_noise_alpha" in vars(module)]:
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
