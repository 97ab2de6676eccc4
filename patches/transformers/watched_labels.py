"""Labels that notice when a head hands them to torch's `cross_entropy`, and can skip that call.

A head's plain cross entropy is replaced by the exact one, so computing it would only waste time. The head still runs
all its other code, and so a term that it adds later is seen and not dropped.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)
_ONLY_MOVE_VALUES = {"__getitem__", "clone", "contiguous", "flatten", "long", "pad", "reshape", "roll", "to", "view"}


class Watch:
    """Give the head `watched(labels)` in the place of its labels."""

    def __init__(self, skips: bool) -> None:
        self.skips = skips
        self.result: Tensor | None = None
        """What the first plain call returned. If it was skipped, this is a zero."""

    @torch.compiler.disable
    def watched(self, labels: Tensor) -> Tensor:
        watched = labels.as_subclass(_WatchedLabels)
        watched.watch, watched.plain = self, labels
        return watched

    def gave(self, loss: Tensor) -> bool:
        """Whether the loss is that result, with nothing added to it in place."""
        return loss is self.result and loss._version == 0

    def cross_entropy(self, *args: Any, **kwargs: Any) -> Tensor:
        given = _CROSS_ENTROPY.bind(*args, **kwargs).arguments
        logits, options = given["input"], list(given)[2:]
        is_plain = given.get("weight") is None and all(
            given[name] == _CROSS_ENTROPY.parameters[name].default for name in options
        )
        if not is_plain or self.result is not None:
            return functional.cross_entropy(*args, **kwargs)
        with torch.inference_mode(False):  # Only then does a tensor count its versions.
            zero = torch.zeros((), dtype=logits.dtype, device=logits.device)
        self.result = zero if self.skips else functional.cross_entropy(*args, **kwargs).clone()
        return self.result


class _WatchedLabels(Tensor):
    acts_before_deferred_logits = True
    watch: Watch
    plain: Tensor

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch = next(leaf.watch for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        stays_watched = func.__name__ in _ONLY_MOVE_VALUES and isinstance(args[0], cls)
        args, kwargs = tree_map_only(cls, lambda labels: labels.plain, (args, kwargs or {}))
        if func is functional.cross_entropy:
            return watch.cross_entropy(*args, **kwargs)
        result = func(*args, **kwargs)
        return watch.watched(result) if stays_watched else result
