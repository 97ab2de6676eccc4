"""What `run` sets up in its own process and in each Python child, and how it learns what they have done."""

import atexit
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
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.imports import after_import

VARIABLE = "MM_FSDP_OPS_RUN"
"""Holds the options for the children. Only a process that was started below `run` reads it."""
_CHILD_PATH = Path(__file__).with_name("child_path")
NO_ATTENTION = (
    "no attention call of this run went through mm_fsdp_ops. Load the model with "
    'attn_implementation="flash_attention_2", and let child processes inherit the environment.'
)
_until_exit = ExitStack()
_noted_here: set["Event"] = set()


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
        if event not in _noted_here:
            _noted_here.add(event)
            with suppress(FileNotFoundError):  # A child may outlive the run, or be on another node.
                Path(self.events_folder, event.value).touch()

    def has_seen(self, event: Event) -> bool:
        return event in _noted_here or Path(self.events_folder, event.value).exists()


def reach_children(options: RunOptions) -> None:
    """A Python process that is started from now on calls `join_parent` when it imports transformers."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_CHILD_PATH), os.environ.get("PYTHONPATH")]))
    os.environ[VARIABLE] = json.dumps(options)


def join_parent() -> None:
    if VARIABLE in os.environ:
        set_up(RunOptions(*json.loads(os.environ[VARIABLE])))


def set_up(options: RunOptions) -> None:
    """Change this process for the rest of its life."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from mm_fsdp_ops.ops.attention.routing import recording
    from mm_fsdp_ops.patches.trainers.constructors import call_on_new_trainers
    from mm_fsdp_ops.training.fuse import fusing_loaded_models

    mm.apply_transformers_attention_patch(options.backend, options.strict)
    atexit.register(_until_exit.close)  # Left to the garbage collector, they would close after their modules are gone.
    register_optimizer_step_pre_hook(partial(_before_optimizer_step, options))
    _until_exit.enter_context(recording(_RouteWatcher(options)))
    if options.fuse:
        _until_exit.enter_context(fusing_loaded_models(partial(_show_fused, options)))
    after_import("transformers.trainer", partial(call_on_new_trainers, partial(_serve_trainer, options)))


def require_a_trainer_if_parallel(options: RunOptions) -> None:
    if options.is_parallel and not options.has_seen(Event.PARALLELIZED):
        raise UnsupportedError(
            "--ring and --ulysses have no effect, because the script has made no transformers Trainer. Leave them out. "
            "A loop of your own gets context parallelism from init_parallel_state and shard_batch."
        )


def _before_optimizer_step(options: RunOptions, optimizer: Any, *_: Any) -> None:
    """Stops a loop that is no `Trainer`'s, if it is about to learn without what was asked for."""
    is_settled = options.has_seen(Event.ATTENDED) and (options.has_seen(Event.PARALLELIZED) or not options.is_parallel)
    # To load a checkpoint, torch first makes the optimiser's state by a step with a learning rate of 0.
    if is_settled or all(group.get("lr") == 0 for group in optimizer.param_groups):
        return
    require_a_trainer_if_parallel(options)
    raise UnsupportedError(
        f"The script is about to update its weights, and {NO_ATTENTION} If this model is not meant to use it, leave "
        "out run, and call apply_transformers_attention_patch in the script."
    )


class _RouteWatcher(deque):
    """Takes the place of a list of routes, and keeps none."""

    def __init__(self, options: RunOptions) -> None:
        super().__init__()
        self._options = options

    def append(self, route: Any) -> None:
        self._options.note(Event.ATTENDED)


def _show_fused(options: RunOptions, report: object) -> None:
    output.say(report, err=True)
    options.note(Event.FUSED)


def _serve_trainer(options: RunOptions, trainer: Any) -> None:
    from mm_fsdp_ops.patches.trainers.tools import require_exact_under_patch

    require_exact_under_patch(trainer)
    if options.is_parallel:
        mm.parallelize_trainer(trainer, options.ulysses_size, options.ring_size)
        options.note(Event.PARALLELIZED)
        sizes = f"a ring of {options.ring_size} and Ulysses groups of {options.ulysses_size}"
        output.say(f"note: {type(trainer).__name__} runs on {sizes}. Its batch size counts for a replica.", err=True)
