"""Turns a tokenwise operator's cases into its rows in `doctor`, its checks in `verify` and its race in `bench`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.registry import EMULATED, TORCH, Operator
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.ops.race import OURS, Contender, Race
from mm_fsdp_ops.ops.tokenwise import LIGER
from mm_fsdp_ops.ops.tokenwise.kernel import first_able
from mm_fsdp_ops.ops.verification import DTYPES, TOLERANCE, Check, Feature, assert_close
from mm_fsdp_ops.ops.workloads import Workload


class Draw:
    """Makes seeded random tensors."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device, self._generator = dtype, device, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = scale * torch.randn(shape, generator=self._generator)
        return values.to(self.device, dtype or self.dtype).requires_grad_()


Case = Callable[[Draw], tuple[Any, ...]]
"""Gives the arguments of a kernel."""


def both_passes(function: Callable[..., Tensor], arguments: Sequence[Any], dy: Tensor) -> list[Tensor]:
    """The result, and the gradient of each argument that needs one."""
    y = function(*arguments)
    inputs = [x for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, inputs, dy.to(y))]


def converted(arguments: Sequence[Any], *to: Any) -> list[Any]:
    def convert(x: Tensor) -> Tensor:
        return x.detach().to(*to).requires_grad_(x.requires_grad) if x.is_floating_point() else x.to(to[0])

    return tree_map_only(Tensor, convert, list(arguments))


def compare(ours: Callable[..., Tensor], formula: Callable[..., Tensor], arguments: Sequence[Any]) -> float:
    """The worst error of `ours`, in the result or in a gradient, against the formula in float64."""
    exact = converted(arguments, "cpu", torch.float64)
    dy = Draw(arguments[0].dtype, torch.device("cpu"))(*formula(*exact).shape).detach()
    results = zip(both_passes(ours, arguments, dy), both_passes(formula, exact, dy), strict=True)
    tolerance = TOLERANCE[arguments[0].dtype]
    return max(assert_close(*pair, tolerance, f"gradient {n}" if n else "result") for n, pair in enumerate(results))


def race_of(functions: Mapping[str, Callable[..., Tensor] | str], formula: Any, arguments: Sequence[Any]) -> Race:
    """`formula` is the stock contender and, in fp32, the reference."""
    with torch.no_grad():
        dy = Draw(arguments[0].dtype, arguments[0].device)(*formula(*arguments).shape).detach()
    contenders = {
        name: x if isinstance(x, str) else Contender(partial(both_passes, x, arguments, dy))
        for name, x in {**functions, "stock": formula}.items()
    }
    return Race(contenders, lambda: both_passes(formula, converted(arguments, dy.device, torch.float32), dy))


def is_raced(workload: Workload, states: Sequence[ParallelState]) -> bool:
    """Documents and ranks make no difference to an operator that takes each token alone, so it runs once."""
    return workload.name == "one" and not states


@dataclass(frozen=True)
class Suite:
    operator: Operator
    formula: Callable[..., Tensor]
    """The operator in plain torch, step by step as transformers writes it."""
    cases: Mapping[str, Case]
    assumptions: Mapping[str, Case]
    """Calls that we make on Ascend, and of which the vendor's sources do not say that they work."""
    raced: Callable[[Draw, Workload], tuple[Any, ...]]

    def features(self, backend: str, device: torch.device) -> Iterator[Feature]:
        for name, case in self.cases.items():
            found = first_able(self.operator, backend, device.type, *case(Draw(torch.bfloat16, device)))
            if isinstance(found, str):
                yield Feature(name, False, TORCH, "the model's own code", f"{found}; strict=True refuses it.")
            else:
                yield Feature(name, True, found.backend, found.name)

    def checks(self, backend: str, device: torch.device, states: Sequence[ParallelState]) -> Iterator[Check]:
        on_ascend = device.type == "npu" or backend == EMULATED
        for name, case in self.assumptions.items() if on_ascend else ():
            group = "Ascend assumptions" if device.type == "npu" else f"{self.operator.name}, limits"
            yield Check(group, f"{self.operator.name}: {name}", partial(self._check, case, backend, device))
        for dtype in DTYPES[device.type]:
            group = f"{self.operator.name}, {str(dtype).removeprefix('torch.')}"
            for name, case in self.cases.items():
                yield Check(group, name, partial(self._check, case, backend, device, dtype))

    def _check(self, case: Case, backend: str, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> float:
        arguments = case(Draw(dtype, device))
        found = first_able(self.operator, backend, device.type, *arguments)
        return compare(self.formula if isinstance(found, str) else found.run, self.formula, arguments)

    def race(self, workload: Workload, backend: str, states: Sequence[ParallelState]) -> Race | None:
        if not is_raced(workload, states):
            return None
        arguments = self.raced(Draw(workload.dtype, workload.device), workload)

        def function(name: str) -> Callable[..., Tensor] | str:
            try:
                found = first_able(self.operator, name, workload.device.type, *arguments)
            except UnsupportedError as error:
                return str(error)
            return found if isinstance(found, str) else found.run

        peers = [name for name in (LIGER, TORCH) if workload.device.type == "cuda" and self.operator.devices_of(name)]
        return race_of({OURS: function(backend)} | {name: function(name) for name in peers}, self.formula, arguments)
