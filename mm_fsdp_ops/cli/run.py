"""`mm-fsdp-ops run`."""

import runpy
import sys
from collections import deque
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import click

import mm_fsdp_ops as mm
from mm_fsdp_ops.cli import output


@click.command(context_settings={"allow_interspersed_args": False})
@output.backend_option
@click.option("--strict", is_flag=True, help="Refuse what no fused kernel can run.")
@click.option("--fuse", is_flag=True, help="Call fuse_model on each model that the script loads.")
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(backend: str, strict: bool, fuse: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Apply the patch, then run SCRIPT unchanged, with its ARGUMENTS and its exit status.

    The script must load its model with attn_implementation="flash_attention_2" (or _3, _4).
    """
    from mm_fsdp_ops.ops.attention.routing import recording
    from mm_fsdp_ops.training.fuse import fusing_loaded_models

    mm.apply_transformers_attention_patch(backend, strict)
    sys.argv = [script, *arguments]
    sys.path[0] = str(Path(script).resolve().parent)
    latest: deque[Any] = deque(maxlen=1)
    note = partial(output.say, err=True)
    with recording(latest), fusing_loaded_models(note) if fuse else nullcontext([None]) as fused:
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
    if not fused:
        note("note: nothing was fused. Load the model with from_pretrained or from_config.")
    if not latest:
        note(
            "note: no attention call in this process went through mm_fsdp_ops. Load the model with "
            'attn_implementation="flash_attention_2", and start ranks with torchrun.'
        )
