"""The gated-delta-net layers of Qwen3.5 and Qwen3-Next, restarted at each document and run across ranks.

The layer's own forward still runs. Only its two kernels that look along the sequence are handed other tokens.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.patching import Editor, Patch, locate, names_used_by
from mm_fsdp_ops.patches.fusion.probe import in_clean_thread
from mm_fsdp_ops.patches.transformers.hooks import CACHE_KEYS, HOOKS, RECURRENCE, Family, shard_of
from mm_fsdp_ops.sequence.boundaries import OFFSET_KEYS
from mm_fsdp_ops.sequence.documents import tokens_of
from mm_fsdp_ops.sequence.recurrence import Recurrence
from mm_fsdp_ops.sequence.scope import Scope

FAMILIES = Family("qwen3_next", "Qwen3Next"), Family("qwen3_5", "Qwen3_5"), Family("qwen3_5_moe", "Qwen3_5Moe")
KEY = "sequence_recurrence"
CONVOLUTION, RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"


class _Layer(NamedTuple):
    recurrence: Recurrence
    key_heads: int


_running: ContextVar[_Layer | None] = ContextVar("mm_fsdp_ops.delta_net", default=None)


def patches() -> list[Patch]:
    return [patch for family in FAMILIES for patch in family.patch(RECURRENCE, _install)]


def _install(editor: Editor, family: Family) -> None:
    locate(f"{family.module}:{RULE}")
    # transformers 4 keeps the kernels on each layer instead; see _instance_kernels.
    if "chunk_gated_delta_rule" not in names_used_by(locate(family.path("GatedDeltaNet.__init__"))):
        editor.wrap(f"{family.module}:{CONVOLUTION}", functools.partial(_diverted, _convolve))
        editor.wrap(f"{family.module}:{RULE}", functools.partial(_diverted, _recur))
    editor.wrap(family.path("DecoderLayer.forward"), _with_recurrence)
    text_model = family.path("Model" if family.name == "qwen3_next" else "TextModel")
    editor.set(HOOKS, (locate(text_model), RECURRENCE), _planned)


@contextmanager
def _planned(model: Any, scope: Scope, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The plan goes down as a keyword, which activation checkpointing keeps for the recomputation."""
    tokens = tokens_of(arguments)
    if tokens is None or (scope.boundaries.shard is None and not scope.is_packed(len(tokens))):
        yield {}
        return
    shard = shard_of(scope, arguments)
    if shard.holes or any(arguments.get(name) is not None for name in CACHE_KEYS):
        cause = "a mask that hides tokens inside a document" if shard.holes else "a cache"
        raise UnsupportedError(
            f"The recurrent layers of {scope.model} cannot take {cause} with a packed or sharded batch. Leave it out."
        )
    recurrence = Recurrence(shard, tokens.device, model.config.linear_conv_kernel_dim - 1)
    yield {KEY: recurrence, "use_cache": False}
    if recurrence.calls != 2 * sum(hasattr(layer, "linear_attn") for layer in model.layers):
        raise UnsupportedError(
            f"A recurrent layer of {scope.model} did not call {CONVOLUTION} and {RULE}, so its state has crossed "
            "documents. Turn off whatever replaced its forward, such as use_kernels=True or another library's patch."
        )


def _with_recurrence(forward: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def run(layer: Any, recurrence: Recurrence, *args: Any, **kwargs: Any) -> Any:
        if hasattr(layer.linear_attn, "_checkpoint_wrapped_module"):
            raise UnsupportedError(
                f"{type(layer).__name__}.linear_attn is checkpointed on its own, and its recomputation would not know "
                "the documents. Checkpoint whole layers, as gradient_checkpointing=True does."
            )
        token = _running.set(_Layer(recurrence, layer.linear_attn.num_k_heads))
        for name in (*OFFSET_KEYS, "seq_idx"):  # The recurrence has the documents, and the kernels get other tokens.
            kwargs.pop(name, None)
        try:
            with _instance_kernels(layer.linear_attn):
                return forward(layer, *args, **kwargs)
        finally:
            _running.reset(token)

    @functools.wraps(forward)
    def layer_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        recurrence = kwargs.pop(KEY, None)
        if recurrence is None or not hasattr(layer, "linear_attn"):
            return forward(layer, *args, **kwargs)
        return run(layer, recurrence, *args, **kwargs)

    return layer_forward


@contextmanager
def _instance_kernels(net: Any) -> Iterator[None]:
    def by_module(x: Tensor, **_: Any) -> Tensor:
        return net.act(net.conv1d(x)[..., : x.shape[2]])

    with ExitStack() as stack:
        for name, divert in (CONVOLUTION, _convolve), ("chunk_gated_delta_rule", _recur):
            if name in vars(net):
                kernel = getattr(net, name)
                stack.callback(setattr, net, name, kernel)
                setattr(net, name, _diverted(divert, kernel or by_module))
        yield


def _diverted(divert: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(kernel, updated=())  # With the kernels package installed, it is a module.
    def call(*args: Any, **kwargs: Any) -> Any:
        running = None if torch.compiler.is_compiling() else _running.get()
        return kernel(*args, **kwargs) if running is None else divert(running, kernel, *args, **kwargs)

    return call


def _convolve(layer: _Layer, kernel: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return layer.recurrence.convolve(x.mT, lambda spaced: kernel(spaced.mT, *args, **kwargs).mT).mT


def _recur(
    layer: _Layer,
    kernel: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    recurrence = layer.recurrence

    def rule(*inputs: Tensor, **offsets: Tensor) -> Tensor:
        return kernel(*inputs[:3], g=inputs[3], beta=inputs[4], **kwargs | offsets)[0]

    def by_document(*inputs: Tensor) -> Tensor:
        if len(recurrence.lengths) == 1:
            return rule(*inputs)
        if _restarts_at_offsets(kernel, rule, inputs):
            return rule(*inputs, cu_seqlens=recurrence.offsets)
        documents = zip(*(tensor.split(recurrence.lengths, 1) for tensor in inputs), strict=True)
        return torch.cat([rule(*document) for document in documents], 1)

    copies = q.shape[2] // layer.key_heads  # Some releases repeat the key heads first. The copies need not travel.
    return recurrence.recur([q[:, :, ::copies], k[:, :, ::copies]], v, [g, beta], by_document), None


_restarts: dict[tuple[object, torch.device, torch.dtype], bool] = {}


def _restarts_at_offsets(kernel: object, rule: Callable[..., Tensor], like: tuple[Tensor, ...]) -> bool:
    """The fast kernel takes `cu_seqlens`. The reference one raises or, in some releases, ignores it in silence."""

    @torch.no_grad()
    def probe() -> bool:
        # One more head, or Triton would keep for real batches what it tunes on these two tokens.
        q, k, v, g, beta = (real.new_ones(1, 2, real.shape[2] + 1, *real.shape[3:]) for real in like)
        try:
            out = rule(q, k, v, g * 0, beta / 2, cu_seqlens=torch.arange(3, device=q.device))
        except (TypeError, ValueError):
            return False
        return torch.allclose(out[:, 0], out[:, 1], rtol=0.05)  # A kept state adds half again.

    key = kernel, like[0].device, like[0].dtype
    if key not in _restarts:
        _restarts[key] = in_clean_thread(probe)  # A checkpoint must not see it: a recomputation will not probe again.
    return _restarts[key]
