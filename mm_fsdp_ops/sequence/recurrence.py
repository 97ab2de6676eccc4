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
        self._shard, self._counts = shard, [len(tokens) for tokens in shard.held]
        self.calls = 0
        self.lengths: list[int] = list(shard.plan.lengths)
        self.offsets, self._places = (torch.from_numpy(x).to(device) for x in (shard.plan.offsets, shard.places))
        arrival = np.concatenate(shard.held)
        self._arrival, self._in_order = (torch.from_numpy(x).to(device) for x in (arrival, arrival.argsort()))

        halos = [_halos(tokens, shard.plan.offsets, reach) for tokens in shard.held]
        self._fetch = Fetch(shard.held, [before[before >= 0] for before, _ in halos], shard.group, device)
        before, run = halos[shard.rank]
        own = np.arange(len(run)) + (run + 1) * reach
        gaps = np.setdiff1d(np.arange(len(run) + before.size), own)
        self._spaced_length = max(len(run) + before.size, 1)
        self._own_then_fetched = torch.from_numpy(np.concatenate([own, gaps[before.ravel() >= 0]])).to(device)
        self._own = self._own_then_fetched[: len(own)]

    def convolve(self, x: Tensor, convolution: Callable[[Tensor], Tensor]) -> Tensor:
        """`[B, T, channels]` in and out. One call sees each run behind the tokens that precede it, or behind zeros."""
        self.calls += 1
        mine = self._real(x)
        # Even a fetch of nothing must stay in the graph, since other ranks wait for its backward.
        spaced = among_zeros(torch.cat([mine, self._fetch(mine)]), self._own_then_fetched, self._spaced_length)
        return self._placed(convolution(spaced[None])[0].index_select(0, self._own), x)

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
        own, read, mine = [x.query for x in shares], [x.kv for x in shares], shares[self._shard.rank]
        *keys, values = self._to_heads([*keyed, value], [read] * len(keyed) + [own])
        # Decays are fp32 beside bf16 values, so they travel apart.
        decays = self._to_heads([gate.float() for gate in gates], [own] * len(gates))
        if mine.query:
            group = heads // key_heads
            keys = [x.repeat_interleave(group, 2).narrow(2, mine.query.start % group, len(mine.query)) for x in keys]
            out = kernel(*keys, values, *(x.to(gate.dtype) for x, gate in zip(decays, gates, strict=True)))
        else:  # With more ranks than heads, some get none. They must still take part in the backward exchanges.
            out = values + sum(x.sum() for x in decays).to(values.dtype)  # type: ignore[union-attr]
        return self._placed(self._to_tokens(out[0], own), value)

    def _real(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, 1)
        return flat if len(flat) == len(self._places) else flat.index_select(0, self._places)

    def _placed(self, real: Tensor, like: Tensor) -> Tensor:
        if len(real) != (total := like.shape[0] * like.shape[1]):
            real = among_zeros(real, self._places, total)
        return real.unflatten(0, like.shape[:2])

    def _to_heads(self, tensors: Sequence[Tensor], cuts: Sequence[Sequence[range]]) -> list[Tensor]:
        real, group, me = [self._real(x) for x in tensors], self._shard.group, self._shard.rank
        if group is None:
            return [x[None] for x in real]
        fields = [
            [x[:, cut[rank].start : cut[rank].stop] for x, cut in zip(real, cuts, strict=True)]
            for rank in range(len(self._counts))
        ]
        records = [torch.cat([x.flatten(1) for x in parts], 1) for parts in fields]
        sent, width = torch.cat([x.flatten() for x in records]), records[me].shape[1]
        received = all_to_all(sent, [x.numel() for x in records], [n * width for n in self._counts], group)
        ordered = received.view(sum(self._counts), width).index_select(0, self._in_order)
        parts = ordered.split([x.shape[1:].numel() for x in fields[me]], 1)
        return [part.reshape(1, len(part), *x.shape[1:]) for part, x in zip(parts, fields[me], strict=True)]

    def _to_tokens(self, out: Tensor, cut: Sequence[range]) -> Tensor:
        if self._shard.group is None:
            return out
        count, width = self._counts[self._shard.rank], out.shape[2]
        outgoing = [n * out.shape[1] * width for n in self._counts]
        incoming = [count * len(heads) * width for heads in cut]
        received = all_to_all(out.index_select(0, self._arrival).flatten(), outgoing, incoming, self._shard.group)
        return torch.cat(
            [x.view(count, len(heads), width) for x, heads in zip(received.split(incoming), cut, strict=True)], 1
        )


def _halos(tokens: np.ndarray, offsets: np.ndarray, reach: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `reach` tokens before each run of consecutive tokens, and the run that each token belongs to.

    A place before the start of the run's document holds -1.
    """
    start = offsets[np.searchsorted(offsets, tokens, "right") - 1]
    begins = (np.diff(tokens, prepend=-2) != 1) | (tokens == start)
    before = tokens[begins, None] - np.arange(reach, 0, -1)
    return np.where(before >= start[begins, None], before, -1), np.cumsum(begins) - 1
