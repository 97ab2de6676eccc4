"""A batch sampler that gives each data-parallel replica packs of whole documents."""

import functools
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import Dataset, Sampler

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.sequence import read_ahead
from mm_fsdp_ops.sequence.corpus import Corpus, Truncated, checked_integer, read_corpus, with_groups
from mm_fsdp_ops.sequence.iteration import Iteration, IterationHandle, Turn
from mm_fsdp_ops.sequence.packing import count_steps
from mm_fsdp_ops.sequence.read_ahead import Purpose
from mm_fsdp_ops.sequence.sampler_state import COUNTED, Position, packs_left, read_position, settings_of, state_of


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
        media_costs: For each document, the number of text tokens that cost as much as encoding its images, video and
            audio. They count towards a pack's work and its `max_tokens`, but never make a document too long.
        groups: For each document, an integer or a string. Documents that have the same one stay in one pack, so that
            `shard_batch(share_prefixes=True)` finds them together.
        prefix_lengths: For each document, how many of its first tokens its whole group has in common. They then count
            once towards `max_tokens`. "auto" compares the samples themselves, and finds prefixes at any depth. It does
            not compare media, so give a group the same ones. A group that is too long raises, whatever `overlong` is.

    Raises:
        InputError: If an argument is malformed, a length is negative, every length is 1, a document or a group is too
            long, or there are fewer of those than replicas. The message has the document's index.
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
        media_costs: Any = None,
        groups: Any = None,
        prefix_lengths: Any = None,
    ) -> None:
        corpus = lengths if isinstance(lengths, Corpus) else read_corpus(lengths, max_tokens, overlong, media_costs)
        if groups is None and prefix_lengths is not None:
            raise InputError("prefix_lengths counts what the documents of a group share. Pass groups too.")
        self._corpus = corpus if groups is None else with_groups(corpus, groups, prefix_lengths, lengths)
        self._seed = checked_integer(seed, "seed", 0)
        self._dp_rank = checked_integer(dp_rank, "dp_rank", 0)
        self._dp_size = checked_integer(dp_size, "dp_size", 1)
        if self._dp_rank >= self._dp_size:
            raise InputError(f"dp_rank is {dp_rank}, but dp_size is {dp_size}. Pass state.dp_rank and state.dp_size.")
        kept = self._corpus.kept()
        if len(kept) < self._dp_size:
            raise InputError(
                f"There are {len(kept)} documents to pack, fewer than the {dp_size} replicas. Pass more documents, or "
                "make fewer replicas with a larger ring_size."
            )
        self._length = count_steps(self._corpus.sizes(kept), self._corpus.max_tokens, self._dp_size)
        self._awaits_truncation = self._corpus.needs_truncation()
        self._turn, self._epoch_was_set = Turn(), False
        self._first_epoch = 0
        """Where a loop that sets no epochs began. It is 0 unless that loop took over from one that did set them."""
        self._saved_peeks = 0
        self._loaded: Position | None = None
        self._loaded_until_set_epoch: Position | None = None
        self._current: Iteration | None = None
        """The iteration that started or moved last."""
        self._open: weakref.WeakKeyDictionary[Iterator[list[int]], Iteration] = weakref.WeakKeyDictionary()
        """This epoch's iterations that somebody still holds."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_open"}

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
            started = self._new_iteration(purpose)
        else:
            if self._epoch_was_set:
                self._end_iteration()
            started = self._current = self._new_iteration(purpose)
            self._turn = started.turn
        handle = IterationHandle(started, self._on_move)
        self._open[handle] = started
        return handle

    def _new_iteration(self, purpose: Purpose) -> Iteration:
        turn = self._next_turn()
        start = self._start_of(turn.epoch)
        needs_a_batch = purpose is Purpose.PEEK
        replays_a_peek = restarts = False
        if not self._epoch_was_set:
            replays_a_peek = purpose is Purpose.LOOP and turn.epoch == 0 and turn.peeks < self._saved_peeks
            needs_a_batch = purpose is not Purpose.LOOP or replays_a_peek
            # A loop that restarts the loader in `except StopIteration` counts steps, and expects a batch at once.
            restarts = sys.exc_info()[0] is StopIteration
        if start is self._loaded and (needs_a_batch or restarts):
            if not len(packs_left(start, self._corpus, self._seed).packs):
                start = Position(start.epoch + 1, (self._dp_size,))
            if restarts:
                turn = turn._replace(epoch=start.epoch)
        plan = None  # An epoch that was finished before the state was saved yields nothing.
        if needs_a_batch or start.epoch == turn.epoch:
            plan = functools.partial(packs_left, start, self._corpus, self._seed)
        return Iteration(turn, start, plan, self._dp_rank, purpose, replays_a_peek)

    def _next_turn(self) -> Turn:
        if self._epoch_was_set or self._current is None:
            return self._turn
        return self._current.next_turn(self._first_epoch)

    def _start_of(self, epoch: int) -> Position:
        """The loaded position, until the loop is past its epoch."""
        if self._loaded is not None and epoch <= self._loaded.epoch:
            return self._loaded
        return Position(epoch, (self._dp_size,))

    def _on_move(self, handle: Iterator[list[int]]) -> None:
        """An iteration that takes a second batch is no peek, whatever it looked like at its start."""
        moved = self._open.get(handle)
        if moved is None:
            return
        if moved.is_under_way and moved.purpose is not Purpose.LOOP:
            if read_ahead.called_by_persistent_workers():
                raise UnsupportedError(
                    "A look at one batch has restarted the loop's own iteration, because a loader with "
                    "persistent_workers has only one. Look at the data before the loop, or through another loader."
                )
            moved.purpose, moved.turn = Purpose.LOOP, moved.turn._replace(epoch=moved.start.epoch)
        if moved.is_under_way and moved.replays_a_peek:
            if moved.start.epoch:
                raise UnsupportedError(
                    "The run that saved the sampler's state looked at one batch before its loop, and this one does "
                    "not, so the sampler cannot count the epochs. Call set_epoch(epoch) at the start of each."
                )
            moved.replays_a_peek = False
        if moved.purpose is not Purpose.PEEK:
            self._current = moved

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that iterations yield from now on. After this call, it no longer advances by itself.

        After `load_state_dict`, epochs before the loaded one yield nothing, and the loaded one yields what is left of
        it. So a loop that starts from epoch 0 resumes at the right place.

        Raises:
            InputError: If `epoch` is no integer, or is negative.
        """
        epoch = checked_integer(epoch, "epoch", 0)
        if epoch != self._turn.epoch:
            self._end_iteration()
            self._open.clear()
        if self._loaded_until_set_epoch is not None and (self._current is None or self._current.finished):
            self._loaded, self._current = self._loaded_until_set_epoch, None  # What ran until now was a peek.
        self._loaded_until_set_epoch = None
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
                or if a second iterator has been read since the training loop's last batch.
        """
        current = self._current or Iteration(self._turn, self._start_of(self._turn.epoch), None, self._dp_rank)
        if any(other is not current and other.is_under_way for other in self._open.values()):
            raise UnsupportedError(
                "Two iterations over the sampler are under way, and it cannot tell which one trains. Save after the "
                "loop's next step, or look at the data through another sampler."
            )
        position = current.position(consumed)
        settings = settings_of(self._corpus, self._seed)
        if self._epoch_was_set or self._first_epoch:
            return state_of(position, settings)
        return state_of(position, settings, counted=True, peeks=max(current.turn.peeks, self._saved_peeks))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, which any rank may have saved. Then run the same loop, from its first epoch.

        The epochs that it had finished yield nothing, and the saved one yields what is left of it.
        If `dp_size` has changed, the documents that the epoch has not used yet are packed anew.

        Raises:
            InputError: If the state is malformed, or comes from other `lengths`, `max_tokens`, `seed` or `overlong`.
        """
        loaded = read_position(state, settings_of(self._corpus, self._seed)).for_dp_size(self._dp_size)
        self._saved_peeks = checked_integer(state.get("looks", 0), "The state's looks", 0)
        # What ran before the load also ran before the saved loop, unless this sampler is being rolled back.
        last = self._current
        is_rollback = last is not None and last.turn.epoch >= loaded.epoch and last.taken > 1
        turn = Turn() if is_rollback else self._next_turn()
        # A StatefulDataLoader loads when its iteration starts, which is after the loop has set the epoch.
        if not (self._epoch_was_set and read_ahead.called_by_a_loader()):
            is_counted = state["format"] == COUNTED and not self._epoch_was_set
            self._first_epoch = 0 if is_counted else loaded.epoch
            epoch = turn.epoch if is_counted and turn.epoch <= loaded.epoch else self._first_epoch
            self._turn, self._loaded_until_set_epoch = Turn(epoch, turn.peeks), loaded
        self._open.clear()
        self._loaded = loaded if self._turn.epoch <= loaded.epoch else None
        self._current = None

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

    def _end_iteration(self) -> None:
        """A loaded position holds until a loop has run from it to the epoch's end, so a peek at a batch keeps it."""
        ended, self._current = self._current, None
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
    corpus = sampler._corpus
    return PackingSampler(corpus, corpus.max_tokens, dp_rank=dp_rank, dp_size=dp_size, seed=sampler._seed)
