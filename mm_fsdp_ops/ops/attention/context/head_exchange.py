"""Ulysses' all-to-all: from this rank's tokens of all heads to all tokens of its heads, and back. It does not block.

On the wire a token is one record that holds all its tensors, so what arrives is in order and needs no copy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.core import ranges


class Cut(NamedTuple):
    """The heads of one tensor that an exchange carries for each rank, and the size of a head."""

    by_rank: Sequence[range]
    width: int

    @property
    def stride(self) -> int | None:
        """From one rank's heads to the next rank's, if they are evenly spaced, equally many and not shared."""
        first, second = self.by_rank[:2]
        stride = second.start - first.start
        even = all(x == range(first.start + i * stride, first.stop + i * stride) for i, x in enumerate(self.by_rank))
        return stride if even and stride >= len(first) else None


class HeadExchange:
    def __init__(self, group: dist.ProcessGroup, tokens: Sequence[int], rows: int, cuts: Sequence[Cut]) -> None:
        """`tokens` has the length of a row on each rank, and `cuts` one entry for each tensor."""
        self._group, self._rank, self._tokens, self._rows, self._cuts = group, group.rank(), tokens, rows, cuts
        record = [rows * sum(len(cut.by_rank[rank]) * cut.width for cut in cuts) for rank in range(len(tokens))]
        self._my_tokens = [tokens[self._rank] * size for size in record]
        self._my_heads = [count * record[self._rank] for count in tokens]
        self._strides = [cut.stride for cut in cuts]

    def elements_sent(self, to_heads: bool) -> int:
        splits = self._my_tokens if to_heads else self._my_heads
        return sum(splits) - splits[self._rank]

    def to_heads(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Start sending `[B, my tokens, N, D]` tensors. The result waits, and gives `[B, all tokens, my heads, D]`."""
        sent = tensors[0].new_empty(sum(self._my_tokens))
        for _, field, heads in self._beside(sent, tensors):
            field.copy_(heads)
        arrival = self._start(sent, self._my_tokens, self._my_heads)
        return lambda: self._fields(arrival(), sum(self._tokens), self._rank)

    def to_tokens(self, tensors: list[Tensor], results: Sequence[Tensor], summed: Sequence[bool]) -> Callable[[], None]:
        """The reverse, which empties `tensors`. The result waits, and fills these heads of `results`, or adds."""
        if len(tensors) == 1:
            sent = tensors.pop().transpose(0, 1).contiguous().view(-1)
        else:
            sent = tensors[0].new_empty(sum(self._my_heads))
            for field in self._fields(sent, sum(self._tokens), self._rank):
                field.copy_(tensors.pop(0))
        arrival = self._start(sent, self._my_heads, self._my_tokens)

        def finish() -> None:
            for number, field, heads in self._beside(arrival(), results):
                (heads.add_ if summed[number] else heads.copy_)(field)

        return finish

    def _start(self, sent: Tensor, outgoing: list[int], incoming: list[int]) -> Callable[[], Tensor]:
        received = sent.new_empty(sum(incoming))
        work = dist.all_to_all_single(received, sent, incoming, outgoing, group=self._group, async_op=True)
        running = [(work, received, sent)]

        def wait() -> Tensor:
            work, received, _ = running.pop()
            with ranges.named(ranges.EXCHANGE):
                work.wait()
            return received

        return wait

    def _fields(self, buffer: Tensor, tokens: int, rank: int) -> list[Tensor]:
        """`[B, tokens, N, D]` views of the records in a buffer, for that rank's heads."""
        channels = [len(cut.by_rank[rank]) * cut.width for cut in self._cuts]
        parts = buffer.view(tokens, self._rows, sum(channels)).transpose(0, 1).split(channels, 2)
        return [x.unflatten(2, (len(cut.by_rank[rank]), cut.width)) for x, cut in zip(parts, self._cuts, strict=True)]

    def _beside(self, buffer: Tensor, tensors: Sequence[Tensor]) -> Iterator[tuple[int, Tensor, Tensor]]:
        """A tensor's number, and views of the same heads in a buffer of this rank's tokens and in that tensor.

        Evenly spaced heads take one pair of views for all ranks, and so one copy.
        """
        ranks, tokens = len(self._tokens), self._tokens[self._rank]
        if None not in self._strides:
            for number, field in enumerate(self._fields(buffer, ranks * tokens, 0)):
                if first := self._cuts[number].by_rank[0]:
                    heads = tensors[number][:, :, first.start :].unfold(2, len(first), self._strides[number] or 1)
                    yield number, field.unflatten(1, (ranks, tokens)), heads[:, :, :ranks].permute(0, 2, 1, 4, 3)
            return
        for rank, part in enumerate(buffer.split(self._my_tokens)):
            for number, field in enumerate(self._fields(part, tokens, rank)):
                if theirs := self._cuts[number].by_rank[rank]:
                    yield number, field, tensors[number][:, :, theirs.start : theirs.stop]
