"""Encodes one sample's media with the model's own forward, which is stopped where it calls the language model.

What it was about to hand over has the features, the rotary positions and the groups of tokens that see each other.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import InputError, MMError
from mm_fsdp_ops.patches.transformers.hooks import CACHE_KEYS
from mm_fsdp_ops.patches.transformers.names import is_ours
from mm_fsdp_ops.patches.transformers.refusals import is_for_media_loss, refuse, refuse_media_labels
from mm_fsdp_ops.patches.transformers.towers import language_model_of, media_tokens_of, tower_weights
from mm_fsdp_ops.sequence.media import MEDIA_NAMES
from mm_fsdp_ops.sequence.scope import SCOPE, Boundaries, Scope
from mm_fsdp_ops.sequence.selection import among_zeros

WHOLE_BATCH = "The batch"
"""In place of a sample's name."""
_NOT_FOR_TOWERS = "labels", "position_ids", "cache_position", "use_cache", "logits_to_keep", *CACHE_KEYS
_READ_HERE = "inputs_embeds", "position_ids", "visual_pos_masks", "deepstack_visual_embeds"
_SAME_WITHOUT_MEDIA = "input_ids", "attention_mask", "cache_position", "per_layer_inputs", "type_ids"
"""The ends of the names of a language model's inputs that follow from the tokens alone."""


class Sample(NamedTuple):
    name: str
    start: int
    """Its first token in the flattened batch."""
    inputs: dict[str, Any]
    tokens: np.ndarray
    """Its media tokens, among its own."""


class Layout(NamedTuple):
    """What a sample's media mean for its tokens, beside their features."""

    start: int
    positions: Tensor | None
    """`[axes, tokens]`, if the model has several axes."""
    groups: np.ndarray | None
    """Each token's group, or -1, if the model lets groups see each other."""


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


def sample_of(model: Any, scope: Scope, name: str, start: int, given: dict[str, Any], ids: np.ndarray) -> Sample:
    """`given` has a sample's inputs, among other things, and `ids` its tokens."""
    inputs = {}
    for key, value in given.items():
        if key in _NOT_FOR_TOWERS or value is None:
            continue
        # A decorator may rename a keyword that the forward does not list, so `_Watcher` tells whether it is read.
        is_for_the_head = has_tensors(value) and key in scope.outermost.parameters and not key.endswith("type_ids")
        is_an_input = _has_pixels_or_sound(value) or is_for_the_head
        is_an_input = is_an_input or is_for_media_loss(scope.outermost, key)
        if key in scope.parameters or (is_an_input and (name != WHOLE_BATCH or MEDIA_NAMES.search(key))):
            inputs[key] = value
    return Sample(name, start, inputs, np.flatnonzero(np.isin(ids, media_tokens_of(model.config))))


def encode_sample(model: Any, scope: Scope, sample: Sample) -> tuple[Tensor, Layout]:
    """The features are `[media tokens, levels, hidden]`."""
    _refuse_inputs_that_need_media(scope, sample)
    own_scope, handed = _until_language_model(model, scope, sample)
    for name, value in handed.items():
        is_known = name in _READ_HERE or name.endswith(_SAME_WITHOUT_MEDIA)
        if not is_known and has_tensors(value):
            refuse(scope, f"gives its language model {name}, which cannot be shared out")
    has_dense_mask = any(getattr(mask, "ndim", 0) == 4 for mask in tree_leaves(handed.get("attention_mask")))
    if has_dense_mask and is_ours(model.config.get_text_config()._attn_implementation):
        refuse(scope, "lays a pattern of its own over the attention mask")
    embeds = handed.get("inputs_embeds")
    if embeds is None or embeds.shape[:2] != sample.inputs["input_ids"].shape:
        refuse(scope, "does not put its media in the place of tokens")

    levels = [embeds.flatten(0, 1)]
    for level in handed.get("deepstack_visual_embeds") or ():
        places = handed["visual_pos_masks"].flatten().nonzero()[:, 0]
        levels.append(among_zeros(level.to(embeds.dtype), places, len(levels[0])))
    index = sent_to(embeds.device, sample.tokens)
    features = torch.stack([level.index_select(0, index) for level in levels], 1)

    positions = handed.get("position_ids")
    axes = positions.flatten(1).cpu() if positions is not None and positions.dim() == 3 else None
    return features, Layout(sample.start, axes, own_scope.groups)


def _refuse_inputs_that_need_media(scope: Scope, sample: Sample) -> None:
    """The real forward runs with no media, so it would skip in silence what it reads only together with them."""
    refuse_media_labels(scope.outermost, sample.inputs)
    record, shape = scope.outermost.record, sample.inputs["input_ids"].shape
    tensors = {name: value for name, value in sample.inputs.items() if isinstance(value, Tensor)}
    per_token = {name for name, tensor in tensors.items() if tensor.shape[:2] == shape}
    if record is not None and sample.name != WHOLE_BATCH:  # A pack's switches reach each sample, but not its tensors.
        per_token |= record.options - sample.inputs.keys()
    for name in sorted(per_token & scope.parameters.keys()):
        if not (name.endswith(_SAME_WITHOUT_MEDIA) or MEDIA_NAMES.search(name)):
            refuse(scope, f"may read {name} together with its media, which are encoded apart", f"Leave out {name}.")


def _until_language_model(model: Any, scope: Scope, sample: Sample) -> tuple[Scope, dict[str, Any]]:
    handed: dict[str, Any] = {}
    table, own_scope = model.get_input_embeddings().weight, Scope(scope.model, Boundaries(), outer=scope)
    has_one_dtype = all(weight.dtype == table.dtype for weight in tower_weights(model))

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
    watcher = _Watcher({key: inputs[key] for key in sample.inputs if key not in scope.parameters})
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


def has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def _has_pixels_or_sound(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim() for leaf in tree_leaves(value))
