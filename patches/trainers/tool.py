"""What has to be known of a tool that builds on transformers' `Trainer`, such as LLaMA-Factory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from mm_fsdp_ops.core.errors import PatchError
from mm_fsdp_ops.core.patching import locate

WITHOUT_RING = "or leave out --ring and --ulysses."


@dataclass(frozen=True)
class Tool:
    """Each obstacle ends a sentence that begins "cannot serve", and then gives the remedy."""

    name: str
    package: str
    release: str
    """The one that the tests run."""
    hooks: tuple[str, ...]
    """What sharding relies on, as paths for `locate`."""
    attention_remedy: str
    """How to make the tool ask for flash attention."""
    mixin: type
    """Goes in front of the methods for the causal-LM loss."""
    obstacles_to_sharding: Callable[[Any], Iterable[str]]
    obstacles_to_the_patch: Callable[[Any], Iterable[str]] = lambda trainer: ()

    def has_made(self, trainer: Any) -> bool:
        return any(parent.__module__.partition(".")[0] == self.package for parent in type(trainer).__mro__)

    def require_hooks(self) -> None:
        for hook in self.hooks:
            try:
                locate(hook)
            except PatchError as error:
                raise self.has_changed(hook) from error

    def has_changed(self, hook: str) -> PatchError:
        return PatchError(
            f"This release of {self.name} has changed {hook}. Install {self.release}, which we have run, {WITHOUT_RING}"
        )
