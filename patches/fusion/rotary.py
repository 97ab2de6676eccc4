"""Recognises rotary embedding.

It is no module. An attention layer calls a function of its modeling file, so that name is bound to ours for as long as
a fused layer runs. Other models of the family are untouched.

Such functions differ in their layouts and options. So each is tried once for each kind of call that it gets, on small
random tensors of the same pattern.
"""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mm_fsdp_ops.core.patching import names_used_by
from mm_fsdp_ops.ops import rope
from mm_fsdp_ops.ops.rope.cases import formula as plain_rope
from mm_fsdp_ops.ops.rope.entry import rotate
from mm_fsdp_ops.ops.tokenwise.kernel import leave_to_stock, run
from mm_fsdp_ops.patches.fusion.probe import agree, apart, behaviour, is_plain, own_class, spread
from mm_fsdp_ops.patches.fusion.swap import Finding

TABLES = "cos", "sin"
KEPT_SIZE = 3
"""A probe keeps sizes up to this, since multimodal tables have a row for each of three axes."""


def _in_pairs(table: Tensor) -> Tensor:
    return torch.stack([table, table], -1).flatten(-2)


SPREADS: dict[str, Callable[[Tensor], Tensor]] = {
    "whole": lambda table: table,
    "twice": lambda table: torch.cat([table, table], -1),
    "in pairs": _in_pairs,
    "first half, in pairs": lambda table: _in_pairs(table[..., : table.shape[-1] // 2]),
    "first half, twice": lambda table: torch.cat([table[..., : table.shape[-1] // 2]] * 2, -1),
}
"""The ways to get a value for each channel from a table."""


class Form(NamedTuple):
    sections: tuple[int, ...] | None
    """For multimodal positions, how many channels take each axis's table in turn."""
    heads: int | None
    """Where the tables get a dimension for the heads."""
    spread: str
    pairs: str
    """`halves`, `interleaved`, or `regrouped` for interleaved channels that come out as halves."""

    def compute(self, kernel: Any, tables: list[Tensor], *inputs: Tensor) -> list[Any]:
        cos, sin = map(self._table, tables)
        if self.pairs == "regrouped":
            inputs = tuple(torch.cat([x[..., 0::2], x[..., 1::2]], -1) for x in inputs)
        return [rotate(kernel, x, cos, sin, self.pairs == "interleaved") for x in inputs]

    def _table(self, table: Tensor) -> Tensor:
        if self.sections:
            table = torch.cat([x[n % len(x)] for n, x in enumerate(table.split(self.sections * 2, -1))], -1)
        return SPREADS[self.spread](table if self.heads is None else table.unsqueeze(self.heads))


def _forms(options: dict[str, Any], dims: int) -> Iterator[Form]:
    lists = [tuple(x) for x in options.values() if isinstance(x, (list, tuple))]
    choices = [None, *lists], [None, *range(dims)], SPREADS, ("halves", "interleaved", "regrouped")
    return itertools.starmap(Form, itertools.product(*choices))


class Rotation:
    """Takes the place of one function. Its parameters before `cos` are the tensors that it rotates."""

    def __init__(self, name: str, stock: Any) -> None:
        self.name, self.stock, self.names = name, stock, _parameters(stock)
        self.rotated = self.names[: self.names.index("cos")]
        self._verdicts: dict[Hashable, tuple[Form, Any] | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.names, args, strict=False)) | kwargs
        inputs, tables = ([given.get(name) for name in names] for names in (self.rotated, TABLES))
        if len(args) > len(self.names) or not all(map(is_plain, inputs + tables)):
            return self.stock(*args, **kwargs)
        if any(x.requires_grad for x in tables):  # type: ignore[union-attr]
            leave_to_stock("rope", "its tables are trained")
        elif (verdict := self.verdict(given)) is None:
            leave_to_stock("rope", f"{self.name} is called in a way that is no known rotation")
        else:
            form, dtypes = verdict
            results = form.compute(partial(run, rope.OPERATOR), tables, *inputs)  # type: ignore[arg-type]
            if all(y is not None for y in results):
                is_lone = isinstance(dtypes, torch.dtype)
                return results[0].to(dtypes) if is_lone else tuple(map(Tensor.to, results, dtypes))
        return self.stock(*args, **kwargs)

    def verdict(self, given: dict[str, Any]) -> tuple[Form, Any] | None:
        """The form of such a call, and the dtypes of its results."""
        small: dict[int, int] = {}

        def shrunken(x: Tensor) -> tuple[int, ...]:
            """Sizes that are equal stay so, and sizes that differ do too."""
            *leading, width = x.shape or (1,)
            sizes = (n if n <= KEPT_SIZE else small.setdefault(n, KEPT_SIZE + 1 + len(small)) for n in leading)
            return *sizes, (width if x.is_floating_point() else 1)

        tensors = {name: (shrunken(x), x.dtype) for name, x in given.items() if isinstance(x, Tensor)}
        options = {name: x for name, x in given.items() if name not in tensors}
        key = tuple(tensors.items()), repr(options)
        if key not in self._verdicts:
            self._verdicts[key] = apart(lambda: self._probe(tensors, options))
        return self._verdicts[key]

    def _probe(self, tensors: dict[str, Any], options: dict[str, Any]) -> tuple[Form, Any] | None:
        drawn = {name: torch.randn(shape, dtype=torch.float32) for name, (shape, _) in tensors.items()}
        drawn |= {name: spread(*tensors[name][0], low=-2) for name in self.rotated}
        drawn |= {name: torch.zeros(shape, dtype=x) for name, (shape, x) in tensors.items() if not x.is_floating_point}
        inputs, tables = ([drawn[name] for name in names] for names in (self.rotated, TABLES))
        expected = behaviour(
            lambda *xs: self.stock(**drawn | dict(zip(self.rotated, xs, strict=True)), **options), inputs
        )
        for form in _forms(options, inputs[0].dim()) if expected else ():
            if agree(behaviour(partial(form.compute, _plain, tables), inputs), expected):
                results = self.stock(**{name: x.to(tensors[name][1]) for name, x in drawn.items()}, **options)
                return form, results.dtype if isinstance(results, Tensor) else [y.dtype for y in results]
        return None

    def knows_a_usual_call(self) -> bool:
        required = [x.name for x in _signature(self.stock).parameters.values() if x.default is x.empty]
        options = {name: [2, 1, 1] for name in required if name not in (*self.rotated, *TABLES, "kwargs")}
        inputs = (2, 4, 5, 8), (2, 5, 4, 8), (5, 4, 8)
        tables = (2, 5, 8), (2, 5, 4), (5, 8), (5, 4), (3, 2, 5, 8), (2, 1, 5, 8), (2, 5, 1, 8)
        calls = (
            dict.fromkeys(self.rotated, torch.ones(x)) | dict.fromkeys(TABLES, torch.ones(table)) | options
            for x, table in itertools.product(inputs, tables)
        )
        return any(map(self.verdict, calls))


def _plain(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor | None:
    return None if x.shape[-1] % 2 or cos.shape[-1] != x.shape[-1] else plain_rope(x, cos, sin, interleaved)


def _signature(function: Any) -> inspect.Signature:
    return inspect.signature(function.forward if isinstance(function, nn.Module) else function)


def _parameters(function: Any) -> list[str]:
    is_function = inspect.isfunction(function) or isinstance(function, nn.Module)
    return list(_signature(function).parameters) if is_function else []


def examine(module: nn.Module) -> Finding | None:
    """None if the module's forward calls nothing like a rotation."""
    forward = inspect.unwrap(own_class(module).forward)
    scope = getattr(forward, "__globals__", {})
    called = {name: scope[name] for name in names_used_by(forward) if _parameters(scope.get(name))}
    if any(str(getattr(x, "__module__", "")).startswith("liger_kernel") for x in called.values()):
        return Finding("Liger has fused it")
    rotations = {name: Rotation(name, x) for name, x in called.items() if set(TABLES) <= set(_parameters(x)[1:])}
    if known := {name: x for name, x in rotations.items() if x.knows_a_usual_call()}:
        return Finding(", ".join(known), partial(_fused, scope, known))
    named_so = [name for name in called if re.search("^_?apply.*(rotary|rope)", name)]
    return Finding(f"{named_so[0]} is no known rotation by cos and sin tables") if named_so else None


def _fused(
    scope: dict[str, Any], rotations: dict[str, Rotation], module: Any, stock: Any, *args: Any, **kwargs: Any
) -> Any:
    mine = {name: x for name, x in rotations.items() if scope.get(name) is x.stock}  # Another library's stays.
    scope.update(mine)
    try:
        return stock(*args, **kwargs)
    finally:
        scope.update({name: x.stock for name, x in mine.items()})
