"""What in a model makes a packed or sharded batch inexact, whatever its attention does."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.patches.transformers import keywords, mixers, sparse, stock_attention
from mm_fsdp_ops.patches.transformers.hooks import CACHE_KEYS, RECURRENCE, add_step, hooks_of
from mm_fsdp_ops.patches.transformers.names import is_ours
from mm_fsdp_ops.patches.transformers.structure import balances, is_stock, media_in, own_modules, submodels
from mm_fsdp_ops.patches.transformers.support import remedy_for_stock_attention
from mm_fsdp_ops.patches.transformers.towers import host_in, language_model_of
from mm_fsdp_ops.sequence import recent_shards
from mm_fsdp_ops.sequence.cpu_copies import cpu_copies, values_of, values_on_cpu
from mm_fsdp_ops.sequence.documents import has_boundaries, tokens_of
from mm_fsdp_ops.sequence.media import PackedMedia
from mm_fsdp_ops.sequence.record import RECORD_KEY, record_of, shard_in
from mm_fsdp_ops.sequence.scope import Scope

_BESIDE_MIXERS = re.compile("Rglru|DeltaNet|Lightning|Conv1d|ShortConv|Indexer|V4.*Compressor|N[Gg]ram")
"""What is still refused in a model whose mixers are hooked. Its other classes may be named after those mixers."""
_MIXER_NAMES = re.compile(f"Mamba|Recurrent|LinearAttention|{_BESIDE_MIXERS.pattern}")
_READ_PADDING = ("recurrent_gemma",)
_CROSS_ATTENTION = "cross attention, which cannot tell whose encoder states are whose"
_CROSS_INPUTS = "encoder_hidden_states", "cross_attention_states"
_UNSHARDED = "Train it without context parallelism, on one document in each row."


def install(editor: Editor) -> None:
    add_step(editor, "refusals", _check_batch)


def check_shardable(model: nn.Module) -> None:
    """Raise for what is known without a batch."""
    for submodel in submodels(model):
        mixer = _unhandled_mixer(submodel)
        if mixer and "input_ids" in inspect.signature(submodel.forward).parameters:
            _refuse_sharding(type(submodel).__name__, f"has {mixer}", _UNSHARDED)


def require_whole_batch(model: Any, arguments: dict[str, Any]) -> None:
    """Raise if these tokens are a shard or are packed, and the keyword that says so was left behind."""
    state, record = parallel.current, record_of(arguments)
    if record is not None and record.shard is None and record.documents.is_packed and not has_boundaries(arguments):
        raise InputError(
            f"{type(model).__name__} got packed tokens, but not their position_ids, so documents would read each "
            "other. Pass the whole result, as in model(**shard_batch(batch))."
        )
    has_shards = state is not None and state.cp_size > 1 and not state.presharded
    if shard_in(arguments) is not None or not (has_shards or recent_shards.have_shared_prefixes()):
        return
    decoding = any(arguments.get(name) is not None for name in CACHE_KEYS)
    if recent_shards.includes(arguments, or_a_copy=not decoding):
        raise InputError(
            f"{type(model).__name__} got tokens that shard_batch has sharded, but not the keyword {RECORD_KEY}, so it "
            "would attend within the shard. Pass the whole result, as in model(**shard_batch(batch))."
        )


def _check_batch(model: Any, scope: Scope, arguments: dict[str, Any]) -> None:
    """Raise if the model cannot take this batch. The ranks of a group all raise, or none does."""
    if scope.outer is None:
        scope.after_forward.append(functools.partial(_check_attention, model, scope, arguments))
        if any(isinstance(value, PackedMedia) for value in arguments.values()) and host_in(model) is None:
            refuse(scope, "does not merge its media into the sequence of a decoder", "Let the processor pad the rows.")
        if any(is_for_media_loss(scope, name) for name in arguments) and _may_share_media(model, scope, arguments):
            refuse_media_labels(scope, arguments)
    tokens, parameters = tokens_of(arguments), scope.parameters
    if tokens is not None and model.config.model_type in _READ_PADDING:
        _refuse_padding_in_front(scope)
    given = scope.boundaries
    if tokens is None or not (scope.is_sharded or given.positions is not None or given.q_offsets is not None):
        return
    if not scope.is_sharded and tokens.shape[1] == 1:  # Decoding, where the checks below would cost every step.
        return
    # A family's hooks need the plan, which a caller that shards for itself does not give.
    mixer = _token_mixer(model) if scope.sliced else _unhandled_mixer(model)
    obstacle = _CROSS_ATTENTION if any(arguments.get(name) is not None for name in _CROSS_INPUTS) else mixer
    # A subclass may hand its keywords on unnamed. The model that it calls gets a check of its own.
    takes_any_keyword = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
    hands_on = takes_any_keyword and not is_stock(type(model).forward)
    needs_none = mixers.has_no_attention(type(model))
    takes_positions = "position_ids" in parameters or needs_none or (hands_on and len(list(submodels(model))) > 1)
    if not takes_positions and takes_any_keyword:  # A host leaves them to its language model, which is checked next.
        takes_positions = host_in(model) is not None
    if scope.is_sharded:
        if obstacle:
            refuse(scope, f"has {obstacle}")
        if scope.boundaries.positions is None:
            refuse(scope, "would count positions from each shard's start", "Pass global position_ids.")
        for problem, remedy in _sharding_problems(model, scope, arguments, takes_positions):
            refuse(scope, problem, remedy)
    else:
        if not takes_positions and len(list(submodels(model))) == 1:
            obstacle = obstacle or "no position_ids argument, and counts positions from the start of the row"
        if obstacle and scope.is_packed(len(tokens)):
            refuse(scope, f"has {obstacle}")
        if scope.outer is None and lacks_media_positions(model, scope, arguments) and host_in(model) is None:
            refuse_media_positions(scope)
    _check_first_position(model, scope, len(tokens))
    if scope.outer is None:
        for problem, remedy in keywords.unproven(model, scope, arguments):
            if not scope.rows_are_documents():
                refuse(scope, problem, remedy)


def refuse(scope: Scope, problem: str, remedy: str | None = None) -> NoReturn:
    """Refuse a batch that is packed or sharded."""
    if scope.is_sharded:
        _refuse_sharding(scope.model, problem, remedy or _UNSHARDED)
    remedy = remedy or "Pass one document in each row."
    raise UnsupportedError(f"{scope.model} cannot take packed rows, because it {problem}. {remedy}")


def lacks_media_positions(model: Any, scope: Scope, arguments: dict[str, Any]) -> bool:
    """Whether images need positions on several axes, which the batch lacks and the stock forward would not find."""
    positions = scope.boundaries.positions
    if (positions is not None and positions.dim() == 3) or not media_in(arguments, scope.shape):
        return False
    if not any(hasattr(submodel, "get_rope_index") for submodel in submodels(model)):
        return False
    # A pack may happen to hold one document, and its plain positions would still replace the model's own.
    return (scope.outermost.record is not None and positions is not None) or not scope.rows_are_documents()


def refuse_media_positions(scope: Scope) -> NoReturn:
    remedy = "Make the row with pack_samples, or pass one document in each row and no position_ids."
    refuse(scope, "works out rotary positions for images and audio only in whole rows", remedy)


def is_for_media_loss(head: Scope, name: str) -> bool:
    """Whether a stock head takes these labels beside those of its tokens, as Granite-Docling does for its router."""
    return name.endswith("_labels") and name != "shift_labels" and name in head.parameters and is_stock(head.forward)


def refuse_media_labels(head: Scope, inputs: dict[str, Any]) -> None:
    for name, value in inputs.items():
        if value is not None and is_for_media_loss(head, name):
            raise UnsupportedError(
                f"{head.model} computes a loss from {name} and its towers' outputs, which the head does not get if "
                f"media are packed or shared among ranks. Leave out {name}, or train on one rank, on padded rows."
            )


def _may_share_media(model: Any, scope: Scope, arguments: dict[str, Any]) -> bool:
    """Replicas share out their media whenever one has a kind that another lacks."""
    state = parallel.current
    has_replicas = state is not None and state.dp_size > 1 and not state.presharded
    is_packed = any(isinstance(value, PackedMedia) for value in arguments.values())
    return (is_packed or has_replicas or scope.boundaries.shard is not None) and host_in(model) is not None


def _refuse_padding_in_front(scope: Scope) -> None:
    (mask,) = values_of(cpu_copies(scope.padding))
    if mask is not None and (mask[:, :-1] < mask[:, 1:]).any():
        raise UnsupportedError(
            f"The convolutions of {scope.model} ignore the attention mask, so they would read the padding before a "
            "document. Pad on the right."
        )


def first_position(model: Any) -> int:
    """RoBERTa and its kin keep their lowest positions for padding, and collators count from 0."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def _check_first_position(model: Any, scope: Scope, rows: int) -> None:
    shard, first = scope.boundaries.shard, first_position(model)
    if not first or scope.boundaries.positions is None:
        return
    if shard is None and not scope.is_packed(rows):
        return
    lowest = shard.positions.start if shard else values_on_cpu(scope.boundaries.positions).min()
    if lowest < first:
        raise InputError(f"{scope.model} counts positions from {first}. Pass position_ids that restart at {first}.")


@torch.compiler.disable
def _check_attention(model: Any, scope: Scope, arguments: dict[str, Any], output: Any) -> Any:
    """Raise if the outermost model's attention never learnt of the shard or the documents."""
    implementation = model.config.get_text_config()._attn_implementation
    if not (is_ours(implementation) or is_ours(model.config._attn_implementation) or scope.is_sharded):
        stock_attention.require_documents_found(model, implementation, scope, arguments)
    if scope.boundaries.shard is not None and not scope.attended_across_ranks:
        _refuse_sharding(scope.model, "never called the patched attention", remedy_for_stock_attention(model))
    return output


def _refuse_sharding(model: str, problem: str, remedy: str) -> NoReturn:
    raise UnsupportedError(f"{model} cannot run on a sharded sequence, because it {problem}. {remedy}")


def _sharding_problems(
    model: Any, scope: Scope, arguments: dict[str, Any], takes_positions: bool
) -> Iterator[tuple[str, str]]:
    config, shard = model.config.get_text_config(), scope.boundaries.shard
    if not is_ours(config._attn_implementation):
        yield f"runs {config._attn_implementation} attention", remedy_for_stock_attention(model)
    if not takes_positions or model.config.is_encoder_decoder or getattr(config, "alibi", False):
        yield "derives positions from the length of its input", _UNSHARDED
    if shard is None and balances(model, arguments):
        remedy = "Use shard_batch, or set output_router_logits=False."
        yield "adds a load-balancing loss, which needs to know the padding in each rank's slice", remedy
    if shard is None:
        return
    if any(arguments.get(name) is not None for name in CACHE_KEYS):
        yield "was given a KV cache", "Generate from an unsharded batch."
    if shard.media and host_in(model) is not None:
        scope.outermost.handles_media = True
    unseen = bool(shard.media) and not scope.outermost.handles_media
    unshared = scope.outer is None and bool(media_in(arguments, scope.shape))
    given = [name for name, value in arguments.items() if value is not None]
    if unseen or unshared or any(name.startswith(("pixel_values", "input_features")) for name in given):
        yield "merges images or audio into the whole sequence", _UNSHARDED
    table = getattr(model, "embed_positions", None)
    if shard.holes and table is not None and "attention_mask" in inspect.signature(table.forward).parameters:
        yield "skips padding inside a document when it counts positions", "Pad at the ends of a row only."
    for kind, limit in length_dependent_ropes(config):
        if shard.positions.stop > limit and shard.group is not None:
            yield (
                f"uses {kind} RoPE, which past {limit} positions rescales by the highest position that a rank holds",
                "Use a fixed scaling such as yarn, or shorter documents.",
            )


def length_dependent_ropes(config: Any) -> Iterator[tuple[str, int]]:
    settings = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for rope in settings, *(value for value in settings.values() if isinstance(value, dict)):
        kind = rope.get("rope_type") or rope.get("type") or ""
        original = rope.get("original_max_position_embeddings") or getattr(
            config, "original_max_position_embeddings", 0
        )
        if kind == "longrope" or "dynamic" in kind:
            yield kind, original if kind == "longrope" and original else config.max_position_embeddings


def _unhandled_mixer(model: Any) -> str | None:
    if language_model_of(model) is not None:  # Its own layers belong to the towers.
        return None
    has_recurrences, has_picks = RECURRENCE in hooks_of(model), sparse.is_served(type(model))
    if not (has_recurrences or has_picks):
        return _token_mixer(model)
    runs_ours = is_ours(model.config._attn_implementation)

    def is_handled(module: nn.Module) -> bool:
        return mixers.is_mixer(module) or (runs_ours and sparse.is_sparse(module))

    return _token_mixer(model, _BESIDE_MIXERS if has_recurrences else _MIXER_NAMES, skipping=is_handled)


def _token_mixer(
    model: nn.Module, names: re.Pattern[str] = _MIXER_NAMES, skipping: Callable[[nn.Module], bool] | None = None
) -> str | None:
    """The first layer that is known by its class to mix tokens. This runs in every call, so it is one loop."""
    mixes_tokens: dict[type, bool] = {}
    for module in own_modules(model, skipping):
        kind = type(module)
        if kind not in mixes_tokens:
            mixes_tokens[kind] = bool(names.search(kind.__name__)) or issubclass(kind, nn.RNNBase | nn.Conv1d)
        if mixes_tokens[kind]:
            name = next(name for name, each in model.named_modules() if each is module)
            return f"a layer that mixes tokens outside attention: {name} ({kind.__name__})"
    return None
