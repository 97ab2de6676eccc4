"""Lays a rank's runs out for a causal convolution: each behind the few tokens that precede it, or behind zeros."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.sequence.fetch import Fetch
from mm_fsdp_ops.sequence.runs import Runs
from mm_fsdp_ops.sequence.selection import among_zeros, concatenated_ranges
from mm_fsdp_ops.sequence.shard import Shard


class Halos:
    def __init__(self, shard: Shard, runs: Runs, reach: int, device: torch.device) -> None:
        """`reach` is the number of earlier tokens that the convolution reads."""
        held = [runs.held_by(rank) for rank in range(len(shard.held))]
        preceding = np.minimum(runs.position, reach)
        own = held[shard.rank]
        starts = runs.start[own] + reach * np.arange(1, len(own) + 1)
        places = concatenated_ranges(starts, runs.length[own])
        fetched_places = concatenated_ranges(starts - preceding[own], preceding[own])
        # Ascend compiles a convolution for each new length, so this is rounded up to one of a few.
        length = max(len(places) + reach * len(own), 1)
        step = 2 ** max(length.bit_length() - 6, 0)
        self._length = -(-length // step) * step
        self._places = sent_to(device, np.concatenate([places, fetched_places]))
        self._fetch = None
        if runs.has_parent.any():
            wanted = []
            for each in held:
                positions = concatenated_ranges((runs.position - preceding)[each], preceding[each])
                wanted.append(shard.plan.tokens_at(runs.document[each].repeat(preceding[each]), positions))
            self._fetch = Fetch(shard.held, wanted, shard.group, device)

    def convolve(self, hidden: Tensor, convolution: Callable[[Tensor], Tensor]) -> Tensor:
        """`[tokens, channels]` in and out."""
        # Even a fetch of nothing must stay in the graph, since other ranks wait for its backward.
        rows = hidden if self._fetch is None else torch.cat([hidden, self._fetch(hidden)])
        return convolution(among_zeros(rows, self._places, self._length)).index_select(0, self._places[: len(hidden)])
