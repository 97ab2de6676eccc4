"""What an operator hands to `doctor` and `verify`, and the assertions that its checks use."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mm_fsdp_ops.distributed.state import ParallelState

DTYPES = {
    "cpu": [torch.float32, torch.bfloat16],
    "cuda": [torch.bfloat16, torch.float16],
    "npu": [torch.bfloat16, torch.float16, torch.float32],
}
"""The dtypes to check on each kind of device. Slow checks take only the first."""
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""On the largest error against float64, as a share of the largest value."""


class Feature(NamedTuple):
    """One row of `doctor`: what would run a feature of an operator here."""

    name: str
    available: bool
    """Whether a fused kernel has it."""
    backend: str
    effective: str
    """The name of the kernel that would run."""
    note: str | None = None


class Check(NamedTuple):
    """One line in the report of `verify`."""

    group: str
    name: str
    run: Callable[[], float | None]
    """Raises if the check fails, and may return the largest relative error."""
    state: ParallelState | None = None
    """The parallel state to run it in."""


def group_of(state: ParallelState) -> str:
    return f"U x R = {state.ulysses_size} x {state.ring_size}"


def require(condition: object, problem: str) -> None:
    """An `assert` that `python -O` cannot remove."""
    if not condition:
        raise AssertionError(problem)


def assert_close(actual: Tensor, expected: Tensor, tolerance: float, what: object = "", floor: float = 0.0) -> float:
    """Return the error as a share of the largest expected value, or of `floor` if that is more. NaN fails."""
    require(actual.shape == expected.shape, f"{what}: shape {tuple(actual.shape)}, expected {tuple(expected.shape)}")
    if not expected.numel():
        return 0.0
    error = (actual.detach().cpu().double() - expected.detach().cpu().double()).abs().max().item()
    largest = max(expected.abs().max().item(), floor)
    require(error <= tolerance * largest, f"{what}: error {error:.3g} exceeds {tolerance * largest:.3g}")
    return error and error / largest
