"""Joins tokenised samples into one packed row, for any causal LM."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.patches.models.media_inputs import media_row, packed_with_media
from mm_fsdp_ops.patches.models.qwen_vl_inputs import rope_index_model, vision_row
from mm_fsdp_ops.patches.models.text_inputs import FILLINGS, first_position_of, text_row, with_fillings
from mm_fsdp_ops.patches.transformers.towers import placeholders_of

Row = dict[str, Tensor]
_TOKEN_AXES = dict.fromkeys(["input_ids", "labels", "token_type_ids", *FILLINGS], 1) | {"position_ids": -1}


def pack_samples(samples: Iterable[Mapping[str, Any]], config: Any) -> dict[str, Any]:
    """Join a tokeniser's or a processor's outputs, one for each sample, into one row.

    No weights are needed, so this can run in a data loader's workers.

    Args:
        samples: Each has `input_ids`, and may have `labels` and an `attention_mask`. Padding is dropped. The labels
            default to the sample's text tokens. A token has no label where `assistant_masks` or `completion_mask` is
            0. `token_type_ids` are kept, and so are `loss_weights`, which are floats like `labels`, and
            `routed_experts`, `[tokens, layers, experts for a token]`. A sample may have images, video and audio, as its
            processor returns them for that sample alone.
        config: The model's config, or the model.

    Returns:
        A batch with `[1, T]` `input_ids`, `labels` and `position_ids`. With no tokens at all, it is one token with no
        label, so that a replica with an empty pack can take its step. For a Qwen vision-language model the positions
        are `[4, 1, T]`, and it has all the samples' pixels and grids. For other models, one object under a name such
        as `pixel_values` holds each sample's media, and only a patched model can read it.

    Raises:
        InputError: If a sample's shapes or placeholders disagree, or it has a further value for each token, which
            would be lost. The message has its index.
        UnsupportedError: If the config is an encoder-decoder's or no config, or a sample has media for which the
            config has no placeholder token.
    """
    config = getattr(config, "config", config)
    if not hasattr(config, "get_text_config") or config.is_encoder_decoder:
        raise UnsupportedError(f"pack_samples got {type(config).__name__}. Pass the config of a causal LM.")
    model = rope_index_model(config)
    if model is None and placeholders_of(config):
        return packed_with_media(_rows(samples, functools.partial(media_row, config=config)), config)
    if model is None:
        row_of = functools.partial(text_row, first=first_position_of(config), config=config)
    else:
        row_of = functools.partial(vision_row, model=model)
    rows = [row for row in _rows(samples, row_of) if row["input_ids"].numel()]
    if len({"token_type_ids" in row for row in rows}) > 1:
        raise InputError("Only some samples have token_type_ids. Give them to all samples, or to none.")
    return _joined(with_fillings(rows) or [row_of({"input_ids": [0]})])


def _rows(samples: Iterable[Mapping[str, Any]], row_of: Callable[[Mapping[str, Any]], Any]) -> list[Any]:
    rows = []
    for index, sample in enumerate(samples):
        try:
            if not hasattr(sample, "items"):
                raise InputError(f"It is a {type(sample).__name__}. Pass a list of dictionaries with input_ids.")
            rows.append(row_of(sample))
        except (InputError, UnsupportedError) as error:
            raise type(error)(f"Sample {index}: {error}") from error
    return rows


def _joined(rows: list[Row]) -> Row:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: torch.cat([row[name] for row in rows if name in row], _TOKEN_AXES.get(name, 0)) for name in names}
