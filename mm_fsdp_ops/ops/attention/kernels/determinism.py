"""Asks for a repeatable backward pass from kernels that have no argument for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def deterministic_if(wanted: bool) -> Iterator[None]:
    """The kernels of torch and CANN read only torch's global switch, and torch's ignore it under `warn_only`.

    Put nothing but the kernel's launch inside. Other threads see the switch, and under it older torch refuses a
    matmul unless `CUBLAS_WORKSPACE_CONFIG` is set.
    """
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    if not wanted or (enabled and not warn_only):
        yield
        return
    torch._C._set_deterministic_algorithms(True)  # The public function also reconfigures the compiler.
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)
