"""What in a model makes a packed or sharded batch inexact, whatever its attention does."""

from __future__ import annotations

import inspect
import re
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.patches.transformers.hooks import CACHE_KEYS, RECURRENCE, VISION, hooks_of, tokens_of
from mm_fsdp_ops.patches.transformers.names import is_ours, is_presharded
from mm_fsdp_ops.patches.transformers.structure import submodels
from mm_fsdp_ops.sequence.scope import Scope

_MIXER_NAMES = re.compile("Mamba|Recurrent|Rglru|DeltaNet|Lightning|LinearAttention|Conv1d|ShortConv|Indexer|N[Gg]ram")
_mixers: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()
_CROSS_ATTENTION = "cross attention, which cannot tell whose encoder states are whose"
_UNSHARDED = "Train it without context parallelism."


def check_shardable(model: nn.Module) -> None:
    """The part of `check_batch` that needs no batch."""
    for submodel in submodels(model):
        if "input_ids" in inspect.signature(submodel.forward).parameters and (mixer := _unhandled_mixer(submodel)):
            _refuse_sharding(type(submodel).__name__, f"has {mixer}", _UNSHARDED)


@torch.compiler.disable
def check_batch(model: Any, scope: Scope, arguments: dict[str, Any], parameters: set[str]) -> None:
    """Raise if the model cannot take this batch. The ranks of a group all raise, or none does."""
    tokens = tokens_of(arguments)
    if tokens is None:
        return
    name = model.config._attn_implementation
    # A family's hooks need the plan, which a caller that shards for itself does not give.
    mixer = _token_mixer(model) if scope.boundaries.shard is None and is_presharded(name) else _unhandled_mixer(model)
    obstacle = _CROSS_ATTENTION if arguments.get("encoder_hidden_states") is not None else mixer
    if scope.boundaries.shard is not None or is_presharded(name):
        if obstacle:
            _refuse_sharding(scope.model, f"has {obstacle}", _UNSHARDED)
        if scope.boundaries.positions is None:
            _refuse_sharding(scope.model, "would count positions from each shard's start", "Pass global position_ids.")
        for problem, remedy in _sharding_problems(model, scope, arguments, parameters):
            _refuse_sharding(scope.model, problem, remedy)
        _check_first_position(model, scope, len(tokens))
    elif is_ours(name):
        if "position_ids" not in parameters and len(list(submodels(model))) == 1:
            obstacle = obstacle or "no position_ids argument, and counts positions from the start of the row"
        if obstacle and scope.is_packed(len(tokens)):
            raise UnsupportedError(
                f"{scope.model} cannot take packed rows, because it has {obstacle}. Pass one document in each row."
            )
        _check_first_position(model, scope, len(tokens))


def _check_first_position(model: Any, scope: Scope, rows: int) -> None:
    """RoBERTa and its kin keep their lowest positions for padding, and collators count from 0."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is None or scope.boundaries.positions is None:
        return
    shard, first = scope.boundaries.shard, model.embeddings.position_embeddings.padding_idx + 1
    if shard.positions.start < first if shard else scope.is_packed(rows) and scope.boundaries.positions.min() < first:
        raise InputError(f"{scope.model} counts positions from {first}. Pass position_ids that restart at {first}.")


def check_result(scope: Scope) -> None:
    if scope.boundaries.shard is not None and not scope.attended_across_ranks:
        _refuse_sharding(scope.model, "never called the patched attention", "Load it with flash_attention_2.")


def _refuse_sharding(model: str, problem: str, remedy: str) -> NoReturn:
    raise UnsupportedError(f"{model} cannot run on a sharded sequence, because it {problem}. {remedy}")


def _sharding_problems(
    model: Any, scope: Scope, arguments: dict[str, Any], names: set[str]
) -> Iterator[tuple[str, str]]:
    config, shard = model.config.get_text_config(), scope.boundaries.shard
    if not is_ours(config._attn_implementation):
        yield f"runs {config._attn_implementation} attention", "Load it with attn_implementation='flash_attention_2'."
    if "position_ids" not in names or model.config.is_encoder_decoder or getattr(config, "alibi", False):
        yield "derives positions from the length of its input", _UNSHARDED
    if getattr(config, "attn_temperature_tuning", False):
        yield "scales its queries by their index in the shard", _UNSHARDED
    balancing = arguments.get("output_router_logits")
    if getattr(config, "output_router_logits", False) if balancing is None else balancing:
        remedy = "Set output_router_logits=False, or in TRL router_aux_loss_coef=0."
        yield "adds a load-balancing loss, which is not a sum over tokens", remedy
    if shard is None:
        return
    if any(arguments.get(name) is not None for name in CACHE_KEYS):
        yield "was given a KV cache", "Generate from an unsharded batch."
    if any(VISION in hooks_of(submodel) for submodel in submodels(model)):
        scope.outermost.handles_media = True
    unseen = shard.media and not scope.outermost.handles_media
    if unseen or any(
        name.startswith(("pixel_values", "input_features")) and x is not None for name, x in arguments.items()
    ):
        yield "merges images or audio into the whole sequence", _UNSHARDED
    for kind, limit in _length_dependent_ropes(config):
        if shard.positions.stop > limit:
            yield (
                f"uses {kind} RoPE, which past {limit} positions rescales by the highest position that a rank holds",
                "Use a fixed scaling such as yarn, or shorter documents.",
            )


def _length_dependent_ropes(config: Any) -> Iterator[tuple[str, int]]:
    settings = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for rope in settings, *(value for value in settings.values() if isinstance(value, dict)):
        kind = rope.get("rope_type") or rope.get("type") or ""
        original = rope.get("original_max_position_embeddings") or getattr(
            config, "original_max_position_embeddings", 0
        )
        if kind == "longrope" or "dynamic" in kind:
            yield kind, original if kind == "longrope" and original else config.max_position_embeddings


def _unhandled_mixer(model: nn.Module) -> str | None:
    return None if RECURRENCE in hooks_of(model) else _token_mixer(model)


def _token_mixer(model: nn.Module) -> str | None:
    if model not in _mixers:
        _mixers[model] = next(_token_mixers(model, ""), None)
    return _mixers[model]


def _token_mixers(parent: nn.Module, path: str) -> Iterator[str]:
    for name, module in parent.named_children():
        if isinstance(module, PreTrainedModel):  # It gets a check of its own, and a tower may convolve all it likes.
            continue
        if _MIXER_NAMES.search(type(module).__name__) or isinstance(module, nn.RNNBase):
            yield f"a layer that mixes tokens outside attention: {path}{name} ({type(module).__name__})"
        else:
            yield from _token_mixers(module, f"{path}{name}.")
