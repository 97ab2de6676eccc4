"""The HCCL settings that bear on context parallelism, from HCCL's user guide. Nothing here imports torch."""

import math
import os
from typing import Any, NamedTuple


class Setting(NamedTuple):
    name: str
    default: int | str
    note: str
    numbers: tuple[int, float] | None = None
    """The lowest and the highest, if it takes a whole number."""


ROCE, PCIE = "HCCL_INTRA_ROCE_ENABLE", "HCCL_INTRA_PCIE_ENABLE"
MODE = "HCCL_OP_EXPANSION_MODE"
SETTINGS = (
    Setting("HCCL_CONNECT_TIMEOUT", 120, "Seconds to wait for a late rank when linking. Try 1800.", (120, 7200)),
    Setting("HCCL_BUFFSIZE", 200, "MB. An all-to-all that is larger slows sharply.", (1, math.inf)),
    Setting(ROCE, 0, f"If an Atlas 200T A2 Box16 fails to link (EI0010), set it to 1 and {PCIE} to 0.", (0, 1)),
    Setting("HCCL_EXEC_TIMEOUT", 1836, "Seconds that a collective waits. If unset, init_parallel_state sets it."),
    Setting(MODE, "by device", "On an Atlas A3, AICPU_CacheDisable saves device memory."),
)


def settings() -> list[dict[str, Any]]:
    """The value is None where the environment has none."""
    return [{"name": x.name, "value": os.environ.get(x.name), "default": x.default, "note": x.note} for x in SETTINGS]


def problems() -> list[str]:
    found = []
    for name, default, _, numbers in SETTINGS:
        if numbers is None:
            continue
        value, (lowest, highest) = os.environ.get(name) or str(default), numbers
        if not (value.isdecimal() and lowest <= int(value) <= highest):
            allowed = f"from {lowest} " + ("up" if highest == math.inf else f"to {highest}")
            found.append(f"{name} is {value!r}, but HCCL takes a whole number {allowed}. Change or unset it.")
    if os.environ.get(ROCE) == os.environ.get(PCIE) == "1":
        found.append(f"{ROCE} and {PCIE} are both 1, which HCCL does not support. Set one of them to 0.")
    if os.environ.get(MODE) == "AIV":
        found.append(
            f"{MODE} is AIV, a mode for inference in which groups that run side by side may hang. The groups of "
            "init_parallel_state avoid it, but those of a trainer would not. Unset it."
        )
    return found
