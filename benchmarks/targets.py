"""What the benchmarks share: a verdict for each target, an exit code that follows them, and peak memory."""

import ctypes
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch

from mm_fsdp_ops.cli.output import say, table


class Target(NamedTuple):
    measure: str
    value: float
    least: float | None = None
    most: float | None = None

    @property
    def met(self) -> bool:
        return (self.least is None or self.value >= self.least) and (self.most is None or self.value <= self.most)


def conclude(hardware: str, targets: list[Target]) -> NoReturn:
    def cells(x: Target) -> tuple[str, ...]:
        bound = ", ".join(f"{sign} {y:g}" for sign, y in ((">=", x.least), ("<=", x.most)) if y is not None)
        return x.measure, f"{x.value:.4g}", bound, "" if not bound else "met" if x.met else "MISSED"

    say(f"{hardware}\n{table(map(cells, targets), ['measure', 'value', 'target', ''], ['value'])}")
    sys.exit(not all(target.met for target in targets))


def reuse_freed_memory() -> None:
    """As an accelerator's allocator does. Otherwise Linux zeroes the pages of each large tensor, which takes long."""
    libc = ctypes.CDLL(None)
    libc.mallopt(-4, 0)  # M_MMAP_MAX
    libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most that `run` adds. On a CPU this is resident memory as Linux counts it, so call it after any timing."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        run()
        return module.max_memory_allocated() - before

    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 2**16)  # M_MMAP_THRESHOLD: a freed tensor goes straight back to the system.
    run()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    run()
    return status("VmHWM") - before
