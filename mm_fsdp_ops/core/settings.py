"""The settings that the operators run with: the active patch's, or the defaults."""

from typing import NamedTuple


class Settings(NamedTuple):
    backend: str = "auto"
    strict: bool = False


DEFAULTS = Settings()

active: Settings | None = None
"""Set, and unset again, by the patch manager."""
