"""Recognises RMSNorm in its variants."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mm_fsdp_ops.ops import rms_norm, swiglu
from mm_fsdp_ops.ops.rms_norm.cases import formula as plain_norm
from mm_fsdp_ops.ops.swiglu.cases import formula as plain_swiglu
from mm_fsdp_ops.ops.tokenwise.kernel import DTYPES, leave_to_stock, run
from mm_fsdp_ops.patches.fusion.probe import (
    SIDE_EFFECTS,
    agree,
    behaviour,
    has_side_effects,
    is_plain,
    settings_of,
    spread,
    stand_in,
)
from mm_fsdp_ops.patches.fusion.swap import Finding

LARGEST_EPSILON = 0.1
LEADING = (23,), (3, 5), (2, 3, 4)
"""The inputs' shapes, but for the last dimension."""
WIDTHS_WITH_NO_WEIGHT = 24, 56, 40


class Form(NamedTuple):
    epsilon: float
    weight: str | None
    """The name of its weight."""
    offset: int
    """It scales by the weight plus this."""
    gate: str | None
    """If it takes a gate too, the activation of the gate that multiplies the result."""
    group: int | None
    """If it normalises the channels in groups, their size."""

    @property
    def gated(self) -> bool:
        return self.gate is not None

    def __str__(self) -> str:
        scale = "" if self.weight is None else " * (1 + w)" if self.offset else " * w"
        groups = f" in groups of {self.group}" if self.group else ""
        return f"norm(x{groups}){scale}{f' * {self.gate}(gate)' * self.gated}"

    def compute(self, norm: Any, activate: Any, weight: Tensor | None, x: Tensor, gate: Tensor | None = None) -> Any:
        if weight is None:
            weight = x.new_ones(x.shape[-1])
        elif self.offset or weight.dtype != x.dtype:  # In bf16, adding 1 would round a small weight away.
            weight = weight.float() + self.offset if self.offset else weight.float()
        if self.group is None:
            y = norm(x, weight, self.epsilon)
        else:
            y = norm(x.unflatten(-1, (-1, self.group)).float(), x.new_ones(self.group).float(), self.epsilon)
            y = None if y is None else y.flatten(-2) * weight
        if y is None or gate is None:
            return y
        if self.gate == "sigmoid":
            return y * gate.float().sigmoid()
        dtype = torch.promote_types(y.dtype, gate.dtype)
        return activate(gate.to(dtype), y.to(dtype))


def examine(module: nn.Module) -> Finding | None:
    """None if the module is nothing like a norm."""
    weights = dict(module.named_parameters(recurse=False))
    is_simple = len(weights) <= 1 and all(x.dim() == 1 for x in weights.values())
    is_away = any(not x.numel() for x in weights.values())
    if is_simple and not is_away and not [*module.children(), *module.buffers()]:
        name = next(iter(weights), None)
        for form in _forms(module, name):
            if all(_matches(module, form, training) for training in (True, False)):
                return Finding(SIDE_EFFECTS) if _keeps(module, form) else Finding(str(form), _Fused(module, form))
    if not re.search("RMS|Rms", type(module).__name__):
        return None
    if is_away:
        return Finding("its weight is empty, as under ZeRO-3 or FSDP1, so it cannot be tried")
    return Finding("on random weights it is no variant of RMSNorm over the last dimension that is known here")


def _forms(module: nn.Module, weight: str | None) -> Iterator[Form]:
    epsilons = {x for x in settings_of(module).values() if isinstance(x, float) and 0 < x <= LARGEST_EPSILON}
    width = len(next(module.parameters())) if weight else 0
    groups = {x for x in settings_of(module).values() if type(x) is int and 1 < x < width and not width % x}
    choices = sorted(epsilons), [weight], (0, 1) if weight else (0,), ("silu", "sigmoid", None), (None, *sorted(groups))
    return itertools.starmap(Form, itertools.product(*choices))


def _stock(module: nn.Module, form: Form, training: bool) -> Callable[..., Any]:
    return lambda weight, *inputs: stand_in(module, training, {form.weight or "": weight}).forward(*inputs)


def _matches(module: nn.Module, form: Form, training: bool) -> bool:
    functions: list[Any] = [_stock(module, form, training), partial(form.compute, plain_norm, plain_swiglu)]
    for leading, width in zip(LEADING, WIDTHS_WITH_NO_WEIGHT, strict=True):
        width = len(next(module.parameters())) if form.weight else width
        inputs = [spread(*leading, width), *[spread(*leading, width, low=-1, high=2)] * form.gated]
        if form.weight:
            weight = spread(width, 1, low=-1, high=1 + len(leading))[:, 0]
            results = [behaviour(function, [weight, *inputs]) for function in functions]
        else:
            results = [behaviour(partial(function, None), inputs) for function in functions]
        if not agree(*results):
            return False
    return True


def _keeps(module: nn.Module, form: Form) -> bool:
    weight = torch.ones(len(next(module.parameters())) if form.weight else 8)
    twins = (stand_in(module, training, {form.weight or "": weight}) for training in (True, False))
    return any(has_side_effects(twin, [weight.expand(2, -1)] * (1 + form.gated)) for twin in twins)


def _result_dtypes(module: nn.Module, form: Form) -> Iterator[tuple[tuple[torch.dtype, ...], torch.dtype]]:
    """For the dtypes of the inputs and then of the weight. Some norms promote the result, and others do not."""
    width = len(next(module.parameters())) if form.weight else 8
    for dtypes in itertools.product(DTYPES, repeat=1 + form.gated + bool(form.weight)):
        inputs = [torch.ones(2, width, dtype=dtype) for dtype in dtypes[: 1 + form.gated]]
        try:
            yield dtypes, _stock(module, form, True)(torch.ones(width, dtype=dtypes[-1]), *inputs).dtype
        except RuntimeError:
            continue


class _Fused:
    def __init__(self, module: nn.Module, form: Form) -> None:
        self._form, self._settings, self._dtypes = form, settings_of(module), dict(_result_dtypes(module, form))

    def __call__(self, module: nn.Module, stock: Any, *args: Any, **kwargs: Any) -> Any:
        form, inputs = self._form, [*args, *kwargs.values()]
        weight = getattr(module, form.weight) if form.weight else None
        tensors: list[Any] = [*inputs, *[weight] * bool(form.weight)]
        if settings_of(module) != self._settings:
            leave_to_stock("rms_norm", f"a {type(module).__name__} has changed since fuse_model")
        elif len(inputs) == 1 + form.gated and len(kwargs) < 2 and all(map(is_plain, tensors)):
            x, dtype = inputs[0], self._dtypes.get(tuple(each.dtype for each in tensors))
            if dtype and inputs[-1].shape == x.shape and (weight is None or weight.shape == x.shape[-1:]):
                y = form.compute(partial(run, rms_norm.OPERATOR), partial(run, swiglu.OPERATOR), weight, *inputs)
                if y is not None:
                    return y.to(dtype)
        return stock(*args, **kwargs)
