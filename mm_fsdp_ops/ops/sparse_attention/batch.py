"""What the sparse layers of one batch share: its buffers, and the picking of keys from them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.ops.attention.prepare import cached
from mm_fsdp_ops.ops.attention.selective_checkpoint import kept_or_computed
from mm_fsdp_ops.ops.sparse_attention import OPERATOR, indexer
from mm_fsdp_ops.ops.sparse_attention.buffers import Buffer, Groups
from mm_fsdp_ops.sequence.runs import Runs
from mm_fsdp_ops.sequence.selection import concatenated_ranges
from mm_fsdp_ops.sequence.shard import Shard

T = TypeVar("T")


class SparseBatch:
    """This is a plain class, since it passes through FSDP2 as a keyword.

    Its methods take this rank's real tokens, with no padding. Every rank of the group calls them in the same order.
    """

    def __init__(self, shard: Shard, device: torch.device, chosen: settings.Settings | None = None) -> None:
        self.shard, self.device = shard, device
        self.settings = chosen or settings.active or settings.DEFAULTS
        self._runs = runs = Runs.of(shard)
        self.longest = int((runs.position + runs.length).max())
        """The most keys that any query of the batch can see."""
        own = runs.held_by(shard.rank)
        self.places = sent_to(device, shard.places)
        self._positions = sent_to(device, concatenated_ranges(runs.position[own], runs.length[own]).astype("int32"))
        self._cache: dict[Hashable, Any] = {}

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """Build something for the first layer that needs it, and keep it for the others."""
        return cached(self._cache, key, build)

    def buffer(self, size: int = 1, reach: int | None = None) -> Buffer:
        return self.once((Buffer, size, reach), lambda: Buffer(self.shard, self._runs, self.device, size, reach))

    def groups(self, size: int, lead: int = 0) -> Groups:
        return self.once((Groups, size, lead), lambda: Groups(self.shard, self._runs, self.device, size, lead))

    def pick_entries(self, q: Tensor, keys: Tensor, weights: Tensor, count: int, size: int = 1) -> Tensor:
        """`[tokens, 1, count]`, as `indexer.pick_entries` scores them. `keys` has this rank's own entries."""

        def pick() -> Tensor:
            picks = indexer.all_entries(self._positions[:, None], count, size)
            if self.longest // size <= count:
                return picks
            buffer = self.buffer(size)
            all_keys = buffer.filled_from(keys)
            wide_keys, wide_weights = all_keys.float(), weights.float()
            kernels = OPERATOR.kernels_for(self.settings.backend, self.device.type) if size == 1 else ()
            for whole in buffer.spans:
                span = whole.between((count + 1) * size - 1, whole.stop)
                if span.length and not any(each.pick(q, all_keys, wide_weights, span, picks) for each in kernels):
                    indexer.pick_entries(q, wide_keys, wide_weights, span, size, picks)
            return picks

        return self._kept(pick)[:, None]

    def pick_tokens(self, q: Tensor, keys: Tensor, weights: Tensor, budget: int, size: int = 1) -> Tensor:
        """The tokens of the best entries, `budget` in all, and those of the entry that is not yet complete."""
        picks = self.pick_entries(q, keys, weights, budget // size, size)
        return picks if size == 1 else indexer.with_tail(picks, size, self._positions[:, None, None])

    def pick_blocks(self, q: Tensor, keys: Tensor, count: int, size: int, local: int) -> Tensor:
        """`[tokens, heads, count * size]`: the tokens of the blocks that `indexer.pick_blocks` finds."""

        def pick() -> Tensor:
            picks = torch.arange(count, dtype=torch.int32, device=self.device).repeat(*q.shape[:2], 1)
            if self.longest > count * size:
                all_keys = self.buffer().filled_from(keys).float()
                for whole in self.buffer().spans:
                    indexer.pick_blocks(q, all_keys, whole.between(count * size, whole.stop), size, local, picks)
            return picks

        return indexer.tokens_in(self._kept(pick), size, self._positions[:, None, None])

    def _kept(self, pick: Callable[[], Tensor]) -> Tensor:
        """Under `keep_attention`, a checkpoint keeps the picks too."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return kept_or_computed(pick)
