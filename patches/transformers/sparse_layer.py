"""One call of a model's sparse attention layer: what its hooks collect, and the attention call that ends it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops.attention.arguments import Arguments
from mm_fsdp_ops.ops.sparse_attention import entry
from mm_fsdp_ops.ops.sparse_attention.batch import SparseBatch
from mm_fsdp_ops.patches.transformers.structure import package_of
from mm_fsdp_ops.sequence.selection import among_zeros

RUNNING: ContextVar[SparseLayer | None] = ContextVar("mm_fsdp_ops.sparse_layer", default=None)


class Latents(NamedTuple):
    keys: Tensor
    values: Tensor
    """These two stand in for the expanded keys and values."""
    expansion: entry.Expansion


class SparseLayer:
    def __init__(self, batch: SparseBatch, shape: tuple[int, ...], name: str, has_gaps: bool) -> None:
        """`shape` has the rows and columns of this rank's input, with any padding."""
        self.batch, self.shape, self.name, self._has_gaps = batch, shape, name, has_gaps
        self.entry_size: int | None = None
        """The tokens in each of the indexer's keys, once those are ready."""
        self.key_dtype = torch.float32
        self.operands: tuple[Tensor, Tensor] | None = None
        """Of the indexer's product of queries and keys."""
        self.picks: Tensor | None = None
        """For a model that does not pass them to attention as `indices`."""
        self.latents: Latents | None = None
        self.entries: Tensor | None = None
        """`[entries, 1, width]`: this rank's pooled keys, for a model that attends to those beside a window."""
        self.has_attended = False

    def real(self, tensor: Tensor) -> Tensor:
        """From `[rows, columns, ...]` to this rank's real tokens."""
        flat = tensor.flatten(0, 1)
        return flat if len(flat) == len(self.batch.places) else flat.index_select(0, self.batch.places)

    def refusal(self, problem: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} {problem}, so it cannot run on our sparse attention. Load the model by from_pretrained with "
            "attn_implementation='eager', and pass one document in each row."
        )

    def attend(self, arguments: Arguments, indices: Tensor | None) -> Tensor:
        """It takes transformers' `[rows, heads, columns, width]`, and returns `[rows, columns, heads, width]`."""
        if arguments.dropout:
            raise UnsupportedError(
                f"{self.name} has sparse attention, which takes no dropout. Set attention_dropout=0."
            )
        if arguments.softcap or arguments.bias is not None:
            raise self.refusal("caps or biases its scores")
        picks = self.picks if indices is None else indices.transpose(0, 1)
        q, k, v = (tensor.transpose(1, 2) for tensor in (arguments.query, arguments.key, arguments.value))
        options = entry.Options(arguments.scale or q.shape[3] ** -0.5, arguments.sinks, arguments.deterministic)
        q, k, v = self.real(q), k.to(q.dtype), v.to(q.dtype)

        if self.entries is not None and self.entry_size and arguments.band.left is not None:
            if arguments.band.right != 0:
                raise self.refusal("is not causal")
            k, entries, window = self.real(k), self.entries.to(q.dtype), arguments.band.left + 1
            out = entry.attend_to_entries(self.batch, q, k, window, entries, self.entry_size, picks, options)
        elif picks is None or arguments.band.windowed:
            raise self.refusal("passes no indices to attention, or a window beside them")
        elif self.latents is not None:
            expansion = self.latents.expansion
            out = entry.attend_to_latents(self.batch, q, self.real(k), expansion, picks, self._has_gaps, options)
        else:
            out = entry.attend_to_picks(self.batch, q, self.real(k), self.real(v), picks, options)

        self.has_attended, count = True, self.shape[0] * self.shape[1]
        return (out if len(out) == count else among_zeros(out, self.batch.places, count)).unflatten(0, self.shape)

    def require_own_latents(self, key: Tensor, value: Tensor) -> None:
        if self.latents is not None and (key is not self.latents.keys or value is not self.latents.values):
            raise self.refusal("changes its keys or values after expand_kv")


def diverted(stock: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a sparse layer, `replacement` gets the layer, the stock function, and then the call's arguments."""

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        layer = None if torch.compiler.is_compiling() else RUNNING.get()
        return stock(*args, **kwargs) if layer is None else replacement(layer, stock, *args, **kwargs)

    return call


class CatchingProduct(TorchFunctionMode):
    """Keeps the operands of an indexer's product of queries and keys, and returns `stand_in(queries)` in its place."""

    def __init__(self, layer: SparseLayer, stand_in: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._layer, self._stand_in = layer, stand_in

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        layer = self._layer
        is_awaited = function is torch.matmul and layer.entry_size is not None and layer.operands is None
        if is_awaited and args[0].dim() == args[1].dim() == 4 and args[1].shape[1] == 1:
            layer.operands = args
            return self._stand_in(args[0])
        return function(*args, **kwargs or {})


def keeping_latents(
    layer: SparseLayer, stock: Any, module: Any, plain: Tensor, rotary: Tensor
) -> tuple[Tensor, Tensor]:
    """In place of `expand_kv`. The operator expands only the keys that it needs expanded, after they have travelled."""
    rank = plain.shape[3]

    def expand(latents: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = stock(module, *latents.transpose(0, 1)[None].split([rank, rotary.shape[3]], 3))
        return keys[0].transpose(0, 1), values[0].transpose(0, 1)

    expansion = entry.Expansion(expand, rank, module.v_head_dim, _is_linear(module.kv_b_proj))
    layer.latents = Latents(torch.cat([plain, rotary], 3), plain, expansion)
    return layer.latents.keys, layer.latents.values


def _is_linear(projection: nn.Module) -> bool:
    """Whether it is one matrix, even with PEFT's LoRA on it. A quantised layer may round its input."""
    for module in projection.modules():
        is_known = package_of(module) == "torch" or type(module).__module__.startswith("peft.tuners.lora")
        drops = isinstance(module, nn.Dropout) and module.training and module.p > 0
        if not is_known or drops or getattr(module, "bias", None) is not None:
            return False
    return not (projection._forward_hooks or projection._forward_pre_hooks)
