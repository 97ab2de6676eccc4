"""A sampler's place in the data: the steps that it leads to, and its form in a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.sequence.corpus import Corpus, checked_integer
from mm_fsdp_ops.sequence.packing import EpochPacks, plan_steps

FORMAT, COUNTED = 1, 2
"""Format 2 says that the sampler counted the epochs itself, so that a resumed loop passes the finished ones first.

A key could not say so: torch.distributed.checkpoint loads only the keys that a new sampler has, and needs them all.
"""


class Position(NamedTuple):
    """An epoch runs in one leg, or in a further one each time it is resumed on another number of replicas."""

    epoch: int
    dp_sizes: tuple[int, ...]
    """The number of replicas in each leg."""
    steps: tuple[int, ...] = (0,)
    """The steps that were taken in each leg."""

    def advanced(self, steps: int) -> Position:
        return self._replace(steps=(*self.steps[:-1], self.steps[-1] + steps))

    def for_dp_size(self, dp_size: int) -> Position:
        if dp_size == self.dp_sizes[-1]:
            return self
        legs = len(self.steps) if self.steps[-1] else len(self.steps) - 1  # A leg with no steps is dropped.
        return Position(self.epoch, (*self.dp_sizes[:legs], dp_size), (*self.steps[:legs], 0))


def packs_left(position: Position, corpus: Corpus, seed: int) -> EpochPacks:
    """Each leg packs the documents that the legs before it did not use."""
    documents = corpus.kept()
    for leg, (dp_size, taken) in enumerate(zip(position.dp_sizes, position.steps, strict=True)):
        steps = plan_steps(corpus.sizes(documents), corpus.max_tokens, dp_size, (seed, position.epoch, leg))
        if taken > len(steps.packs):
            raise InputError(f"The state is at step {taken} of {len(steps.packs)}. Load it as state_dict returned it.")
        steps = steps._replace(documents=documents[steps.documents])
        if leg + 1 < len(position.steps):
            documents = steps.after(taken)
    steps = steps._replace(packs=steps.packs[taken:])
    return steps if corpus.groups is None else corpus.groups.as_documents(steps)


def settings_of(corpus: Corpus, seed: int) -> dict[str, Any]:
    """What a sampler must share with the one whose state it loads."""
    return {"lengths": corpus.digest, "max_tokens": corpus.max_tokens, "overlong": corpus.overlong, "seed": seed}


def state_of(position: Position, settings: Mapping[str, Any], counted: bool = False, peeks: int = 0) -> dict[str, Any]:
    place = {"epoch": position.epoch, "dp_sizes": list(position.dp_sizes), "steps": list(position.steps)}
    state = {"format": COUNTED if counted and position.epoch else FORMAT, **settings, **place}
    if peeks:
        state["looks"] = peeks
    return state


def read_position(state: Any, settings: Mapping[str, Any]) -> Position:
    if isinstance(state, Mapping) and state.get("format", FORMAT) not in (FORMAT, COUNTED):
        raise InputError(
            f"The sampler's state has format {state['format']!r}, and this release reads {FORMAT} and {COUNTED}. "
            "Upgrade mm_fsdp_ops."
        )
    if not isinstance(state, Mapping) or not {"format", *settings, *Position._fields} <= state.keys():
        raise InputError("This is not a PackingSampler's state. Pass what its state_dict returned.")
    for name, value in settings.items():
        if state[name] != value:
            saved = (
                "other lengths, media_costs or groups"
                if name == "lengths"
                else f"{name}={state[name]!r}, not {value!r}"
            )
            raise InputError(
                f"The state was saved with {saved}, so it names other documents. Make the sampler as it was, or "
                "start a new epoch with set_epoch and load no state."
            )
    sizes, steps = state["dp_sizes"], state["steps"]
    if not (isinstance(sizes, (list, tuple)) and isinstance(steps, (list, tuple)) and len(sizes) == len(steps) > 0):
        raise InputError("The state's dp_sizes and steps are not lists of one length. Load it as it was saved.")
    return Position(
        checked_integer(state["epoch"], "The state's epoch", 0),
        tuple(checked_integer(size, "One of the state's dp_sizes", 1) for size in sizes),
        tuple(checked_integer(count, "One of the state's steps", 0) for count in steps),
    )
