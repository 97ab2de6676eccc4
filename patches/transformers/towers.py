"""The parts of a model that merges images, video or audio into the sequence of a language model.

A tower encodes one kind of media. A host is the model that owns the towers and the language model, and puts the towers'
features in the place of placeholder tokens.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from mm_fsdp_ops.patches.transformers.hooks import VISION, hooks_of
from mm_fsdp_ops.patches.transformers.structure import submodels

_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")
_MEDIA_TOKEN = re.compile(r".*(image|video|audio|vision|visual|speech).*_token_(ids?|index)")


def _settings_of(config: Any) -> dict[str, Any]:
    """A config may give a token its usual name only as an alias, or list it in the vocabulary of an image codebook."""
    own = vars(config)
    aliases = {alias: own.get(name) for alias, name in config.attribute_map.items()}
    vocabulary = own.get("vocabulary_map") or {}
    return {"image_token_id": vocabulary.get("<image>")} | aliases | own


def placeholders_of(config: Any) -> dict[str, int]:
    """The placeholder token for each of `image`, `video` and `audio` that the config has."""
    found = ((_PLACEHOLDER.fullmatch(name), token) for name, token in _settings_of(config).items())
    return {match[1]: token for match, token in found if match and isinstance(token, int)}


def media_tokens_of(config: Any) -> list[int]:
    """The placeholders, and the markers round them, which some hosts replace too."""
    settings = _settings_of(config)
    values = (value for name, value in settings.items() if _MEDIA_TOKEN.fullmatch(name) and value is not None)
    return [token for value in values for token in (value if isinstance(value, list | tuple) else [value])]


def language_model_of(model: Any) -> Any:
    """None unless the model is a host that we serve."""
    if VISION not in hooks_of(model) or model.config.is_encoder_decoder or not placeholders_of(model.config):
        return None
    text_config = model.config.get_text_config()
    parts = (part for part in model.children() if isinstance(part, PreTrainedModel))
    return next((part for part in parts if type(part.config) is type(text_config)), None)


def host_in(model: nn.Module) -> Any:
    return next((part for part in submodels(model) if language_model_of(part) is not None), None)


def tower_modules(host: Any) -> Iterator[nn.Module]:
    """The host itself, and all its modules outside the language model."""
    language_model = language_model_of(host)
    yield host
    for child in host.children():
        if child is not language_model:
            yield from child.modules()


def tower_weights(host: Any) -> list[nn.Parameter]:
    """In the same order on every rank."""
    return list(dict.fromkeys(weight for module in tower_modules(host) for weight in module.parameters(recurse=False)))
