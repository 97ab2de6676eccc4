"""Keeps verl from replacing the forwards of transformers' classes.

Its own forwards know nothing of a ring or of split experts, and would reach a model that has been checked already.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.patching import MANAGER, Editor, Patch

FIRST_PATCHES = "verl.workers.engine.fsdp.utils:apply_npu_fsdp_patches"
"""The constructor of verl's FSDP engine calls this on every kind of device, before it patches anything else."""


@contextmanager
def without_verls_model_patches() -> Iterator[None]:
    """That constructor skips its patches inside this block, and raises from then on."""
    MANAGER.apply([Patch("verl.engine", _install_refusal)])
    editor = Editor()
    editor.wrap(FIRST_PATCHES, lambda stock: _skip)
    try:
        yield
    finally:
        editor.undo()


def _install_refusal(editor: Editor) -> None:
    editor.wrap(FIRST_PATCHES, lambda stock: _refuse)


def _skip(*args: object) -> None:
    pass


def _refuse(*args: object) -> NoReturn:
    raise UnsupportedError(
        "verl's own FSDP engine would patch the model that the engine of mm_fsdp_ops runs in this process. Set "
        "_target_ to mm_fsdp_ops.verl.EngineConfig for the actor, the reference and the critic."
    )
