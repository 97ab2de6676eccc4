"""Document lengths and tensors to measure on."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError

MIXES = {"short": (6.0, 1.0), "mixed": (7.0, 1.6), "long": (9.5, 1.0)}
"""The mean and deviation of the lengths' logarithm."""
SHORTEST = 8


def sample_lengths(mu: float, sigma: float, tokens: int, seed: int) -> list[int]:
    """Log-normal lengths that fill a row, the last one cut to fit."""
    rng, lengths = np.random.default_rng(seed), []
    while tokens:
        lengths.append(min(max(int(rng.lognormal(mu, sigma)), SHORTEST), tokens))
        tokens -= lengths[-1]
    return lengths


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    dim: int

    def __post_init__(self) -> None:
        if min(self.query, self.kv, self.dim) < 1 or self.query % self.kv:
            raise InputError(f"Got {self} heads. Pass positive counts, with query heads a multiple of KV heads.")

    def __str__(self) -> str:
        return f"{self.query}:{self.kv}x{self.dim}"


@dataclass(frozen=True)
class Workload:
    """One packed row under causal attention."""

    name: str
    lengths: tuple[int, ...]
    heads: Heads
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def named(
        cls, name: str, tokens: int, heads: Heads, dtype: torch.dtype, device: torch.device, unit: int = 1
    ) -> Workload:
        """`one` document, `equal` ones, or a mix. Peers need lengths that are multiples of a `unit`."""
        units = max(tokens // unit, 1)
        if name in MIXES:
            mu, sigma = MIXES[name]
            lengths = sample_lengths(mu - math.log(unit), sigma, units, seed=0)
        else:
            count = {"one": 1, "equal": min(8, units)}[name]
            lengths = [units // count] * count
        return cls(name, tuple(length * unit for length in lengths), heads, dtype, device)

    @property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths)]

    def positions(self) -> Tensor:
        return torch.cat([torch.arange(length) for length in self.lengths])[None].to(self.device)

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        """q, k, v and the output's gradient, `[1, T, N, D]`, the same on every rank."""
        generator, heads = torch.Generator().manual_seed(0), self.heads
        counts = heads.query, heads.kv, heads.kv, heads.query
        if self.device.type == "meta":
            return [torch.empty(1, sum(self.lengths), n, heads.dim, dtype=self.dtype, device="meta") for n in counts]
        drawn = (torch.randn(1, sum(self.lengths), count, heads.dim, generator=generator) for count in counts)
        return [x.to(self.device, self.dtype) for x in drawn]
