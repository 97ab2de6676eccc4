"""Media for any of transformers' models that merges them into a decoder's sequence. No family's layout is known here.

A sample is encoded by the model's own forward, on that sample alone, stopped where it calls the language model.
What it was about to hand over has the features, the rotary positions and the groups of tokens that see each other.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import masking_utils

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import InputError, MMError, UnsupportedError
from mm_fsdp_ops.core.patching import Editor, names_used_by
from mm_fsdp_ops.patches.models.media import Batch, Item, Ranks, with_levels, with_shared_towers
from mm_fsdp_ops.patches.models.unused_weights import Anchor
from mm_fsdp_ops.patches.transformers.hooks import CACHE_KEYS, HOOKS, VISION, hooks_of, on_model_classes, shard_of
from mm_fsdp_ops.patches.transformers.names import is_ours
from mm_fsdp_ops.patches.transformers.refusals import lacks_media_positions, refuse, refuse_media_positions
from mm_fsdp_ops.patches.transformers.structure import media_in
from mm_fsdp_ops.patches.transformers.towers import host_in, language_model_of, media_tokens_of, tower_modules
from mm_fsdp_ops.sequence.cpu_copies import values_on_cpu
from mm_fsdp_ops.sequence.media import MEDIA_NAMES, PackedMedia
from mm_fsdp_ops.sequence.scope import SCOPE, Boundaries, Scope
from mm_fsdp_ops.sequence.selection import among_zeros

WHOLE_BATCH = "The batch"
"""In place of a sample's name."""
_MERGING = {"get_image_features", "get_video_features", "get_audio_features", "masked_scatter"}
"""A host's forward calls one of these."""
_NOT_FOR_TOWERS = "labels", "position_ids", "cache_position", "use_cache", "logits_to_keep", *CACHE_KEYS
_READ_HERE = "inputs_embeds", "position_ids", "visual_pos_masks", "deepstack_visual_embeds"
_SAME_WITHOUT_MEDIA = "input_ids", "attention_mask", "cache_position", "per_layer_inputs", "type_ids"
"""The ends of the names of a language model's inputs that follow from the tokens alone."""


def install(editor: Editor, skipped_families: Collection[str]) -> None:
    def look_at(model_class: Any) -> None:
        module = model_class.__module__
        if not module.startswith("transformers.models.") or module.split(".")[2] in skipped_families:
            return
        if (model_class, VISION) in HOOKS or _MERGING.isdisjoint(names_used_by(model_class.forward)):
            return
        pixels = inspect.signature(model_class.forward).parameters.get("pixel_values")
        if pixels is None or pixels.default is None:  # BLIP-2 cannot run without them.
            editor.set(HOOKS, (model_class, VISION), _with_any_tower)

    on_model_classes(editor, look_at)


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


class _Sample(NamedTuple):
    name: str
    start: int
    """Its first token in the flattened batch."""
    inputs: dict[str, Any]
    tokens: np.ndarray
    """Its media tokens, among its own."""


class _Layout(NamedTuple):
    """What a sample's media mean for its tokens, beside their features."""

    start: int
    positions: Tensor | None
    """`[axes, tokens]`, if the model has several axes."""
    groups: np.ndarray | None
    """Each token's group, or -1, if the model lets groups see each other."""


class _Report(NamedTuple):
    """What the ranks must know of each other's results."""

    levels: int
    needs_gradient: bool
    used_weights: frozenset[int]


class _Stop(Exception):
    """Ends a forward pass where it calls the language model."""


class _Watcher(TorchFunctionMode):
    """Finds what a stock forward would drop in silence: an input, or features for which there is no placeholder."""

    def __init__(self, doubtful: dict[str, Any]) -> None:
        super().__init__()
        self.unread = {id(leaf): name for name, value in doubtful.items() for leaf in tree_leaves(value)}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)) if self.unread else ():
            self.unread.pop(id(leaf), None)
        if function is Tensor.masked_scatter and len(args) == 3 and args[0].dim() == 3:
            embeds, mask, features = args
            placeholders, rows = int(mask.expand_as(embeds)[..., 0].sum()), features.numel() // embeds.shape[-1]
            if placeholders != rows:
                raise ValueError(f"There are {placeholders} placeholders for {rows} features.")
        return function(*args, **kwargs or {})


class _Samples:
    def __init__(self, model: Any, scope: Scope, arguments: dict[str, Any]) -> None:
        self._model, self._scope, self._arguments = model, scope, arguments
        self._layouts: list[_Layout] = []
        self._batch = Batch()

    @functools.cached_property
    def _weights(self) -> list[Tensor]:
        modules = tower_modules(self._model)
        return list(dict.fromkeys(weight for module in modules for weight in module.parameters(recurse=False)))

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

        if (
            not stock_serves
            and "token_type_ids" in scope.parameters
            and not hasattr(masking_utils, "blockwise_overlay")
        ):
            refuse(scope, "drops its image blocks in this release of transformers", "Install a newer one.")

        ids = values_on_cpu(whole["input_ids"]).ravel()
        if packed is None:
            samples = [self._sample(WHOLE_BATCH, 0, whole, ids)]
        else:
            switches = {name: value for name, value in whole.items() if name not in names and not _has_tensors(value)}
            samples = []
            for number, start, inputs in packed.samples:
                own_ids = inputs["input_ids"].flatten().numpy()
                if not np.array_equal(ids[start:][: len(own_ids)], own_ids):
                    raise InputError(f"Sample {number} is no longer where pack_samples put it. Do not edit input_ids.")
                samples.append(self._sample(f"Sample {number}", start, switches | inputs, own_ids))
        items = [Item(sample, sample.start + sample.tokens) for sample in samples]
        self._batch = Batch(shard_of(scope, self._arguments), items, names, stock_serves)
        return self._batch

    def _sample(self, name: str, start: int, given: dict[str, Any], ids: np.ndarray) -> _Sample:
        inputs = {}
        for key, value in given.items():
            if key in _NOT_FOR_TOWERS or value is None:
                continue
            # A decorator may rename a keyword that the forward does not list, so `_Watcher` tells whether it is read.
            is_an_input = _has_pixels_or_sound(value) or (
                _has_tensors(value) and key in self._scope.outermost.parameters
            )
            if key in self._scope.parameters or (is_an_input and (name != WHOLE_BATCH or MEDIA_NAMES.search(key))):
                inputs[key] = value
        return _Sample(name, start, inputs, np.flatnonzero(np.isin(ids, media_tokens_of(self._model.config))))

    def encode(self, inputs: list[_Sample], ranks: Ranks, readers: list[list[int]], device: torch.device) -> Tensor:
        if any(name.endswith("_loss_mask") for name in self._scope.outermost.parameters):
            refuse(self._scope, "computes a loss from its media, after the language model")
        weights = self._weights
        if ranks.group and ranks.group.size() > 1:
            self._require_local_towers(weights)
        anchor, rows, layouts = Anchor(weights), [], []

        def encode_all() -> _Report:
            for sample in inputs:
                features, layout = self._encode(sample)
                rows.append(features)
                layouts.append(layout)
            levels = max((features.shape[1] for features in rows), default=1)
            return _Report(levels, any(features.requires_grad for features in rows), anchor.used_by(rows))

        reports = ranks.agree(encode_all)
        for_each_rank: list[list[_Layout]] = [[] for _ in reports]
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

    def _encode(self, sample: _Sample) -> tuple[Tensor, _Layout]:
        own_scope, handed = self._until_language_model(sample)
        for name, value in handed.items():
            is_known = name in _READ_HERE or name.endswith(_SAME_WITHOUT_MEDIA)
            if not is_known and _has_tensors(value):
                refuse(self._scope, f"gives its language model {name}, which cannot be shared out")
        has_dense_mask = any(getattr(mask, "ndim", 0) == 4 for mask in tree_leaves(handed.get("attention_mask")))
        if has_dense_mask and is_ours(self._model.config.get_text_config()._attn_implementation):
            refuse(self._scope, "lays a pattern of its own over the attention mask")
        embeds = handed.get("inputs_embeds")
        if embeds is None or embeds.shape[:2] != sample.inputs["input_ids"].shape:
            refuse(self._scope, "does not put its media in the place of tokens")

        levels = [embeds.flatten(0, 1)]
        for level in handed.get("deepstack_visual_embeds") or ():
            places = handed["visual_pos_masks"].flatten().nonzero()[:, 0]
            levels.append(among_zeros(level.to(embeds.dtype), places, len(levels[0])))
        index = sent_to(embeds.device, sample.tokens)
        features = torch.stack([level.index_select(0, index) for level in levels], 1)

        positions = handed.get("position_ids")
        axes = positions.flatten(1).cpu() if positions is not None and positions.dim() == 3 else None
        return features, _Layout(sample.start, axes, own_scope.groups)

    def _until_language_model(self, sample: _Sample) -> tuple[Scope, dict[str, Any]]:
        model, scope, handed = self._model, self._scope, {}
        table, own_scope = model.get_input_embeddings().weight, Scope(scope.model, Boundaries(), outer=scope)
        has_one_dtype = all(weight.dtype == table.dtype for weight in self._weights)

        def placed(tensor: Tensor) -> Tensor:
            """FSDP2 casts a model's inputs in the same way. A list of numbers, such as seconds, keeps its precision."""
            moved = sent_to(table.device, tensor)
            return moved.to(table.dtype) if has_one_dtype and tensor.is_floating_point() and tensor.dim() > 1 else moved

        def stop(language_model: Any, args: Any, kwargs: dict[str, Any]) -> None:
            if SCOPE.get() is own_scope:
                handed.update(kwargs)
                raise _Stop

        inputs = tree_map_only(Tensor, placed, sample.inputs)
        inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))  # Some find no positions without it.
        hook = language_model_of(model).register_forward_pre_hook(stop, with_kwargs=True, prepend=True)
        assert scope.forward is not None
        own_scope.encodes_media = True
        watcher = _Watcher({key: value for key, value in inputs.items() if key not in scope.parameters})
        try:
            with hook, own_scope.entered(), watcher, suppress(_Stop):
                scope.forward(model, **inputs, use_cache=False)
        except (MMError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise InputError(
                f"{sample.name}: {scope.model} cannot merge its media into its tokens. Pass all that the processor "
                f"made, and do not truncate it. The model says: {error!r:.300}"
            ) from error
        for key in watcher.unread.values():
            raise InputError(f"{sample.name} has {key}, which {scope.model} does not take. Remove it.")
        return own_scope, handed

    def language_model_arguments(self) -> dict[str, Any]:
        scope, shard, layouts = self._scope, self._batch.shard, self._layouts
        if shard is None:
            return {}
        tokens, own = shard.shape[0] * shard.shape[1], shard.own_tokens if shard.state else slice(None)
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
        in_document = np.arange(len(shard.kept)) - np.repeat(shard.plan.offsets[:-1], shard.plan.lengths)
        positions[:, shard.kept] = torch.from_numpy(in_document).to(positions.dtype)
        for start, of_sample, _ in axes:
            assert of_sample is not None
            positions[:, start : start + of_sample.shape[1]] = of_sample

        local = self._arguments["input_ids"]
        changes = {"position_ids": sent_to(local.device, positions[:, own].reshape(-1, *local.shape[:2]))}
        if shard.state is not None:
            return changes
        # Such positions do not show where documents end.
        starts = shard.kept[shard.plan.offsets[1:-1]] if is_packed else np.arange(1, shard.shape[0]) * shard.shape[1]
        offsets = [0, *starts.tolist(), tokens]
        return changes | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def _has_pixels_or_sound(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim() for leaf in tree_leaves(value))
