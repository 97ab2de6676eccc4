"""Answers tools that ask transformers whether flash attention is available.

The question has two meanings. A tool asks before it chooses `attn_implementation`, and under the patch those names
work. Model code asks before it imports the flash-attn package, which the patch does not provide.
"""

from __future__ import annotations

import dis
import functools
import linecache
import re
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from mm_fsdp_ops.core.patching import Editor, locate
from mm_fsdp_ops.patches.transformers.names import FLASH_NAMES, is_ours

PUBLIC_MODULES = ("transformers.utils", "transformers.utils.import_utils")
MODEL_PACKAGES = ("transformers", "transformers_modules")
"""transformers itself, and the package into which it imports remote code."""
NEEDS_THE_PACKAGE = re.compile(r"\b(from|import) flash_attn|\b_flash_attention_forward\b|\bpaged_attention\b")
"""Source that imports flash-attn, or reaches it by a part of transformers that the patch leaves alone."""


def install(editor: Editor) -> None:
    # A module that was imported before the patch holds the stock function under its own name.
    askers = [
        module for name, module in list(sys.modules.items()) if name in PUBLIC_MODULES or not _is_model_code(name)
    ]
    namespaces = [(module, _globals_of(module)) for module in askers]
    for attention_name in FLASH_NAMES:
        question = attention_name.replace("flash_attention", "is_flash_attn") + "_available"
        stock = getattr(locate("transformers.utils"), question, None)
        if stock is None:  # transformers 4 does not know flash_attention_4.
            continue
        answer = _answer_for(attention_name, stock)
        for module, names in namespaces:
            if names.get(question) is stock:
                editor.set(module, question, answer, watched=False)


def _answer_for(attention_name: str, stock: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(stock)
    def is_available(*args: Any, **kwargs: Any) -> bool:
        # Modules that were imported under the patch keep this function after undo(), so it asks the registry.
        if is_ours(attention_name) and not _needs_the_package(sys._getframe(1)):
            return True
        return stock(*args, **kwargs)

    return is_available


def _globals_of(module: object) -> dict[str, Any]:
    """`vars(module)` would make a lazily imported module load, and cffi's libraries only pretend to be modules."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _is_model_code(module_name: str) -> bool:
    return module_name.partition(".")[0] in MODEL_PACKAGES


def _needs_the_package(caller: FrameType) -> bool:
    if _is_model_code(caller.f_globals.get("__name__", "")):
        return True
    # Code from `python -c` or `exec` has no source file, but its imports are among its instructions.
    imports = (step.argval for step in dis.get_instructions(caller.f_code) if step.opname == "IMPORT_NAME")
    if any(name.partition(".")[0] in ("flash_attn", "flash_attn_interface") for name in imports):
        return True
    source = "".join(linecache.getlines(caller.f_code.co_filename, caller.f_globals))
    return NEEDS_THE_PACKAGE.search(source) is not None
