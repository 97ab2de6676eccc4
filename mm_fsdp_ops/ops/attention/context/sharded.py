"""Attention on a batch that `shard_batch` has sharded, or whose prefixes it has shared."""

from weakref import WeakKeyDictionary

from torch import Tensor

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.ops.attention.arguments import Arguments
from mm_fsdp_ops.ops.attention.context.compose import checked_shard, compose
from mm_fsdp_ops.ops.attention.context.ring_schedule import longest_share, own_calls
from mm_fsdp_ops.ops.attention.engine import Attention, LocalAttention, Tape
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Gradients, Scoring
from mm_fsdp_ops.ops.attention.overlay import chunked_plan
from mm_fsdp_ops.ops.attention.prepare import Cache, PreparedAttention, cached
from mm_fsdp_ops.ops.attention.routing import Route, choose_kernel, choose_layout
from mm_fsdp_ops.ops.attention.validation import checked_scoring
from mm_fsdp_ops.sequence.plan import Plan
from mm_fsdp_ops.sequence.shard import Shard

_caches: WeakKeyDictionary[Shard, Cache] = WeakKeyDictionary()


def prepare_sharded(arguments: Arguments, shard: Shard) -> PreparedAttention:
    key = arguments.cache_key(), arguments.has_dense_mask
    return cached(_caches.setdefault(shard, {}), key, lambda: _prepare(arguments, shard))


def _prepare(arguments: Arguments, shard: Shard) -> PreparedAttention:
    spec, plan, state = checked_shard(arguments), shard.plan, shard.state
    if (spec.batch, spec.q_len) != (1, max(shard.count, 1)):
        raise InputError(
            f"Attention got {spec.batch} x {spec.q_len} tokens, but the shard is 1 x {max(shard.count, 1)}. "
            "Pass shard_batch's result to the model unchanged; a model that adds tokens cannot be sharded."
        )
    overlay = arguments.overlay
    if shard.holes and (spec.band.windowed or overlay is not None):
        raise UnsupportedError(
            "The attention mask hides tokens inside a document, and sharding removes them, which would change "
            "what a sliding window or a chunk reaches. Pad at the ends of a row only."
        )
    if shard.tree is not None and (arguments.dropout or spec.band.right != 0):
        cause = "has dropout" if arguments.dropout else "is bidirectional"
        raise UnsupportedError(f"Attention {cause}, so the copies of a prefix would differ. Leave out share_prefixes.")
    if overlay is not None:
        arguments = arguments._replace(overlay=overlay.in_plan_of(shard))
        plan = chunked_plan(plan, overlay.chunk) if overlay.chunk else plan
    if state is None:
        return _on_one_rank(arguments, spec, plan)
    first = state.cp_rank - state.ulysses_group.rank()
    tokens = plan.token_counts[first : first + state.ulysses_size]
    prepared = compose(arguments, spec, plan, len(plan.lengths) > 1 or overlay is not None, tokens, state)
    return prepared if shard.count else prepared._replace(attention=_WithoutFiller(prepared.attention))


def _on_one_rank(arguments: Arguments, spec: AttentionSpec, plan: Plan) -> PreparedAttention:
    kernel, gap = choose_kernel(arguments.settings, spec._replace(longest=longest_share(plan)))
    is_packed = len(plan.lengths) > 1 or arguments.overlay is not None
    layout, reason = choose_layout(arguments.layout, kernel, packed=is_packed)
    calls = own_calls(plan, 0, arguments.band, arguments.overlay, layout)
    attention = LocalAttention(kernel, calls, spec.q_len, spec.k_len)
    return PreparedAttention(attention, checked_scoring(arguments, spec), Route.of(kernel, layout, reason, gap))


class _WithoutFiller:
    """Hides the filler token of a rank that holds no tokens. Such a rank still takes part in Ulysses' exchanges."""

    def __init__(self, inner: Attention) -> None:
        self._inner = inner

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tape]:
        out, tape = self._inner.forward(q[:, :0], k[:, :0], v[:, :0], scoring)
        return _one_token(out), tape

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, scoring: Scoring) -> Gradients:
        grads = self._inner.backward(dout[:, :0], q[:, :0], k[:, :0], v[:, :0], tape, scoring)
        return Gradients(_one_token(grads.query), _one_token(grads.key), _one_token(grads.value), sinks=grads.sinks)


def _one_token(empty: Tensor) -> Tensor:
    return empty.new_zeros(1, 1, *empty.shape[2:])
