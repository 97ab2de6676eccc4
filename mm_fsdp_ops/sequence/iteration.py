"""One iteration over a sampler: how far its loop has come, and whether it counts as an epoch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.sequence import read_ahead
from mm_fsdp_ops.sequence.corpus import checked_integer
from mm_fsdp_ops.sequence.packing import EpochPacks
from mm_fsdp_ops.sequence.read_ahead import Purpose
from mm_fsdp_ops.sequence.sampler_state import Position


class Turn(NamedTuple):
    """Where an iteration comes among those of a script."""

    epoch: int = 0
    peeks: int = 0
    """How many iterations before the first epoch took only one batch. A resumed script repeats them."""


class IterationHandle(Iterator[list[int]]):
    """What `iter(sampler)` returns. The sampler holds it weakly, and so can tell when a loop has let go of it."""

    def __init__(self, iteration: Iteration, on_move: Callable[[IterationHandle], None]) -> None:
        self._iteration, self._on_move = iteration, on_move

    def __next__(self) -> list[int]:
        try:
            return next(self._iteration)
        finally:
            self._on_move(self)


class Iteration(Iterator[list[int]]):
    """One iteration over a sampler. It plans on first use, since a loader never reads some of its iterations."""

    def __init__(
        self,
        turn: Turn,
        start: Position,
        plan: Callable[[], EpochPacks] | None,
        dp_rank: int,
        purpose: Purpose = Purpose.LOOP,
        replays_a_peek: bool = False,
    ) -> None:
        self.turn, self.start, self.purpose = turn, start, purpose
        self.replays_a_peek = replays_a_peek
        """Whether the run that is being resumed took only one batch in this turn."""
        self._plan, self._dp_rank = plan, dp_rank
        self._steps: EpochPacks | None = None
        self._thread = threading.get_ident()
        self._taken: int | None = 0
        """None if something reads ahead of the loop by an unknown number of batches."""
        self._was_read = False
        self.yielded = 0

    @property
    def taken(self) -> int:
        """The batches that the loop has got, or if that is unknown, the most that it can have."""
        return self.yielded if self._taken is None else self._taken

    @property
    def finished(self) -> bool:
        return self._steps is not None and self.taken == len(self._steps.packs)

    def next_turn(self, first_epoch: int) -> Turn:
        """The turn of the iteration that follows, in a loop that sets no epochs."""
        if not self._was_read or self.purpose is not Purpose.LOOP:
            return self.turn
        took_one_batch = self._plan is not None and self.taken <= 1 and not self.finished
        if self.replays_a_peek or (took_one_batch and self.turn.epoch == first_epoch):
            return self.turn._replace(peeks=self.turn.peeks + 1)
        return self.turn._replace(epoch=self.turn.epoch + 1)

    @property
    def is_under_way(self) -> bool:
        """An iteration that has taken one batch may be only a peek."""
        return (self._taken or 0) > 1 and not self.finished

    def __next__(self) -> list[int]:
        self._was_read = True
        if self._plan is None:
            raise StopIteration
        self._steps = self._steps or self._plan()
        self._thread = threading.get_ident()
        step = self.yielded
        self.yielded = min(step + 1, len(self._steps.packs))
        self._taken = read_ahead.batches_taken(step, self.yielded)
        if step == self.yielded:
            raise StopIteration
        return self._steps.pack(step, self._dp_rank).tolist()

    def position(self, consumed: int | None) -> Position:
        if consumed is not None:
            consumed = checked_integer(consumed, "consumed", 0)
            if consumed > self.yielded:
                raise InputError(
                    f"consumed is {consumed}, but this iteration has yielded {self.yielded} packs. Count the batches "
                    "from the start of the current loop over the loader."
                )
            return self.start.advanced(consumed)
        if read_ahead.called_by_a_loader():  # A StatefulDataLoader keeps a state with each batch that it prefetches.
            return self.start.advanced(self.yielded)
        if self._taken is None or (self.yielded and self._thread != threading.get_ident()):
            raise UnsupportedError(
                "The sampler cannot tell how many of its packs were trained on, because another thread, a wrapper such "
                "as accelerate's, or a loader with in_order=False reads ahead. Keep the batches in order, count those "
                "that this loop over the loader has taken, and call state_dict(consumed=count)."
            )
        return self.start.advanced(self._taken)
