"""The `attn_implementation` names that this package answers to."""

from __future__ import annotations

import inspect
import logging
from typing import Any

from mm_fsdp_ops.core.log import log_once
from mm_fsdp_ops.core.patching import locate
from mm_fsdp_ops.ops.attention.context import presharded
from mm_fsdp_ops.ops.attention.entry import flash_attention_forward

ATTENTION_FUNCTIONS = "transformers.modeling_utils:ALL_ATTENTION_FUNCTIONS"
FLASH_NAMES = ("flash_attention_2", "flash_attention_3", "flash_attention_4")
WITH_SP_NAMES = {name: f"mm_{name}_with_sp" for name in FLASH_NAMES}
VEOMNI_NAMES = tuple(f"veomni_{name}_with_sp" for name in FLASH_NAMES)


def attention_with_sp(*args: Any, **kwargs: Any) -> Any:
    """`flash_attention_forward` for contiguous slices of a sequence, with offsets over all of it."""
    kwargs[presharded.CONTIGUOUS_KEY] = True
    return flash_attention_forward(*args, **kwargs)


def resolve_attn_implementation(name: str) -> str:
    """Give the `attn_implementation` for callers that slice the sequence themselves, as verl and VeOmni do.

    Args:
        name: What the user asked for.

    Returns:
        `mm_flash_attention_N_with_sp` for `flash_attention_N`, where N is 2, 3 or 4. Any other name is unchanged.
    """
    if name in WITH_SP_NAMES:
        log_once(logging.INFO, f"attn_implementation {name} runs as {WITH_SP_NAMES[name]}.")
    return WITH_SP_NAMES.get(name, name)


def is_ours(name: str | None) -> bool:
    """Whether the name leads to this package's attention right now."""
    return _function(name) in (flash_attention_forward, attention_with_sp)


def is_presharded(name: str | None) -> bool:
    """Whether a model under this name is given slices of its sequences."""
    return is_ours(name) and presharded.is_presharded(contiguous=_function(name) is attention_with_sp)


def _function(name: str | None) -> Any:
    function = locate(ATTENTION_FUNCTIONS).get(name)
    return function and inspect.unwrap(function)
