"""Media for any of transformers' models that merges them into a decoder's sequence. No family's layout is known here.

Each sample is an item for `media.py` to share out, and `one_sample.py` encodes it.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from transformers import masking_utils

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.patching import Editor, names_used_by
from mm_fsdp_ops.patches.models.media import Batch, Item, Ranks, require_compared_media, with_levels, with_shared_towers
from mm_fsdp_ops.patches.models.one_sample import WHOLE_BATCH, Layout, Sample, encode_sample, has_tensors, sample_of
from mm_fsdp_ops.patches.models.unused_weights import Anchor
from mm_fsdp_ops.patches.transformers.hooks import HOOKS, VISION, add_hook, hooks_of, on_model_classes, shard_of
from mm_fsdp_ops.patches.transformers.refusals import lacks_media_positions, refuse, refuse_media_positions
from mm_fsdp_ops.patches.transformers.structure import media_in
from mm_fsdp_ops.patches.transformers.towers import (
    host_in,
    tower_modules,
    tower_weights,
)
from mm_fsdp_ops.sequence.cpu_copies import values_on_cpu
from mm_fsdp_ops.sequence.documents import tokens_of
from mm_fsdp_ops.sequence.media import HostPixels, PackedMedia
from mm_fsdp_ops.sequence.scope import Scope

_MERGING = {"get_image_features", "get_video_features", "get_audio_features", "masked_scatter"}
"""A host's forward calls one of these."""


def install(editor: Editor, skipped_families: Collection[str]) -> None:
    def look_at(model_class: Any) -> None:
        module = model_class.__module__
        if not module.startswith("transformers.models.") or module.split(".")[2] in skipped_families:
            return
        if (model_class, VISION) in HOOKS or _MERGING.isdisjoint(names_used_by(model_class.forward)):
            return
        pixels = inspect.signature(model_class.forward).parameters.get("pixel_values")
        if pixels is None or pixels.default is None:  # BLIP-2 cannot run without them.
            editor.set(HOOKS, (model_class, VISION), _with_any_tower, watched=False)  # A family may have its own.

    add_hook(editor, "pixels", _with_pixels_as_tensors)
    on_model_classes(editor, look_at)


@torch.compiler.disable
def _with_pixels_as_tensors(model: Any, scope: Scope, arguments: dict[str, Any]) -> AbstractContextManager[Any]:
    """They stay on the host only for a family that splits them by frames."""
    pixels = {name: value.tensor for name, value in arguments.items() if isinstance(value, HostPixels)}
    host, tokens = host_in(model) if pixels else None, tokens_of(arguments)
    if tokens is not None and (host is None or hooks_of(host)[VISION] is _with_any_tower):
        pixels = {name: sent_to(tokens.device, tensor) for name, tensor in pixels.items()}
    return nullcontext(pixels)


def modules_called_unevenly(model: nn.Module) -> set[nn.Module]:
    """Each rank calls these once for each sample that it encodes, so FSDP2 must not gather them on their own."""
    host = host_in(model)
    if host is None or hooks_of(host)[VISION] is not _with_any_tower:
        return set()
    return _called_for_each_sample(host)


def _called_for_each_sample(host: Any) -> set[nn.Module]:
    embeddings = (module for module in host.modules() if isinstance(module, nn.Embedding))
    return {*tower_modules(host), *embeddings, *host.get_input_embeddings().modules()}


def _with_any_tower(model: Any, scope: Scope, arguments: dict[str, Any]) -> AbstractContextManager[Any]:
    return with_shared_towers(model, scope, arguments, _Samples(model, scope, arguments))


class _Report(NamedTuple):
    """What the ranks must know of each other's results."""

    levels: int
    needs_gradient: bool
    used_weights: frozenset[int]


class _Samples:
    def __init__(self, model: Any, scope: Scope, arguments: dict[str, Any]) -> None:
        self._model, self._scope, self._arguments = model, scope, arguments
        self._layouts: list[Layout] = []
        self._batch = Batch()

    def read(self) -> Batch:
        """Media from `pack_samples` give an item for each sample. Any others are one item, with the whole batch."""
        scope, shard = self._scope, self._scope.boundaries.shard
        whole = self._arguments | (shard.whole_batch if shard else {})
        names = sorted(shard.media if shard else media_in(whole, scope.shape))
        if not names or scope.sliced:
            return Batch(shard)
        packed = next((whole[name] for name in names if isinstance(whole[name], PackedMedia)), None)
        stock_serves = packed is None and shard is None
        if stock_serves and lacks_media_positions(self._model, scope, self._arguments):
            refuse_media_positions(scope)
        if whole.get("input_ids") is None or scope.dense_mask:
            if stock_serves:
                return Batch(None, (), names, needs_stock=True)
            raise UnsupportedError(f"{scope.model} finds its placeholders in input_ids. Pass those, and no 4-D mask.")

        drops_blocks = "token_type_ids" in scope.parameters and not hasattr(masking_utils, "blockwise_overlay")
        if drops_blocks and not stock_serves:
            refuse(scope, "drops its image blocks in this release of transformers", "Install a newer one.")

        ids = values_on_cpu(whole["input_ids"]).ravel()
        if packed is None:
            samples = [sample_of(self._model, scope, WHOLE_BATCH, 0, whole, ids)]
        else:
            switches = {name: value for name, value in whole.items() if name not in names and not has_tensors(value)}
            samples = []
            for number, start, inputs in packed.samples:
                own_ids = inputs["input_ids"].flatten().numpy()
                if not np.array_equal(ids[start:][: len(own_ids)], own_ids):
                    raise InputError(f"Sample {number} is no longer where pack_samples put it. Do not edit input_ids.")
                samples.append(sample_of(self._model, scope, f"Sample {number}", start, switches | inputs, own_ids))
        items = [Item(sample, sample.start + sample.tokens) for sample in samples]
        self._batch = Batch(shard_of(scope, self._arguments), items, names, stock_serves)
        if shard is not None:
            require_compared_media(shard, items)
        return self._batch

    def encode(self, inputs: list[Sample], ranks: Ranks, readers: list[list[int]], device: torch.device) -> Tensor:
        if any(name.endswith("_loss_mask") for name in self._scope.outermost.parameters):
            refuse(self._scope, "computes a loss from its media, after the language model")
        weights = tower_weights(self._model)
        if ranks.group and ranks.group.size() > 1:
            self._require_local_towers(weights)
        anchor, rows, layouts = Anchor(weights), [], []

        def encode_all() -> _Report:
            for sample in inputs:
                features, layout = encode_sample(self._model, self._scope, sample)
                rows.append(features)
                layouts.append(layout)
            levels = max((features.shape[1] for features in rows), default=1)
            return _Report(levels, any(features.requires_grad for features in rows), anchor.used_by(rows))

        reports = ranks.agree(encode_all)
        for_each_rank: list[list[Layout]] = [[] for _ in reports]
        for layout, members in zip(layouts, readers, strict=True):
            for rank in members:
                for_each_rank[rank].append(layout)
        self._layouts = [layout for parcel in ranks.send(for_each_rank) for layout in parcel]

        table, levels = self._model.get_input_embeddings().weight, max(report.levels for report in reports)
        # A rank with no item must take part in the backward pass too.
        nothing = anchor.keeping(frozenset().union(*(report.used_weights for report in reports)), table)
        if not nothing.requires_grad:
            nothing.requires_grad_(any(report.needs_gradient for report in reports))
        hidden = self._model.config.get_text_config().hidden_size
        return torch.cat([nothing.view(0, levels, hidden), *(with_levels(x.to(table.dtype), levels) for x in rows)])

    def _require_local_towers(self, weights: list[Any]) -> None:
        called = _called_for_each_sample(self._model) - {self._model}
        is_gathered = any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in called)
        if is_gathered or any(hasattr(weight, "ds_id") for weight in weights):
            cause, remedy = "FSDP or DeepSpeed gathers parts of them in each call", "Shard it with parallelize_model."
        elif any(isinstance(module, nn.SyncBatchNorm) and module.training for module in called):
            cause, remedy = "they have a SyncBatchNorm", "Keep the plain BatchNorm, or put the tower in eval mode."
        elif any(isinstance(weight, DTensor) and weight.requires_grad for weight in weights):
            cause = "they train weights of another dtype than the rest"
            remedy = "Freeze those, load the model in fp32, or pass autocast_adapter_dtype=False to PEFT."
        else:
            return
        raise UnsupportedError(
            f"Each rank would call the towers of {self._scope.model} a different number of times, but {cause}. {remedy}"
        )

    def language_model_arguments(self) -> dict[str, Any]:
        scope, shard, layouts = self._scope, self._batch.shard, self._layouts
        if shard is None:
            return {}
        tokens, own = shard.shape[0] * shard.shape[1], shard.own_tokens if shard.is_one_row else slice(None)
        if not self._batch.stock_serves:
            scope.groups = np.full(tokens, -1)
            for start, _, groups in layouts:
                if groups is not None:  # Its first token sets its groups apart from other samples'.
                    scope.groups[start:][: len(groups)] = np.where(groups < 0, -1, start + groups)

        given = scope.boundaries.positions
        axes = [layout for layout in layouts if layout.positions is not None]
        if not axes or (given is not None and (given.dim() == 3 or self._batch.stock_serves)):
            return {}
        is_packed = len(shard.plan.lengths) > shard.shape[0]
        if is_packed and self._batch.items[0].inputs.name == WHOLE_BATCH:
            refuse_media_positions(scope)
        assert axes[0].positions is not None
        positions = axes[0].positions.new_zeros(len(axes[0].positions), tokens)
        in_document = np.arange(len(shard.real)) - np.repeat(shard.offsets[:-1], shard.lengths)
        positions[:, shard.real] = torch.from_numpy(in_document).to(positions.dtype)
        for start, of_sample, _ in axes:
            assert of_sample is not None
            positions[:, start : start + of_sample.shape[1]] = of_sample

        local = self._arguments["input_ids"]
        changes = {"position_ids": sent_to(local.device, positions[:, own].reshape(-1, *local.shape[:2]))}
        if shard.is_one_row:
            return changes
        # Such positions do not show where documents end.
        starts = shard.real[shard.offsets[1:-1]] if is_packed else np.arange(1, shard.shape[0]) * shard.shape[1]
        offsets = [0, *starts.tolist(), tokens]
        return changes | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
