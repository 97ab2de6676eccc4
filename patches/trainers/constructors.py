"""Hands over each transformers `Trainer` that a program makes, once its outermost constructor is done."""

import functools
from collections.abc import Callable
from typing import Any

from mm_fsdp_ops.core.patching import locate, subclasses_of


def call_on_new_trainers(action: Callable[[Any], object]) -> None:
    """This holds for the rest of the process, and for subclasses that are defined later."""
    base = locate("transformers.trainer:Trainer")

    def watch(trainer_class: Any) -> None:
        own_constructor = vars(trainer_class).get("__init__")

        @functools.wraps(trainer_class.__init__)
        def constructor(self: Any, *args: Any, **kwargs: Any) -> None:
            is_outermost = type(self) is trainer_class
            if own_constructor is None:
                super(trainer_class, self).__init__(*args, **kwargs)
            else:
                own_constructor(self, *args, **kwargs)
            if is_outermost:
                action(self)

        trainer_class.__init__ = constructor

    def watch_subclass(subclass: type, **options: Any) -> None:
        super(base, subclass).__init_subclass__(**options)
        watch(subclass)

    for trainer_class in base, *subclasses_of(base):
        watch(trainer_class)
    base.__init_subclass__ = classmethod(watch_subclass)
