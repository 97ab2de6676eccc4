"""`mm-fsdp-ops run`."""

import importlib.util
import os
import runpy
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from mm_fsdp_ops.cli import output, run_setup
from mm_fsdp_ops.cli.run_setup import Event, RunOptions
from mm_fsdp_ops.core.errors import InputError


@click.command(context_settings={"allow_interspersed_args": False})
@output.backend_option
@click.option("--strict", is_flag=True, help="Refuse what no fused kernel can run.")
@click.option("--fuse", is_flag=True, help="Call fuse_model on each model that the script loads.")
@click.option("--ring", type=output.SIZE, default=1, help="The ring_size for each Trainer that the script makes.")
@click.option("--ulysses", type=output.SIZE, default=1, help="The ulysses_size for each Trainer.")
@click.option("-m", "--module", is_flag=True, help="SCRIPT is the name of a module, as for python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    backend: str,
    strict: bool,
    fuse: bool,
    ring: int,
    ulysses: int,
    module: bool,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Apply the patch, then run SCRIPT unchanged, with its ARGUMENTS and its exit status.

    SCRIPT is a Python file, or a command written in Python, such as torchrun, swift or llamafactory-cli. The options
    also hold in the Python processes that it starts. It must load its model with
    attn_implementation="flash_attention_2" (or _3, _4).
    """
    if run_setup.VARIABLE in os.environ:
        raise InputError(
            "This process is below another mm-fsdp-ops run, which reaches it already. Keep one of the two."
        )
    program = _module(script) if module else _script(script)
    with tempfile.TemporaryDirectory(prefix="mm-run-") as events_folder:
        options = RunOptions(backend, strict, fuse, ulysses, ring, events_folder)
        run_setup.set_up(options)
        run_setup.reach_children(options)
        sys.argv = [script, *arguments]
        try:
            program()
        except SystemExit as stop:
            if stop.code:
                raise
        _report_unused(options)


def _module(name: str) -> Callable[[], object]:
    sys.path[0] = os.getcwd()
    package = name.partition(".")[0]  # Looking further would import the package before the patch is applied.
    if not package or importlib.util.find_spec(package) is None:
        raise InputError(f"The module {name} does not exist. Install it, or pass a file without -m.")
    return partial(_run_module, name)


def _run_module(name: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise InputError(f"The module {name} does not exist. Check its name.")
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _script(name: str) -> Callable[[], object]:
    path = name if os.path.isfile(name) else _command(name)
    sys.path[0] = str(Path(path).resolve().parent)
    return partial(runpy.run_path, path, run_name="__main__")


def _command(name: str) -> str:
    """It will run in this interpreter, so this environment's own commands come first."""
    path = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if path is None:
        raise InputError(f"{name} does not exist as a file or as a command. For a module, pass -m {name}.")
    with open(path, "rb") as file:
        start = file.read(1024)
    if not (start.startswith(b"#!") and b"python" in start):
        raise InputError(f"{path} is not written in Python. Pass the Python file, module or command that it starts.")
    return path


def _report_unused(options: RunOptions) -> None:
    run_setup.require_a_trainer_if_parallel(options)
    if options.fuse and not options.has_seen(Event.FUSED):
        output.say("note: nothing was fused. Load the model with from_pretrained or from_config.", err=True)
    if not options.has_seen(Event.ATTENDED):
        output.say(f"note: {run_setup.NO_ATTENTION}", err=True)
