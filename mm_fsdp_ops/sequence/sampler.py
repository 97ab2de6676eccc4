"""A batch sampler that gives each data-parallel replica packs of whole documents."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import Dataset, Sampler

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.sequence import read_ahead
from mm_fsdp_ops.sequence.corpus import Truncated, checked_integer, read_corpus
from mm_fsdp_ops.sequence.packing import Steps, count_steps
from mm_fsdp_ops.sequence.sampler_state import Position, position_in, settings_of, state_of, steps_from


class PackingSampler(Sampler[list[int]]):
    """A `batch_sampler` that yields this replica's packs, each a list of indices. It needs no process group.

    Over all replicas, an epoch uses each document whole and exactly once, and the packs of one step have nearly equal
    work. `len` is the number of packs in an epoch, the same for every replica and epoch. A pack is empty only if there
    are fewer documents than packs, and `pack_samples` makes of it a batch that adds nothing to the loss.

    Args:
        lengths: The number of tokens in each document, as a list, an array, a tensor or a column of `datasets`.
        max_tokens: The most tokens in a pack. Under context parallelism, the ranks of a replica share them.
        dp_rank, dp_size: This rank's replica and the number of replicas, as in the parallel state.
        seed: Decides the packs and their order, together with the epoch. Pass the same on every rank.
        overlong: What to do with a document of more than `max_tokens`: "raise", "drop" it from every epoch, or
            "truncate" it. For the last, read the samples from `truncate(dataset)`.

    Raises:
        InputError: If an argument is malformed, a length is negative, a document is too long, or there are fewer
            documents than replicas. The message has the document's index.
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
        self._epoch, self._epoch_was_set = 0, False
        self._loaded: Position | None = None
        self._before_the_loop: Position | None = None
        """The loaded position, until the loop first sets an epoch."""
        self._pass: _Pass | None = None
        """The iteration that started or moved last."""
        self._open: weakref.WeakKeyDictionary[Iterator[list[int]], _Pass] = weakref.WeakKeyDictionary()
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
        self._end_pass()
        start = self._loaded or Position(self._epoch, (self._dp_size,))
        plan = functools.partial(steps_from, start, self._corpus, self._seed)
        self._pass = _Pass(start, plan if start.epoch == self._epoch else None, self._dp_rank)
        iterator = _Iterator(self._pass, self._moved)
        self._open[iterator] = self._pass
        return iterator

    def _moved(self, iterator: Iterator[list[int]]) -> None:
        self._pass = self._open.get(iterator, self._pass)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next iteration yields. Without this call, an iteration repeats the one before.

        After `load_state_dict`, epochs before the loaded one yield nothing, and the loaded one yields what is left of
        it. So a loop over all epochs resumes as it stands.

        Raises:
            InputError: If `epoch` is no integer, or is negative.
        """
        if (epoch := checked_integer(epoch, "epoch", 0)) != self._epoch:
            self._end_pass()
            self._open.clear()
        if self._before_the_loop is not None and (self._pass is None or self._pass.finished):
            self._loaded, self._pass = self._before_the_loop, None  # What ran until now was a look at the data.
        self._before_the_loop = None
        if self._loaded is not None and epoch > self._loaded.epoch:
            self._loaded = None
        self._epoch, self._epoch_was_set = epoch, True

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
        current = self._pass or _Pass(self._loaded or Position(self._epoch, (self._dp_size,)), None, self._dp_rank)
        if any(x is not current and x.is_under_way for x in self._open.values()):
            raise UnsupportedError(
                "Two iterations over the sampler are under way, and it cannot tell which one trains. Save after the "
                "loop's next step, or look at the data through another sampler."
            )
        return state_of(current.position(consumed), settings_of(self._corpus, self._seed))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration continue from `state`, which any rank may have saved.

        If `dp_size` has changed, the documents that the epoch has not used yet are packed anew.

        Raises:
            InputError: If the state is malformed, or comes from other `lengths`, `max_tokens`, `seed` or `overlong`.
        """
        loaded = position_in(state, settings_of(self._corpus, self._seed)).on(self._dp_size)
        # A StatefulDataLoader loads when its iteration starts, which is after the loop has set the epoch.
        if not (self._epoch_was_set and read_ahead.called_by_a_loader()):
            self._epoch, self._before_the_loop = loaded.epoch, loaded
        self._open.clear()
        self._loaded, self._pass = loaded if self._epoch <= loaded.epoch else None, None

    def truncate(self, dataset: Any) -> Dataset:
        """Return a view of `dataset` in which each over-long sample keeps its first `max_tokens` tokens.

        Every value with an entry for each token is cut. The view is for a sampler with `overlong="truncate"`.

        Raises:
            InputError: If the dataset does not have one sample for each length. Reading from the view raises it for
                an over-long sample whose `input_ids` do not have its length.
        """
        view = Truncated(dataset, self._corpus)
        self._awaits_truncation = False
        return view

    def _end_pass(self) -> None:
        """A loaded position holds until a loop has run from it to the epoch's end, so a peek at a batch keeps it."""
        ended, self._pass = self._pass, None
        # A StatefulDataLoader that was saved at an epoch's end starts twice, and must find nothing left both times.
        if ended is not None and ended.finished and (ended.yielded or not self._epoch_was_set):
            self._loaded = None


class _Iterator(Iterator[list[int]]):
    """Only its reader holds it, so the sampler can tell when a loop has let go of its iteration."""

    def __init__(self, over: _Pass, on_move: Callable[[_Iterator], None]) -> None:
        self._over, self._on_move = over, on_move

    def __next__(self) -> list[int]:
        self._on_move(self)
        return next(self._over)


class _Pass(Iterator[list[int]]):
    """One iteration over a sampler. It plans on first use, since a loader makes some that it never reads."""

    def __init__(self, start: Position, plan: Callable[[], Steps] | None, dp_rank: int) -> None:
        self._start, self._plan, self._dp_rank = start, plan, dp_rank
        self._steps: Steps | None = None
        self._thread = threading.get_ident()
        self._taken: int | None = 0
        self.yielded = 0

    @property
    def finished(self) -> bool:
        taken = self.yielded if self._taken is None else self._taken
        return self._steps is not None and taken == len(self._steps.packs)

    @property
    def is_under_way(self) -> bool:
        """One batch is only a look at the data."""
        return (self._taken or 0) > 1 and not self.finished

    def __next__(self) -> list[int]:
        if self._plan is None:
            raise StopIteration
        self._steps = self._steps or self._plan()
        step, self._thread = self.yielded, threading.get_ident()
        self.yielded = min(step + 1, len(self._steps.packs))
        self._taken = read_ahead.batches_taken(step, self.yielded)
        if step == self.yielded:
            raise StopIteration
        return self._steps.pack(step, self._dp_rank).tolist()

    def position(self, consumed: int | None) -> Position:
        if consumed is not None:
            if (consumed := checked_integer(consumed, "consumed", 0)) > self.yielded:
                raise InputError(
                    f"consumed is {consumed}, but this iteration has yielded {self.yielded} packs. Count the batches "
                    "from the start of the current loop over the loader."
                )
            return self._start.advanced(consumed)
        if read_ahead.called_by_a_loader():  # A StatefulDataLoader keeps a state with each batch that it prefetches.
            return self._start.advanced(self.yielded)
        if self._taken is None or (self.yielded and self._thread != threading.get_ident()):
            raise UnsupportedError(
                "The sampler cannot tell how many of its packs were trained on, because another thread, a wrapper such "
                "as accelerate's, or a loader with in_order=False reads ahead. Keep the batches in order, count those "
                "that this loop over the loader has taken, and call state_dict(consumed=count)."
            )
        return self._start.advanced(self._taken)


def for_replica(sampler: PackingSampler, dp_rank: int, dp_size: int) -> PackingSampler:
    """A new sampler with the same settings, for one of `dp_size` replicas."""
    if sampler._dp_size > 1 and (sampler._dp_rank, sampler._dp_size) != (dp_rank, dp_size):
        raise InputError(
            f"The sampler is for replica {sampler._dp_rank} of {sampler._dp_size}, but this rank is in replica "
            f"{dp_rank} of {dp_size}. Leave out dp_rank and dp_size."
        )
    lengths, max_tokens, overlong, _ = sampler._corpus
    return PackingSampler(lengths, max_tokens, dp_rank=dp_rank, dp_size=dp_size, seed=sampler._seed, overlong=overlong)
