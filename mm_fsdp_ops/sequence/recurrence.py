"""Causal convolutions and recurrences that restart at each document, on one rank or across many.

A convolution fetches the few tokens before each run. A recurrence trades tokens for heads over the whole group.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.devices import avoid_compiled_convolutions
from mm_fsdp_ops.distributed.collectives import all_to_all
from mm_fsdp_ops.distributed.splits import split_heads
from mm_fsdp_ops.sequence.fetch import Fetch
from mm_fsdp_ops.sequence.selection import among_zeros
from mm_fsdp_ops.sequence.shard import Shard


class Recurrence:
    """The indices and exchanges for one batch. This is a plain class, since it passes through FSDP2 as a keyword."""

    def __init__(self, shard: Shard, device: torch.device, reach: int) -> None:
        """`reach` is the number of earlier tokens that a convolution reads."""
        avoid_compiled_convolutions(device)
        self._shard = shard
        self._counts = [len(tokens) for tokens in shard.held]
        self.calls = 0
        self.lengths: list[int] = list(shard.plan.lengths)

        def on_device(indices: np.ndarray) -> Tensor:
            return torch.from_numpy(indices).to(device)

        self.offsets, self._places = on_device(shard.plan.offsets), on_device(shard.places)
        arrival = np.concatenate(shard.held)
        self._arrival, self._in_order = on_device(arrival), on_device(arrival.argsort())

        # A convolution gets this rank's runs spaced out, with a gap of `reach` tokens before each.
        halos = [_preceding_tokens(tokens, shard.plan.offsets, reach) for tokens in shard.held]
        self._fetch = Fetch(shard.held, [before[before >= 0] for before, _ in halos], shard.group, device)
        before, run = halos[shard.rank]
        own = np.arange(len(run)) + (run + 1) * reach
        gaps = np.setdiff1d(np.arange(len(run) + before.size), own)
        self._spaced_length = max(len(run) + before.size, 1)
        self._own_then_fetched = on_device(np.concatenate([own, gaps[before.ravel() >= 0]]))
        self._own = self._own_then_fetched[: len(own)]

    def convolve(self, hidden: Tensor, convolution: Callable[[Tensor], Tensor]) -> Tensor:
        """`[B, T, channels]` in and out. One call sees each run behind the tokens that precede it, or behind zeros."""
        self.calls += 1
        mine = self._without_padding(hidden)
        # Even a fetch of nothing must stay in the graph, since other ranks wait for its backward.
        spaced = among_zeros(torch.cat([mine, self._fetch(mine)]), self._own_then_fetched, self._spaced_length)
        return self._with_padding(convolution(spaced[None])[0].index_select(0, self._own), hidden)

    def recur(
        self, keyed: Sequence[Tensor], value: Tensor, gates: Sequence[Tensor], kernel: Callable[..., Tensor]
    ) -> Tensor:
        """Run `kernel(*keyed, value, *gates)` on all tokens, as one row in order, for this rank's share of the heads.

        `keyed` are `[B, T, key heads, D]`, `value` is `[B, T, heads, Dv]` and `gates` are `[B, T, heads]`. The kernel
        gets one key head for each head, and returns what is shaped like its value.
        """
        self.calls += 1
        heads, key_heads = value.shape[2], keyed[0].shape[2]
        shares = split_heads(heads, key_heads, len(self._counts))
        own, read = [share.query for share in shares], [share.kv for share in shares]
        mine = shares[self._shard.rank]
        *keys, values = self._to_heads([*keyed, value], [read] * len(keyed) + [own])
        # Decays are fp32 beside bf16 values, so they need an exchange of their own.
        decays = self._to_heads([gate.float() for gate in gates], [own] * len(gates))
        if mine.query:
            group = heads // key_heads
            first = mine.query.start % group
            keys = [key.repeat_interleave(group, 2).narrow(2, first, len(mine.query)) for key in keys]
            out = kernel(*keys, values, *(decay.to(gate.dtype) for decay, gate in zip(decays, gates, strict=True)))
        else:  # With more ranks than heads, some get none. They must still take part in the backward exchanges.
            out = values + sum(decay.sum() for decay in decays).to(values.dtype)  # type: ignore[union-attr]
        return self._with_padding(self._to_tokens(out[0], own), value)

    def _without_padding(self, tensor: Tensor) -> Tensor:
        flat = tensor.flatten(0, 1)
        return flat if len(flat) == len(self._places) else flat.index_select(0, self._places)

    def _with_padding(self, real: Tensor, like: Tensor) -> Tensor:
        total = like.shape[0] * like.shape[1]
        if len(real) != total:
            real = among_zeros(real, self._places, total)
        return real.unflatten(0, like.shape[:2])

    def _to_heads(self, tensors: Sequence[Tensor], cuts: Sequence[Sequence[range]]) -> list[Tensor]:
        """Trade this rank's tokens of all heads for all tokens of its heads. `cuts` has each rank's, by tensor."""
        real = [self._without_padding(tensor) for tensor in tensors]
        if self._shard.group is None:
            return [tensor[None] for tensor in real]
        parts_by_rank = [
            [tensor[:, cut[rank].start : cut[rank].stop] for tensor, cut in zip(real, cuts, strict=True)]
            for rank in range(len(self._counts))
        ]
        shapes = [part.shape[1:] for part in parts_by_rank[self._shard.rank]]
        widths = [shape.numel() for shape in shapes]
        messages = [torch.cat([part.flatten(1) for part in parts], 1).flatten() for parts in parts_by_rank]
        outgoing = [len(message) for message in messages]
        incoming = [count * sum(widths) for count in self._counts]
        received = all_to_all(torch.cat(messages), outgoing, incoming, self._shard.group)
        ordered = received.view(sum(self._counts), sum(widths)).index_select(0, self._in_order)
        parts = ordered.split(widths, 1)
        return [part.reshape(1, len(part), *shape) for part, shape in zip(parts, shapes, strict=True)]

    def _to_tokens(self, out: Tensor, cut: Sequence[range]) -> Tensor:
        if self._shard.group is None:
            return out
        count, width = self._counts[self._shard.rank], out.shape[2]
        outgoing = [tokens * out.shape[1] * width for tokens in self._counts]
        incoming = [count * len(heads) * width for heads in cut]
        received = all_to_all(out.index_select(0, self._arrival).flatten(), outgoing, incoming, self._shard.group)
        parts = zip(received.split(incoming), cut, strict=True)
        return torch.cat([part.view(count, len(heads), width) for part, heads in parts], 1)


def _preceding_tokens(tokens: np.ndarray, offsets: np.ndarray, reach: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `reach` tokens before each run of consecutive tokens, and the run that each token belongs to.

    A place before the start of the run's document holds -1.
    """
    start = offsets[np.searchsorted(offsets, tokens, "right") - 1]
    begins = (np.diff(tokens, prepend=-2) != 1) | (tokens == start)
    before = tokens[begins, None] - np.arange(reach, 0, -1)
    return np.where(before >= start[begins, None], before, -1), np.cumsum(begins) - 1
