"""Refuses a config with so many layers, experts or heads that building or timing its model would not end."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import transformers

from mm_fsdp_ops.core.errors import InputError

LIMITS = {
    r"(^|_)(n|num)_(\w+_)?(layers?|blocks)$|coder_layers$|^depth$": 2**9,
    r"experts(_per_tok)?$|top_?k(_experts)?$": 2**14,
    r"(^|_)heads?$": 2**12,
}
"""By the pattern of a setting's name. Each is several times what any released model has."""


def check_counts(model: str) -> None:
    """It reads the plain file, since a config class may itself make something for each layer."""
    try:
        settings, _ = transformers.PretrainedConfig.get_config_dict(model)
    except Exception:  # Loading the config fails next, and names the cause.
        return
    _check(settings, "")


def _check(settings: Mapping[str, Any], path: str) -> None:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            _check(value, f"{path}{name}.")
            continue
        counts = [count for count in (value if isinstance(value, list) else [value]) if isinstance(count, int)]
        for pattern, limit in LIMITS.items():
            if re.search(pattern, name) and max(counts, default=0) > limit:
                raise InputError(
                    f"The config's {path}{name} is {max(counts)}, and fit takes at most {limit}. Correct config.json."
                )
