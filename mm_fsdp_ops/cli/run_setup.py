"""What `run` sets up in its own process and in each Python child, and how it learns what they have done."""

import json
import os
from collections import deque
from contextlib import ExitStack, suppress
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mm_fsdp_ops as mm
from mm_fsdp_ops.cli import output
from mm_fsdp_ops.core.imports import after_import

VARIABLE = "MM_FSDP_OPS_RUN"
"""Holds the options for the children. Only a process that was started below `run` reads it."""
_CHILD_PATH = Path(__file__).with_name("child_path")
_until_exit = ExitStack()


class Event(Enum):
    ATTENDED = "attended"
    FUSED = "fused"
    PARALLELIZED = "parallelized"


class RunOptions(NamedTuple):
    backend: str
    strict: bool
    fuse: bool
    ulysses_size: int
    ring_size: int
    events_folder: str
    """Any process of the run makes an empty file here for each kind of event."""

    @property
    def is_parallel(self) -> bool:
        return self.ulysses_size * self.ring_size > 1

    def note(self, event: Event) -> None:
        with suppress(FileNotFoundError):  # A child may outlive the run, or be on another node.
            Path(self.events_folder, event.value).touch()

    def has_seen(self, event: Event) -> bool:
        return Path(self.events_folder, event.value).exists()


def reach_children(options: RunOptions) -> None:
    """A Python process that is started from now on calls `join_parent` when it imports transformers."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_CHILD_PATH), os.environ.get("PYTHONPATH")]))
    os.environ[VARIABLE] = json.dumps(options)


def join_parent() -> None:
    if VARIABLE in os.environ:
        set_up(RunOptions(*json.loads(os.environ[VARIABLE])))


def set_up(options: RunOptions) -> None:
    """Change this process for the rest of its life."""
    from mm_fsdp_ops.ops.attention.routing import recording
    from mm_fsdp_ops.patches.trainers.constructors import call_on_new_trainers
    from mm_fsdp_ops.training.fuse import fusing_loaded_models

    mm.apply_transformers_attention_patch(options.backend, options.strict)
    _until_exit.enter_context(recording(_LatestRoute(options)))
    if options.fuse:
        _until_exit.enter_context(fusing_loaded_models(partial(_show_fused, options)))
    after_import("transformers.trainer", partial(call_on_new_trainers, partial(_serve_trainer, options)))


class _LatestRoute(deque):
    def __init__(self, options: RunOptions) -> None:
        super().__init__(maxlen=1)
        self._options = options

    def append(self, route: Any) -> None:
        if not self:
            self._options.note(Event.ATTENDED)
        super().append(route)


def _show_fused(options: RunOptions, report: object) -> None:
    output.say(report, err=True)
    options.note(Event.FUSED)


def _serve_trainer(options: RunOptions, trainer: Any) -> None:
    from mm_fsdp_ops.patches.trainers.transformers_trainer import require_our_attention

    require_our_attention(trainer)
    if options.is_parallel:
        mm.parallelize_trainer(trainer, options.ulysses_size, options.ring_size)
        options.note(Event.PARALLELIZED)
        sizes = f"a ring of {options.ring_size} and Ulysses groups of {options.ulysses_size}"
        output.say(f"note: {type(trainer).__name__} runs on {sizes}. Its batch size counts for a replica.", err=True)
