"""Recognises rotary embedding, which is no module: an attention layer calls a function of its modeling file.

Such functions differ in their layouts and options. So each is probed once for each kind of call that it gets, on small
random tensors of the same pattern.
"""

import inspect
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mm_fsdp_ops.core.patching import names_used_by
from mm_fsdp_ops.ops import rope
from mm_fsdp_ops.ops.rope.cases import formula as plain_rope
from mm_fsdp_ops.ops.rope.entry import rotate
from mm_fsdp_ops.ops.tokenwise.kernel import leave_to_stock, run
from mm_fsdp_ops.patches.fusion.diversion import Handlers, diversion_of, run_diverted
from mm_fsdp_ops.patches.fusion.probe import agree, are_plain, behaviour, in_clean_thread, own_class, random_rows
from mm_fsdp_ops.patches.fusion.swap import BY_LIGER, Finding

TABLES = "cos", "sin"
KEPT_SIZE = 3
"""A probe keeps sizes up to this, since multimodal tables have a row for each of three axes."""
_KERNEL = partial(run, rope.OPERATOR)


class RotaryForm(NamedTuple):
    sections: tuple[int, ...] | None
    """For multimodal positions, how many channels take each axis's table in turn."""
    heads: int | None
    """Where the tables get a dimension for the heads."""
    first_half: bool
    """Whether only the first half of each table counts."""
    repeat: str | None
    """How a table with a value for each pair gets one for each channel: `halves` or `interleaved`."""
    pairs: str
    """`halves`, `interleaved`, or `regrouped` for interleaved channels that come out as halves."""

    def compute(self, kernel: Any, cos: Tensor, sin: Tensor, *inputs: Tensor) -> list[Tensor] | None:
        cos, sin = self._for_each_channel(cos), self._for_each_channel(sin)
        results = []
        for x in inputs:
            if self.pairs == "regrouped":
                x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
            rotated = rotate(kernel, x, cos, sin, self.pairs == "interleaved")
            if rotated is None:
                return None
            results.append(rotated)
        return results

    def _for_each_channel(self, table: Tensor) -> Tensor:
        if self.sections:
            sections = table.split(self.sections * 2, -1)
            table = torch.cat([axes[number % len(axes)] for number, axes in enumerate(sections)], -1)
        if self.heads is not None:
            table = table.unsqueeze(self.heads)
        if self.first_half:
            table = table[..., : table.shape[-1] // 2]
        if self.repeat == "halves":
            return torch.cat([table, table], -1)
        if self.repeat == "interleaved":
            return torch.stack([table, table], -1).flatten(-2)
        return table


def _forms(options: dict[str, Any], dims: int) -> Iterator[RotaryForm]:
    sections = [tuple(value) for value in options.values() if isinstance(value, (list, tuple))]
    repeats = None, "halves", "interleaved"
    choices = [None, *sections], [None, *range(dims)], (False, True), repeats, ("halves", "interleaved", "regrouped")
    forms = itertools.starmap(RotaryForm, itertools.product(*choices))
    return (form for form in forms if form.repeat or not form.first_half)


class Match(NamedTuple):
    form: RotaryForm
    dtypes: torch.dtype | list[torch.dtype]
    """Those of the stock function's result, or of its several results."""


class Rotation:
    """Takes the calls of one function. Its parameters before `cos` are the tensors that it rotates."""

    def __init__(self, name: str, stock: Callable[..., Any]) -> None:
        self._name, self._stock = name, stock
        self._parameters = _parameters(stock)
        self._rotated = self._parameters[: self._parameters.index("cos")]
        self._matches: dict[Hashable, Match | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        cos, sin, *inputs = map(given.get, (*TABLES, *self._rotated))
        if len(args) > len(self._parameters) or not are_plain(cos, sin, *inputs):
            return self._stock(*args, **kwargs)
        if given["cos"].requires_grad or given["sin"].requires_grad:
            leave_to_stock("rope", "its tables are trained")
        elif (match := self._match(given)) is None:
            leave_to_stock("rope", f"{self._name} is called in a way that is no known rotation")
        elif results := match.form.compute(_KERNEL, cos, sin, *inputs):  # type: ignore[arg-type]
            if isinstance(match.dtypes, torch.dtype):
                return results[0].to(match.dtypes)
            return tuple(map(Tensor.to, results, match.dtypes))
        return self._stock(*args, **kwargs)

    def _match(self, given: dict[str, Any]) -> Match | None:
        """Probe a call with its tensors made small. Sizes that are equal stay so, and sizes that differ do too."""
        small_sizes: dict[int, int] = {}
        tensors, options = {}, {}
        for name, value in given.items():
            if not isinstance(value, Tensor):
                options[name] = value
                continue
            *leading, width = value.shape or (1,)
            for dim, size in enumerate(leading):
                if size > KEPT_SIZE:
                    leading[dim] = small_sizes.setdefault(size, KEPT_SIZE + 1 + len(small_sizes))
            tensors[name] = (*leading, width if value.is_floating_point() else 1), value.dtype
        key = tuple(tensors.items()), repr(options)
        if key not in self._matches:
            self._matches[key] = in_clean_thread(partial(self._probe, tensors, options))
        return self._matches[key]

    def _probe(self, tensors: dict[str, Any], options: dict[str, Any]) -> Match | None:
        drawn = {}
        for name, (shape, dtype) in tensors.items():
            if not dtype.is_floating_point:
                drawn[name] = torch.zeros(shape, dtype=dtype)
            elif name in self._rotated:
                drawn[name] = random_rows(*shape, low=-2)
            else:
                drawn[name] = torch.randn(shape, dtype=torch.float32)

        def stock(*inputs: Tensor) -> Any:
            return self._stock(**drawn | dict(zip(self._rotated, inputs, strict=True)), **options)

        inputs = [drawn[name] for name in self._rotated]
        expected = behaviour(stock, inputs)
        if expected is None:
            return None
        for form in _forms(options, inputs[0].dim()):
            if agree(behaviour(partial(form.compute, _plain, drawn["cos"], drawn["sin"]), inputs), expected):
                results = self._stock(
                    **{name: drawn[name].to(dtype) for name, (_, dtype) in tensors.items()}, **options
                )
                return Match(form, results.dtype if isinstance(results, Tensor) else [y.dtype for y in results])
        return None

    def knows_a_usual_call(self) -> bool:
        options = {}
        for name, parameter in inspect.signature(self._stock).parameters.items():
            if parameter.default is parameter.empty and name not in (*self._rotated, *TABLES, "kwargs"):
                options[name] = [2, 1, 1]  # The only option that stock functions require is the multimodal sections.
        input_shapes = (2, 4, 5, 8), (2, 5, 4, 8), (5, 4, 8)
        table_shapes = (2, 5, 8), (2, 5, 4), (5, 8), (5, 4), (3, 2, 5, 8), (2, 1, 5, 8), (2, 5, 1, 8)
        for input_shape, table_shape in itertools.product(input_shapes, table_shapes):
            inputs = dict.fromkeys(self._rotated, torch.ones(input_shape))
            if self._match(inputs | dict.fromkeys(TABLES, torch.ones(table_shape)) | options):
                return True
        return False


def _plain(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor | None:
    return None if x.shape[-1] % 2 or cos.shape[-1] != x.shape[-1] else plain_rope(x, cos, sin, interleaved)


def _parameters(function: Any) -> Sequence[str]:
    function = function.forward if isinstance(function, nn.Module) else function
    is_python = inspect.isfunction(function) or inspect.ismethod(function)
    return list(inspect.signature(function).parameters) if is_python else []


def examine(module: nn.Module) -> Finding | None:
    """None if the module's forward calls nothing like a rotation."""
    forward = inspect.unwrap(own_class(module).forward)
    namespace = getattr(forward, "__globals__", {})
    called = [name for name in names_used_by(forward) if _parameters(namespace.get(name))]
    handlers: Handlers = {}
    known = []
    for name in called:
        if str(getattr(namespace[name], "__module__", "")).startswith("liger_kernel"):
            return BY_LIGER
        if set(TABLES) <= set(_parameters(namespace[name])[1:]):
            diversion = diversion_of(namespace, name)
            rotation = Rotation(name, diversion.stock)
            if rotation.knows_a_usual_call():
                handlers[diversion] = rotation
                known.append(name)
    if known:
        return Finding(", ".join(known), partial(run_diverted, handlers), contexts=tuple(handlers))
    for name in called:
        if re.search("^_?apply.*(rotary|rope)", name):
            return Finding(f"{name} is no known rotation by cos and sin tables")
    return None
