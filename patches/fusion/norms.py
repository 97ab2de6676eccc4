"""Recognises RMSNorm in its variants."""

import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mm_fsdp_ops.ops import rms_norm, swiglu
from mm_fsdp_ops.ops.rms_norm.cases import formula as plain_norm
from mm_fsdp_ops.ops.swiglu.cases import formula as plain_swiglu
from mm_fsdp_ops.ops.tokenwise.kernel import DTYPES, leave_to_stock, run
from mm_fsdp_ops.patches.fusion import probe
from mm_fsdp_ops.patches.fusion.swap import Finding

LARGEST_EPSILON = 0.1
PROBE_SHAPES = (23, 24), (3, 5, 56), (2, 3, 4, 40)
"""A norm with a weight is probed at that weight's width instead."""
_KERNELS = partial(run, rms_norm.OPERATOR), partial(run, swiglu.OPERATOR)


class NormForm(NamedTuple):
    epsilon: float
    weight: str | None
    """The name of its weight."""
    offset: int
    """It scales by the weight plus this."""
    gate: str | None
    """If it takes a gate too, the activation of the gate that multiplies the result."""
    group: int | None
    """If it normalises the channels in groups, their size."""

    def __str__(self) -> str:
        text = f"norm(x in groups of {self.group})" if self.group else "norm(x)"
        if self.weight:
            text += " * (1 + w)" if self.offset else " * w"
        return f"{text} * {self.gate}(gate)" if self.gate else text

    def compute(self, norm: Any, activate: Any, weight: Tensor | None, x: Tensor, gate: Tensor | None = None) -> Any:
        if weight is None:
            weight = x.new_ones(x.shape[-1])
        elif self.offset:
            weight = weight.float() + self.offset  # In bf16, adding 1 would round a small weight away.
        elif weight.dtype != x.dtype:
            weight = weight.float()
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
    is_simple = len(weights) <= 1 and all(weight.dim() == 1 for weight in weights.values())
    is_empty = any(not weight.numel() for weight in weights.values())
    if is_simple and not is_empty and not [*module.children(), *module.buffers()]:
        for form in _forms(module, next(iter(weights), None)):
            if _matches(module, form, training=True) and _matches(module, form, training=False):
                if _has_side_effects(module, form):
                    return Finding(probe.SIDE_EFFECTS)
                return Finding(str(form), _FusedNorm(module, form))
    if not re.search("RMS|Rms", type(module).__name__):
        return None
    if is_empty:
        return Finding("its weight is empty, as under ZeRO-3 or FSDP1, so it cannot be tried")
    return Finding("on random weights it is no variant of RMSNorm over the last dimension that is known here")


def _width(module: nn.Module, default: int = 8) -> int:
    return next(map(len, module.parameters()), default)


def _forms(module: nn.Module, weight: str | None) -> Iterator[NormForm]:
    values, width = probe.settings_of(module).values(), _width(module, default=0)
    epsilons = {value for value in values if isinstance(value, float) and 0 < value <= LARGEST_EPSILON}
    groups = {value for value in values if type(value) is int and 1 < value < width and not width % value}
    offsets = (0, 1) if weight else (0,)
    choices = sorted(epsilons), [weight], offsets, ("silu", "sigmoid", None), (None, *sorted(groups))
    return itertools.starmap(NormForm, itertools.product(*choices))


def _stock(module: nn.Module, form: NormForm, training: bool, weight: Tensor | None, *inputs: Tensor) -> Any:
    return probe.stand_in(module, training, {form.weight: weight}).forward(*inputs)


def _matches(module: nn.Module, form: NormForm, training: bool) -> bool:
    stock, ours = partial(_stock, module, form, training), partial(form.compute, plain_norm, plain_swiglu)
    if not form.weight:
        stock, ours = partial(stock, None), partial(ours, None)
    for *leading, width in PROBE_SHAPES:
        width = _width(module, default=width)
        inputs = [probe.random_rows(*leading, width)]
        if form.gate:
            inputs.append(probe.random_rows(*leading, width, low=-1, high=2))
        if form.weight:
            inputs.insert(0, probe.random_rows(width, 1, low=-1, high=1 + len(leading))[:, 0])
        if not probe.agree(probe.behaviour(stock, inputs), probe.behaviour(ours, inputs)):
            return False
    return True


def _has_side_effects(module: nn.Module, form: NormForm) -> bool:
    weight = torch.ones(_width(module))
    inputs = [weight.expand(2, -1)] * (2 if form.gate else 1)
    return probe.has_side_effects(module, {form.weight: weight}, inputs)


class _FusedNorm:
    def __init__(self, module: nn.Module, form: NormForm) -> None:
        self._form, self._settings = form, probe.settings_of(module)
        self._input_count = 2 if form.gate else 1
        # Some norms promote their result, and others do not. So its dtype is noted for those of x, gate and weight.
        self._result_dtypes = {}
        width = _width(module)
        for x, gate, weight in itertools.product(DTYPES, DTYPES, DTYPES if form.weight else [None]):
            inputs = [torch.ones(2, width, dtype=dtype) for dtype in (x, gate)[: self._input_count]]
            try:
                result = _stock(module, form, True, torch.ones(width, dtype=weight), *inputs)
            except RuntimeError:
                continue
            self._result_dtypes[x, inputs[-1].dtype, weight] = result.dtype

    def __call__(self, module: nn.Module, stock: Any, *args: Any, **kwargs: Any) -> Any:
        if probe.settings_of(module) != self._settings:
            leave_to_stock("rms_norm", f"a {type(module).__name__} has changed since fuse_model")
            return stock(*args, **kwargs)
        form, inputs = self._form, [*args, *kwargs.values()]
        weight = getattr(module, form.weight) if form.weight else None
        tensors = [*inputs, weight] if form.weight else inputs
        if len(inputs) != self._input_count or len(kwargs) > 1 or not probe.are_plain(*tensors):
            return stock(*args, **kwargs)
        x, gate = inputs[0], inputs[-1]  # With no gate, x stands for it.
        dtype = self._result_dtypes.get((x.dtype, gate.dtype, None if weight is None else weight.dtype))
        if dtype is None or gate.shape != x.shape or (weight is not None and weight.shape != x.shape[-1:]):
            return stock(*args, **kwargs)
        y = form.compute(*_KERNELS, weight, *inputs)
        return stock(*args, **kwargs) if y is None else y.to(dtype)
