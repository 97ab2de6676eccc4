"""One table of kernels by operator, backend and device.

Importing this module does not import torch, so that `--help` and `doctor` can read the table where torch is broken.
An operator therefore names its parts as `"module:function"`, and they are imported when first used.
"""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.log import log_once

if TYPE_CHECKING:
    import torch

AUTO, TORCH, EMULATED = "auto", "torch", "npu-emulated"


@dataclass(frozen=True, eq=False)
class Operator:
    """One operation, such as attention: its kernels, and what the commands show, check and time of it."""

    name: str
    kernels: Mapping[tuple[str, str], str]
    """For each `(backend, device type)`, in the order that `auto` tries them, a function that returns the kernels, best
    first. It raises `UnsupportedError`, with the remedy, if they cannot be loaded."""
    features: str
    """`features(backend, device)` yields a `Feature` for each row of `doctor`."""
    checks: str
    """`checks(backend, device, states)` yields each `Check` of `verify`."""
    races: str
    """`races(workload, backend, states)` gives the `Race` that `bench` runs, or None if it has none for this launch."""
    _loaded: dict[tuple[str, str], tuple[Any, ...]] = field(default_factory=dict, repr=False)

    def devices_of(self, backend: str) -> list[str]:
        return [device_type for name, device_type in self.kernels if name == backend]

    def kernels_for(self, backend: str, device_type: str) -> tuple[Any, ...]:
        """The fused kernels to try, best first. A backend that only other operators have counts as `auto`."""
        if (backend, device_type) not in self._loaded:
            self._loaded[backend, device_type] = tuple(self._load(backend, device_type))
        return self._loaded[backend, device_type]

    def _load(self, backend: str, device_type: str) -> list[Any]:
        if (backend, device_type) in self.kernels:
            return pkgutil.resolve_name(self.kernels[backend, device_type])()
        if backend == TORCH:  # Plain torch operations run on any device.
            return []
        if devices := self.devices_of(backend):
            raise UnsupportedError(
                f"backend={backend!r} takes {' or '.join(devices)} tensors, but these are on {device_type}. "
                "Move the model there, or use backend='auto'."
            )
        kernels: list[Any] = []
        for name, device in self.kernels:
            if device != device_type or name == EMULATED:
                continue
            try:
                kernels += self.kernels_for(name, device_type)
            except UnsupportedError as error:
                log_once(logging.INFO, f"backend='auto' passes over {name}. {error}")
        return kernels


class Registry:
    """All the operators. `mm_fsdp_ops.ops.REGISTRY` is the one instance."""

    def __init__(self, *operators: Operator) -> None:
        self.operators = operators

    def backends(self) -> list[str]:
        """The names that a user can choose, beside `auto`."""
        return list(dict.fromkeys(backend for operator in self.operators for backend, _ in operator.kernels))

    def require_backend(self, backend: str) -> None:
        """Raise, with the reason and the remedy, unless this backend can run on this machine."""
        import torch

        if backend not in (AUTO, *self.backends()):
            raise InputError(f"Unknown backend {backend!r}. Choose auto, {', '.join(self.backends())}.")
        if backend == TORCH:
            return
        for operator in self.operators:
            devices = operator.devices_of(backend)
            for device_type in ["cpu"] if "cpu" in devices else devices:
                operator.kernels_for(backend, device_type)
                if devices == ["cuda"] and not torch.cuda.is_available():
                    raise UnsupportedError(
                        f"backend={backend!r} needs a CUDA GPU, and torch finds none. Use backend='auto'."
                    )

    def device_for(self, backend: str) -> torch.device:
        """Where the commands run a backend: on the best device here if it serves that one, and else on the CPU."""
        import torch

        from mm_fsdp_ops.core.devices import default_device

        self.require_backend(backend)
        device = default_device()
        serves = backend == AUTO or any(device.type in operator.devices_of(backend) for operator in self.operators)
        return device if serves else torch.device("cpu")
