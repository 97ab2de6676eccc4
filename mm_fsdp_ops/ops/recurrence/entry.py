"""Recurrences and causal convolutions that restart at each document, on one rank or across many."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from mm_fsdp_ops.core import ranges, settings
from mm_fsdp_ops.core.devices import avoid_compiled_convolutions, sent_to
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.core.registry import TORCH
from mm_fsdp_ops.ops.attention.engine import Tape
from mm_fsdp_ops.ops.attention.selective_checkpoint import KEEPER
from mm_fsdp_ops.ops.recurrence import OPERATOR, tiles
from mm_fsdp_ops.ops.recurrence.halos import Halos
from mm_fsdp_ops.ops.recurrence.interface import Kernel, Options, Tokens
from mm_fsdp_ops.ops.recurrence.passing import Passing
from mm_fsdp_ops.sequence.runs import Runs
from mm_fsdp_ops.sequence.selection import among_zeros
from mm_fsdp_ops.sequence.shard import Shard

_FUSED_ACTIVATIONS = None, "silu", "swish"


def kernel_for(backend: str, tokens: Tokens) -> tuple[Kernel, str | None]:
    """The best kernel, and why that is the one in plain torch, if it is."""
    reason = "install flash-linear-attention"
    for kernel in OPERATOR.kernels_for(backend, tokens.v.device.type):
        gap = kernel.gap(tokens)
        if gap is None:
            return kernel, None
        reason = gap
    return tiles.KERNEL, reason


class Recurrence:
    """The indices and exchanges for one batch. This is a plain class, since it passes through FSDP2 as a keyword.

    Its methods take and return this rank's `[rows * columns, ...]`, with any padding. They give zeros on padding.
    """

    def __init__(self, shard: Shard, device: torch.device, backend: str | None = None) -> None:
        avoid_compiled_convolutions(device)
        self._shard, self._device = shard, device
        self._backend = backend or (settings.active or settings.DEFAULTS).backend
        self._runs = runs = Runs.of(shard)
        self._lengths = runs.length[runs.held_by(shard.rank)].tolist()
        self._places = sent_to(device, shard.places)
        self._halos: dict[int, Halos] = {}
        self._passing = None
        if runs.has_parent.any():
            self._passing = Passing(runs, shard.group, device)

    def convolve(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: str | None,
        dilation: int,
        stock: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """`weight` is `[channels, width]`. `stock` is the same convolution of `[tokens, channels]`, for any device."""

        def convolution(spaced: Tensor) -> Tensor:
            if dilation > 1 or activation not in _FUSED_ACTIVATIONS:
                return stock(spaced)
            for kernel in OPERATOR.kernels_for(self._backend, self._device.type):
                if kernel.convolve:
                    return kernel.convolve(spaced, weight, bias, activation)
            return _convolve_channels_last(spaced, weight, bias, activation) if spaced.is_cpu else stock(spaced)

        return self.with_preceding(hidden, (weight.shape[-1] - 1) * dilation, convolution)

    @ranges.in_range(ranges.RECURRENCE)
    def with_preceding(self, hidden: Tensor, reach: int, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Run a function that reads, for each token, the `reach` tokens before it. Zeros precede a document."""
        if reach not in self._halos:
            self._halos[reach] = Halos(self._shard, self._runs, reach, self._device)
        return self._with_padding(self._halos[reach].convolve(self._without_padding(hidden), function), hidden)

    @ranges.in_range(ranges.RECURRENCE)
    def scan(self, tokens: Tokens, options: Options) -> Tensor:
        kernel, reason = kernel_for(self._backend, tokens)
        if reason and self._device.type != "cpu" and self._backend != TORCH:
            warn_once(f"Recurrent layers run in plain torch, which is exact but slower: {reason}.")

        def run() -> Tensor:
            real = tokens.map(self._without_padding)
            if self._passing is not None:
                with torch.autocast(self._device.type, enabled=False):
                    return self._passing.scan(kernel.scan, real, options)
            if not self._lengths:  # Every weight of a rank without tokens still needs its gradient, of zero.
                return real.v + sum(tensor.sum() for tensor in real if tensor is not None).to(real.v)  # type: ignore[union-attr]
            return kernel.scan(real, options, self._lengths, None, False)[0]

        needs_gradient = any(tensor is not None and tensor.requires_grad for tensor in tokens)
        return self._with_padding(_once_if_asked(run, needs_gradient), tokens.v)

    def _without_padding(self, tensor: Tensor) -> Tensor:
        return tensor if len(tensor) == len(self._places) else tensor.index_select(0, self._places)

    def _with_padding(self, real: Tensor, like: Tensor) -> Tensor:
        return real if len(real) == len(like) else among_zeros(real, self._places, len(like))


def _convolve_channels_last(hidden: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """`conv1d` would transpose its input and its gradient. The result has a few rows too many at its end."""
    image, padding = hidden.to(weight.dtype)[None, None].permute(0, 3, 1, 2), (0, weight.shape[1] - 1)
    out = F.conv2d(image, weight[:, None, None], bias, padding=padding, groups=len(weight))
    out = out.permute(0, 2, 3, 1).flatten(0, 2)
    return (F.silu(out) if activation else out).to(hidden.dtype)


def _once_if_asked(run: Callable[[], Tensor], needs_gradient: bool) -> Tensor:
    """Under `keep_attention`, a checkpoint keeps the result, and the kernel keeps what its backward pass reads."""
    keeper = KEEPER.get()
    if keeper is None:
        return run()

    def past_the_checkpoint() -> tuple[Tensor, Tape]:
        with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            return run(), Tape([], [])

    out, _ = keeper(past_the_checkpoint)
    # The rest of a recomputation must save the same tensors as the first pass did.
    return out if out.requires_grad else out.requires_grad_(needs_gradient and torch.is_grad_enabled())
