"""A batch sampler that gives each data-parallel replica packs of whole documents."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import Dataset, Sampler

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.sequence import read_ahead
from mm_fsdp_ops.sequence.corpus import Truncated, checked_integer, read_corpus
from mm_fsdp_ops.sequence.packing import count_steps
from mm_fsdp_ops.sequence.passes import Pass, Reader, Turn
from mm_fsdp_ops.sequence.read_ahead import Purpose
from mm_fsdp_ops.sequence.sampler_state import COUNTED, Position, position_in, settings_of, state_of, steps_from


class PackingSampler(Sampler[list[int]]):
    """A `batch_sampler` that yields this replica's packs, each a list of indices. It needs no process group.

    Over all replicas, an epoch uses each document whole and exactly once, and the packs of one step have nearly equal
    work. `len` is the number of packs in an epoch, the same for every replica and epoch. A pack is empty only if there
    are fewer documents than packs; `pack_samples` turns it into a batch that adds nothing to the loss.

    Each loop over the sampler yields the next epoch, unless `set_epoch` chooses one. A peek at one batch, as with
    `next(iter(loader))`, does not advance the epoch.

    Args:
        lengths: The number of tokens in each document, as a list, an array, a tensor or a column of `datasets`. Or the
            samples themselves, which are then read once to count their `input_ids`.
        max_tokens: The most tokens in a pack. Under context parallelism, the ranks of a replica share them.
        dp_rank, dp_size: This rank's replica and the number of replicas, as in the parallel state.
        seed: Decides the packs and their order, together with the epoch. Pass the same on every rank.
        overlong: What to do with a document of more than `max_tokens`: "raise", "drop" it from every epoch, or
            "truncate" it. For the last, read the samples from `truncate(dataset)`.

    Raises:
        InputError: If an argument is malformed, a length is negative, every length is 1, a document is too long, or
            there are fewer documents than replicas. The message has the document's index.
    """

    def __init__(
        self,
        lengths: Any,
        max_tokens: int,
        *,
        dp_rank: int = 0,
        dp_size: int = 1,
        seed: int = 0,
        overlong: str = "raise",
    ) -> None:
        self._corpus, self._seed = read_corpus(lengths, max_tokens, overlong), checked_integer(seed, "seed", 0)
        self._dp_rank, self._dp_size = checked_integer(dp_rank, "dp_rank", 0), checked_integer(dp_size, "dp_size", 1)
        if self._dp_rank >= self._dp_size:
            raise InputError(f"dp_rank is {dp_rank}, but dp_size is {dp_size}. Pass state.dp_rank and state.dp_size.")
        if len(kept := self._corpus.kept()) < self._dp_size:
            raise InputError(
                f"There are {len(kept)} documents to pack, fewer than the {dp_size} replicas. Pass more documents, or "
                "make fewer replicas with a larger ring_size."
            )
        self._length = count_steps(self._corpus.sizes(kept), self._corpus.max_tokens, self._dp_size)
        self._awaits_truncation = self._corpus.needs_truncation()
        self._turn, self._epoch_was_set = Turn(), False
        self._first_epoch = 0
        """Where a loop that sets no epochs began. It is 0 unless that loop took over from one that did set them."""
        self._saved_looks = 0
        self._loaded: Position | None = None
        self._before_the_loop: Position | None = None
        """The loaded position, until the loop first sets an epoch."""
        self._pass: Pass | None = None
        """The iteration that started or moved last."""
        self._open: weakref.WeakKeyDictionary[Iterator[list[int]], Pass] = weakref.WeakKeyDictionary()
        """This epoch's iterations that somebody still holds."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_open"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _open=weakref.WeakKeyDictionary())

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[int]]:
        if self._awaits_truncation:
            raise InputError(
                "A sampler yields only indices, so with overlong='truncate' the dataset must cut the tokens. Read the "
                "samples from sampler.truncate(dataset)."
            )
        purpose = read_ahead.purpose_of_iteration()
        if purpose is Purpose.PEEK:
            started = self._new_pass(purpose)
        else:
            if self._epoch_was_set:
                self._end_pass()
            started = self._pass = self._new_pass(purpose)
            self._turn = started.turn
        reader = Reader(started, self._moved)
        self._open[reader] = started
        return reader

    def _new_pass(self, purpose: Purpose) -> Pass:
        turn, counts_epochs = self._next_turn(), not self._epoch_was_set
        start = self._start_of(turn.epoch)
        is_look = counts_epochs and purpose is Purpose.LOOP and turn.epoch == 0 and turn.looks < self._saved_looks
        # A loop that restarts the loader in `except StopIteration` counts steps, and expects a batch at once.
        restarts = counts_epochs and sys.exc_info()[0] is StopIteration
        needs_a_batch = purpose is Purpose.PEEK or (counts_epochs and purpose is Purpose.ONE_BATCH) or is_look
        if start is self._loaded and (needs_a_batch or restarts):
            if not len(steps_from(start, self._corpus, self._seed).packs):
                start = Position(start.epoch + 1, (self._dp_size,))
            if restarts:
                turn = turn._replace(epoch=start.epoch)
        plan = functools.partial(steps_from, start, self._corpus, self._seed)
        started = Pass(turn, start, plan if needs_a_batch or start.epoch == turn.epoch else None, self._dp_rank)
        started.purpose, started.is_look = purpose, is_look
        return started

    def _next_turn(self) -> Turn:
        if self._epoch_was_set or self._pass is None:
            return self._turn
        return self._pass.next_turn(self._first_epoch)

    def _start_of(self, epoch: int) -> Position:
        """The loaded position, until the loop is past its epoch."""
        if self._loaded is not None and epoch <= self._loaded.epoch:
            return self._loaded
        return Position(epoch, (self._dp_size,))

    def _moved(self, reader: Iterator[list[int]]) -> None:
        moved = self._open.get(reader)
        if moved is None:
            return
        if moved.is_under_way and moved.purpose is not Purpose.LOOP:
            if read_ahead.called_by_persistent_workers():
                raise UnsupportedError(
                    "A look at one batch has restarted the loop's own iteration, because a loader with "
                    "persistent_workers has only one. Look at the data before the loop, or through another loader."
                )
            moved.purpose, moved.turn = Purpose.LOOP, moved.turn._replace(epoch=moved.start.epoch)
        if moved.is_under_way and moved.is_look:
            if moved.start.epoch:
                raise UnsupportedError(
                    "The run that saved the sampler's state looked at one batch before its loop, and this one does "
                    "not, so the sampler cannot count the epochs. Call set_epoch(epoch) at the start of each."
                )
            moved.is_look = False
        if moved.purpose is not Purpose.PEEK:
            self._pass = moved

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that iterations yield from now on. After this call, it no longer advances by itself.

        After `load_state_dict`, epochs before the loaded one yield nothing, and the loaded one yields what is left of
        it. So a loop over all epochs resumes as it stands.

        Raises:
            InputError: If `epoch` is no integer, or is negative.
        """
        if (epoch := checked_integer(epoch, "epoch", 0)) != self._turn.epoch:
            self._end_pass()
            self._open.clear()
        if self._before_the_loop is not None and (self._pass is None or self._pass.finished):
            self._loaded, self._pass = self._before_the_loop, None  # What ran until now was a look at the data.
        self._before_the_loop = None
        if self._loaded is not None and epoch > self._loaded.epoch:
            self._loaded = None
        self._turn, self._epoch_was_set = Turn(epoch), True

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return the place after the last batch that the loop has taken, as plain data that is the same on all ranks.

        The batches that the workers of a `DataLoader` have prefetched do not count as taken.

        Args:
            consumed: The batches that the loop has taken from the current iteration. Pass it if anything but the
                `DataLoader` itself reads ahead of the loop.

        Raises:
            InputError: If `consumed` is more than the sampler has yielded.
            UnsupportedError: If `consumed` is missing, and the sampler is read ahead by an unknown number of batches;
                or if another iteration has run since the last step of one that is still under way.
        """
        current = self._pass or Pass(self._turn, self._start_of(self._turn.epoch), None, self._dp_rank)
        if any(x is not current and x.is_under_way for x in self._open.values()):
            raise UnsupportedError(
                "Two iterations over the sampler are under way, and it cannot tell which one trains. Save after the "
                "loop's next step, or look at the data through another sampler."
            )
        position = current.position(consumed)
        settings = settings_of(self._corpus, self._seed)
        if self._epoch_was_set or self._first_epoch:
            return state_of(position, settings)
        return state_of(position, settings, counted=True, looks=max(current.turn.looks, self._saved_looks))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, which any rank may have saved, when the loop that saved it runs again from its start.

        The epochs that it had finished yield nothing, and the saved one yields what is left of it.
        If `dp_size` has changed, the documents that the epoch has not used yet are packed anew.

        Raises:
            InputError: If the state is malformed, or comes from other `lengths`, `max_tokens`, `seed` or `overlong`.
        """
        loaded = position_in(state, settings_of(self._corpus, self._seed)).on(self._dp_size)
        self._saved_looks = checked_integer(state.get("looks", 0), "The state's looks", 0)
        # What ran before the load also ran before the saved loop, unless this sampler is being rolled back.
        has_been_there = self._pass is not None and self._pass.turn.epoch >= loaded.epoch and self._pass.taken > 1
        turn = Turn() if has_been_there else self._next_turn()
        # A StatefulDataLoader loads when its iteration starts, which is after the loop has set the epoch.
        if not (self._epoch_was_set and read_ahead.called_by_a_loader()):
            is_counted = state["format"] == COUNTED and not self._epoch_was_set
            self._first_epoch = 0 if is_counted else loaded.epoch
            epoch = turn.epoch if is_counted and turn.epoch <= loaded.epoch else self._first_epoch
            self._turn, self._before_the_loop = Turn(epoch, turn.looks), loaded
        self._open.clear()
        self._loaded, self._pass = loaded if self._turn.epoch <= loaded.epoch else None, None

    def truncate(self, dataset: Any) -> Dataset:
        """Return a view of `dataset` in which each over-long sample keeps its first `max_tokens` tokens.

        Every value with an entry for each token is cut. The view is for a sampler with `overlong="truncate"`. This
        reads the over-long samples once, and warns of how many lose all their targets.

        Raises:
            InputError: If the dataset does not have one sample for each length, the `input_ids` of an over-long sample
                do not have its length, or every sample loses all its targets.
        """
        view = Truncated(dataset, self._corpus)
        view.report_lost_targets()
        self._awaits_truncation = False
        return view

    def _end_pass(self) -> None:
        """A loaded position holds until a loop has run from it to the epoch's end, so a peek at a batch keeps it."""
        ended, self._pass = self._pass, None
        # A StatefulDataLoader that was saved at an epoch's end starts twice, and must find nothing left both times.
        if ended is not None and ended.finished and (ended.yielded or not self._epoch_was_set):
            self._loaded = None


def for_replica(sampler: PackingSampler, dp_rank: int, dp_size: int) -> PackingSampler:
    """A new sampler with the same settings, for one of `dp_size` replicas."""
    if sampler._dp_size > 1 and (sampler._dp_rank, sampler._dp_size) != (dp_rank, dp_size):
        raise InputError(
            f"The sampler is for replica {sampler._dp_rank} of {sampler._dp_size}, but this rank is in replica "
            f"{dp_rank} of {dp_size}. Leave out dp_rank and dp_size."
        )
    lengths, max_tokens, overlong, _ = sampler._corpus
    return PackingSampler(lengths, max_tokens, dp_rank=dp_rank, dp_size=dp_size, seed=sampler._seed, overlong=overlong)
