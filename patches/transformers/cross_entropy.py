"""Tests whether a head's own loss is the plain cross entropy of its logits, by value and by gradient."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from mm_fsdp_ops.sequence.documents import IGNORED

LOOSE_STEPS, TIGHT_STEPS, GRADIENT_STEPS = 4, 1.5, 2
"""Tolerances in steps of a dtype. The loose one is for a loss of which more is known than its value."""
CHUNK = 256
FP16_SCALE = 1024.0
_KEEP_VALUES = "ToCopyBackward", "CloneBackward", "ViewBackward", "UnsafeViewBackward", "AliasBackward"
_RUN_ONCE = "CompiledFunction", "CheckpointFunction"
Edge = tuple[Any, int]


class _Candidate(NamedTuple):
    targets: Tensor
    divisor: Tensor
    value: Tensor


class _Graph(NamedTuple):
    """What lies between a loss and the logits."""

    source: Edge | None
    """The logits, or what they are a cast or a view of. It is None if the loss is not seen to come from them."""
    nodes: set[Any]


def is_cross_entropy(loss: Tensor, logits: Tensor, readings: Sequence[Tensor], count: Any, stock: bool) -> bool:
    """Whether the loss is the cross entropy under one of these sets of targets, as a mean or as a sum over `count`."""
    # In bf16 a small extra term hides in the rounding, but not in the graph.
    if logits.shape[:-1] != readings[0].shape or type(loss.grad_fn).__name__.startswith(("Add", "Sub")):
        return False
    candidates = [x for x in _candidates(logits.detach(), readings, count) if _is_close(x.value, loss, LOOSE_STEPS)]
    if stock or not candidates or (loss.requires_grad and not logits.requires_grad):
        return stock and bool(candidates)
    source, nodes = _graph(loss, logits)
    if source is None or any(node.name().startswith(_RUN_ONCE) for node in nodes):
        return any(_is_close(value, loss, TIGHT_STEPS) for x in candidates for value in _roundings(x, logits.detach()))
    if sum(node is not None for node, _ in loss.grad_fn.next_functions) > 1:  # type: ignore[union-attr]
        return False
    if any(not node.next_functions for node in nodes):  # Some weight gets a gradient that bypasses the logits.
        return False
    with _undisturbed(logits, backup=any(isinstance(node, BackwardCFunction) for node in nodes)) as values:
        scale = FP16_SCALE if torch.float16 in (logits.dtype, loss.dtype) else 1.0
        (grad,) = torch.autograd.grad(loss, [GradientEdge(*source)], torch.full_like(loss, scale), retain_graph=True)
        step = max(torch.finfo(x.dtype).eps for x in (grad, loss))
        return any(_has_gradient(x, values, grad, scale, step) for x in candidates)


def _candidates(logits: Tensor, readings: Sequence[Tensor], count: Any) -> Iterator[_Candidate]:
    wide = logits.float().flatten(0, -2)
    for targets in (x.to(logits.device) for x in readings):
        total = torch.nn.functional.cross_entropy(wide, _in_range(targets, logits).flatten(), reduction="sum")
        for divisor in (targets != IGNORED).sum(), torch.as_tensor(count).to(total):
            yield _Candidate(targets, divisor, total / divisor)


def _in_range(targets: Tensor, logits: Tensor) -> Tensor:
    return torch.where(targets == IGNORED, IGNORED, targets.clamp(0, logits.shape[-1] - 1)).long()


def _is_close(value: Tensor, loss: Tensor, steps: float) -> bool:
    tolerance = max(steps * torch.finfo(loss.dtype).eps, 1e-5)
    return bool(torch.isclose(value.float(), loss.detach().float(), tolerance, 1e-6, equal_nan=True))


def _roundings(candidate: _Candidate, logits: Tensor) -> Iterator[Tensor]:
    """torch may add in the logits' own dtype, and the result then depends on whether the last column is there."""
    yield candidate.value
    targets = _in_range(candidate.targets, logits)
    for stop in [None] if (targets[:, -1] != IGNORED).any() else [None, -1]:
        mean = torch.nn.functional.cross_entropy(logits[:, :stop].flatten(0, 1), targets[:, :stop].flatten())
        yield mean.float() * (targets != IGNORED).sum() / candidate.divisor


def _graph(loss: Tensor, logits: Tensor) -> _Graph:
    forms: list[Edge] = [(logits.grad_fn, logits.output_nr)]
    while type(forms[-1][0]).__name__.startswith(_KEEP_VALUES):
        forms.append(forms[-1][0].next_functions[0])
    reached, nodes, pending = set(), set(), [(loss.grad_fn, loss.output_nr)]
    while pending:
        node, _ = edge = pending.pop()
        if node is not None and edge in forms:
            reached.add(forms.index(edge))
        elif node is not None and node not in nodes:
            nodes.add(node)
            pending += node.next_functions
    return _Graph(forms[max(reached)] if reached else None, nodes)


@contextmanager
def _undisturbed(logits: Tensor, backup: bool) -> Iterator[Tensor]:
    """Yields the logits' values. FSDP2's hook must not fire early, and a fused kernel may overwrite its input."""
    hooks = logits._backward_hooks or {}
    hidden, values = dict(hooks), logits.detach().clone() if backup else logits.detach()
    hooks.clear()
    try:
        yield values
    finally:
        hooks.update(hidden)
        if backup:
            logits.data.copy_(values)


def _has_gradient(candidate: _Candidate, logits: Tensor, grad: Tensor, scale: float, step: float) -> bool:
    if (candidate.targets == IGNORED).all():
        return True
    rows = logits.flatten(0, 1), grad.reshape(-1, logits.shape[-1]), candidate.targets.flatten()
    fits = []
    for values, actual, targets in zip(*(x.split(CHUNK) for x in rows), strict=True):
        expected = values.float().softmax(-1)
        # A rounded normaliser scales all of a token's probabilities.
        steps = GRADIENT_STEPS + values.float().logsumexp(-1).abs() * expected.norm(dim=-1)
        expected -= (torch.arange(values.shape[-1], device=values.device) == targets[:, None]).float()
        error = actual.float() * (candidate.divisor / scale) - expected * (targets != IGNORED)[:, None]
        fits.append((error.norm(dim=-1) <= (steps * step).clamp(min=1e-4)).all())
    return bool(torch.stack(fits).all())
