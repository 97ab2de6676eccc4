"""Checks where a run will write before it trains, and turns a failed write into one line on every rank."""

import argparse
import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mm_fsdp_ops import InputError


def on_every_rank(work: Callable[[], Any]) -> list[Any]:
    """Every rank's result. If `work` fails on one rank, it fails on all, so that none is left waiting."""
    try:
        mine = work()
    except (InputError, OSError) as error:
        mine = error
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, mine)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def on_first_rank(work: Callable[[], Any]) -> Any:
    return on_every_rank(work if dist.get_rank() == 0 else lambda: None)[0]


def reason_of(error: BaseException) -> str:
    """torch.save hides the system's error behind one of its own."""
    cause = error.__context__ if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError) else error
    return getattr(cause, "strerror", None) or str(cause)


@contextlib.contextmanager
def writing(path: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # On a full disk, torch, safetensors and tokenizers each raise a type of their own.
        remedy = f"Make sure that it can be written and has space, or pass another {flag}."
        raise InputError(f"Cannot write {path}: {reason_of(error)}. {remedy}") from error


@contextlib.contextmanager
def removed_on_failure(folder: Path) -> Iterator[None]:
    """Half of a checkpoint only takes up space. The failure must be one that all ranks raise."""
    try:
        yield
    except (InputError, OSError):
        on_first_rank(lambda: shutil.rmtree(folder, ignore_errors=True))
        raise


def try_folder(folder: Path, flag: str) -> None:
    """Make the folder, and write in it."""
    with writing(folder, flag):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(b"0")


def try_all(options: argparse.Namespace, saving: bool) -> None:
    if options.checkpoints and saving:
        on_every_rank(lambda: try_folder(options.checkpoints, "--checkpoints"))
    if options.export:
        on_first_rank(lambda: try_folder(real(options.export).parent, "--export"))
    if options.metrics:
        on_first_rank(lambda: append(options.metrics, ""))


def append(path: Path, text: str) -> None:
    with writing(path, "--metrics"), path.open("a", encoding="utf-8") as file:
        file.write(text)


def real(path: Path | str) -> Path:
    return Path(os.path.realpath(path))


def check_paths(options: argparse.Namespace) -> None:
    """Refuse outputs that would get in each other's way, or that would spoil an input."""
    given = {name: real(path) for name in ("export", "checkpoints", "metrics") if (path := getattr(options, name))}
    for outer, folder in given.items():
        for inner, path in given.items():
            if inner == outer or not path.is_relative_to(folder):
                continue
            # Only the checkpoints' folder can hold other things, under names that no checkpoint takes.
            if outer != "checkpoints" or path == folder or re.match(r"step-\d", path.relative_to(folder).parts[0]):
                raise InputError(f"--{inner} {path} clashes with --{outer} {folder}. Give each a place of its own.")
    if (export := given.get("export")) and export.exists():
        if not export.is_dir() or any(export.iterdir()):
            raise InputError(f"{options.export} is not an empty folder. Pass a new one as --export.")
        if os.path.ismount(export):
            raise InputError(f"{options.export} is a mount point. Pass a new folder inside it as --export.")
    if (metrics := given.get("metrics")) and metrics.is_file():
        if (data := getattr(options, "data", None)) and data.exists() and metrics.samefile(data):
            raise InputError(f"--metrics would append to the data, {data}. Pass another file.")
        if options.model and real(options.metrics.parent) == real(options.model) and not _holds_metrics(metrics):
            raise InputError(f"--metrics would append to a file of the model, {options.metrics}. Pass another file.")


def _holds_metrics(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(7) in (b"", b'{"step"')
