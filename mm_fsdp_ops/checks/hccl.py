"""The HCCL settings that bear on context parallelism, from HCCL's user guide. Nothing here imports torch."""

from __future__ import annotations

import math
import os
from typing import Any, NamedTuple


class Setting(NamedTuple):
    name: str
    default: int
    lowest: int
    highest: float
    note: str


ROCE, PCIE = "HCCL_INTRA_ROCE_ENABLE", "HCCL_INTRA_PCIE_ENABLE"
SETTINGS = (
    Setting("HCCL_CONNECT_TIMEOUT", 120, 120, 7200, "Seconds to wait for a late rank when linking. Try 1800."),
    Setting("HCCL_BUFFSIZE", 200, 1, math.inf, "MB. An all-to-all that is larger slows sharply."),
    Setting(ROCE, 0, 0, 1, f"If an Atlas 200T A2 Box16 fails to link (EI0010), set it to 1 and {PCIE} to 0."),
)


def settings() -> list[dict[str, Any]]:
    """The value is None where the environment has none."""
    return [{"name": x.name, "value": os.environ.get(x.name), "default": x.default, "note": x.note} for x in SETTINGS]


def problems() -> list[str]:
    found = []
    for name, default, lowest, highest, _ in SETTINGS:
        value = os.environ.get(name) or str(default)
        if not (value.isdecimal() and lowest <= int(value) <= highest):
            allowed = f"from {lowest} " + ("up" if highest == math.inf else f"to {highest}")
            found.append(f"{name} is {value!r}, but HCCL takes a whole number {allowed}. Change or unset it.")
    if os.environ.get(ROCE) == os.environ.get(PCIE) == "1":
        found.append(f"{ROCE} and {PCIE} are both 1, which HCCL does not support. Set one of them to 0.")
    return found
