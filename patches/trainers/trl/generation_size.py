"""GRPO's and RLOO's configs work out the size of a generation from the number of ranks. Here it follows the replicas.

A config takes `generation_batch_size` or `steps_per_generation` and fills in the other. What the user set must stay, so
the patch notes which one that was.
"""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from mm_fsdp_ops.core.patching import Editor

_NOTE = "_mm_fsdp_ops_has_own_generation_batch_size"


def install(editor: Editor) -> None:
    def noting(stock: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(stock)
        def post_init(arguments: Any) -> None:
            if hasattr(arguments, "steps_per_generation"):  # TRL calls this first, and fills in the sizes afterwards.
                vars(arguments).setdefault(_NOTE, getattr(arguments, "generation_batch_size", None) is not None)
            stock(arguments)

        return post_init

    editor.wrap("transformers.training_args:TrainingArguments.__post_init__", noting)


def obstacles(arguments: Any, ranks_per_replica: int) -> Iterator[str]:
    if ranks_per_replica > 1 and hasattr(arguments, "steps_per_generation") and _NOTE not in vars(arguments):
        yield (
            f"a {type(arguments).__name__} that was made before the patch, since it no longer shows whether you set "
            "generation_batch_size. Call apply_transformers_attention_patch() before making the config."
        )


def steps_per_generation(arguments: Any, replicas: int) -> int:
    if vars(arguments).get(_NOTE):
        return arguments.generation_batch_size // (arguments.per_device_train_batch_size * replicas)
    return getattr(arguments, "steps_per_generation", arguments.gradient_accumulation_steps)


def resize(trainer: Any, replicas: int) -> None:
    steps = steps_per_generation(trainer.args, replicas)
    answers = trainer.args.per_device_train_batch_size * steps * replicas
    if hasattr(trainer.args, "steps_per_generation"):
        trainer.args = copy.copy(trainer.args)  # The user may give the config to another trainer.
        trainer.args.steps_per_generation, trainer.args.generation_batch_size = steps, answers

    # The logged table holds the answers of one generation.
    new_log: Callable[[], deque[Any]] = functools.partial(deque, maxlen=answers)
    for name, log in trainer._logs.items():
        if isinstance(log, deque):
            trainer._logs[name] = new_log()
        else:
            log.default_factory = new_log
