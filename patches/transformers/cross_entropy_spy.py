"""Labels that notice when a head hands them to torch's `cross_entropy`, and can skip that call.

A head's plain cross entropy is replaced by the exact one, so computing it would only waste time. The head still runs
all its other code, and so a term that it adds later is seen and not dropped.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)
_ONLY_MOVE_VALUES = {"__getitem__", "clone", "contiguous", "flatten", "long", "pad", "reshape", "roll", "to", "view"}


class CrossEntropySpy:
    """Give the head `attached_to(labels)` in the place of its labels."""

    def __init__(self, labels: Tensor, skips: bool) -> None:
        self._skips = skips
        self._fewest_labels = labels[..., 1:].numel()
        """A shift drops one label of each row. A call with fewer leaves out tokens, such as a prompt's."""
        self.result: Tensor | None = None
        """What the first plain call returned. If it was skipped, this is a zero."""

    @torch.compiler.disable
    def attached_to(self, labels: Tensor) -> Tensor:
        spied = labels.as_subclass(_SpiedLabels)
        spied.spy, spied.plain, spied.version = self, labels, None if labels.is_inference() else labels._version
        return spied

    def gave(self, loss: Tensor) -> bool:
        """Whether the loss is that result, with nothing added to it in place."""
        return loss is self.result and (loss.is_inference() or loss._version == 0)

    def cross_entropy(self, *args: Any, **kwargs: Any) -> Tensor:
        given = _CROSS_ENTROPY.bind(*args, **kwargs).arguments
        logits, options = given["input"], list(given)[2:]
        is_plain = given.get("weight") is None and all(
            given[name] == _CROSS_ENTROPY.parameters[name].default for name in options
        )
        if not is_plain or given["target"].numel() < self._fewest_labels or self.result is not None:
            return functional.cross_entropy(*args, **kwargs)
        with torch.inference_mode(False):  # Only then does a tensor count its versions.
            zero = torch.zeros((), dtype=logits.dtype, device=logits.device)
        self.result = zero if self._skips else functional.cross_entropy(*args, **kwargs).clone()
        return self.result


class _SpiedLabels(Tensor):
    """It stays one only while it is sliced, reshaped or moved, and never masked or written to."""

    acts_before_deferred_logits = True
    spy: CrossEntropySpy
    plain: Tensor
    version: int | None

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        spied = next(tensor for tensor in tensors if isinstance(tensor, cls))
        is_unwritten = spied.version is not None and spied.plain._version == spied.version
        args, kwargs = tree_map_only(cls, lambda labels: labels.plain, (args, kwargs or {}))
        if is_unwritten and func is functional.cross_entropy:
            return spied.spy.cross_entropy(*args, **kwargs)
        result = func(*args, **kwargs)
        only_moves = func.__name__ in _ONLY_MOVE_VALUES and len(tensors) == 1
        return spied.spy.attached_to(result) if is_unwritten and only_moves else result
