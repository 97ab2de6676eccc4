"""What a vision tower costs for each placeholder token, from its pass over one made-up image on fake tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from mm_fsdp_ops.bench.fit import fakes
from mm_fsdp_ops.bench.fit.memory import ACTIVATIONS, Memory
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.patches.models.trial_media import features_of, trial_samples
from mm_fsdp_ops.patches.transformers import checkpointing
from mm_fsdp_ops.patches.transformers.pretrained import Checkpoint
from mm_fsdp_ops.patches.transformers.towers import host_in, placeholders_of


class Tower(NamedTuple):
    kept_bytes: float = 0
    """From the forward pass until the very end of the backward pass, in bf16."""
    forward_flops: float = 0
    """Of its linear layers. Its attention depends on the size of an image, and is left out."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, recomputed: bool) -> Tower:
        """Call this inside `fakes.patched`."""
        model, memory = checkpoint.on_meta(dtype=torch.bfloat16).train(), Memory()
        host = host_in(model)
        if host is None:
            raise InputError(f"{type(model).__name__} merges no images into its tokens. Leave out --image-tokens.")
        if recomputed:
            checkpointing.enable(model)
        flops = []

        def count(layer: Any, inputs: Any, output: Any) -> None:
            flops.append(2 * layer.in_features * output.numel())

        with fakes.faking(memory):
            fakes.make_fake(model)
            with torch.no_grad():
                sample = next(trial_samples(host, "image"), None)
            if sample is None:
                raise UnsupportedError(
                    f"The tower of {checkpoint.name} does not run on a made-up image of fake tensors. Leave out "
                    "--image-tokens, and give it room with --spare."
                )
            for module in host.modules():
                if isinstance(module, nn.Linear):
                    module.register_forward_hook(count)
            before = memory.bytes[ACTIVATIONS]
            features = features_of(host, "image", sample)
            kept = memory.bytes[ACTIVATIONS] - before
            del features
        tokens = int((sample["input_ids"] == placeholders_of(host.config)["image"]).sum())
        return cls(kept / tokens, sum(flops) / tokens)
