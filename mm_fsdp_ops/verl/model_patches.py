"""Keeps verl from replacing the forwards of transformers' classes.

Its own forwards know nothing of a ring or of split experts, and would reach a model that has been checked already.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from verl.workers.engine import FSDPEngine

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.patching import MANAGER, Editor, Patch
from mm_fsdp_ops.verl.config import STRATEGY

FIRST_PATCHES = "verl.workers.engine.fsdp.utils:apply_npu_fsdp_patches"
"""The constructor of verl's FSDP engine calls this on every kind of device, before it patches anything else."""


@contextmanager
def without_verls_model_patches() -> Iterator[None]:
    """That constructor skips its patches inside this block, and raises from then on."""
    _refuse_earlier_engines()
    MANAGER.apply([Patch("verl.engine", _install_refusal)])
    editor = Editor()
    editor.wrap(FIRST_PATCHES, lambda stock: _skip)
    try:
        yield
    finally:
        editor.undo()


def _refuse_earlier_engines() -> None:
    """verl builds the critic and the reference first, maybe before this package is imported, and lists them nowhere."""
    for engine in gc.get_objects():
        # An engine has a mesh once its constructor is past those patches.
        is_built = issubclass(type(engine), FSDPEngine) and hasattr(engine, "device_mesh")
        if is_built and engine.engine_config.strategy != STRATEGY:
            _refuse()


def _install_refusal(editor: Editor) -> None:
    editor.wrap(FIRST_PATCHES, lambda stock: _refuse)


def _skip(*args: object) -> None:
    pass


def _refuse(*args: object) -> NoReturn:
    raise UnsupportedError(
        "verl's own FSDP engine patches the model that the engine of mm_fsdp_ops runs in this process. Set "
        "_target_ to mm_fsdp_ops.verl.EngineConfig for the actor, the reference and the critic."
    )
