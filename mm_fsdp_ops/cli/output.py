"""What the commands share: options, tables, and reports that never replace a file."""

import json
import math
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.core.registry import AUTO
from mm_fsdp_ops.ops import REGISTRY

REPORT_FORMAT = 1
CELL_WIDTH = 64
SIZE = click.IntRange(1, 4096)
"""For ranks, heads and channels."""


class Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):  # It compares as within any range.
            self.fail(f"{param.opts[0] if param else 'The value'} is nan. Pass a number.", param, ctx)
        return number


RATE, DELAY = Number(1e-6, 1e9), Number(0, 1e9)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON in place of the table.")
backend_option = click.option("--backend", type=click.Choice([AUTO, *REGISTRY.backends()]), default=AUTO)


def machine_options(command: Any) -> Any:
    """The speeds that the cost model assumes."""
    for option in (
        click.option("--memory-gbs", type=RATE, default=1200.0, help="A rank's bandwidth to its memory."),
        click.option("--ulysses-gbs", type=RATE, default=100.0, help="A rank's bandwidth inside a node."),
        click.option("--ring-gbs", type=RATE, default=25.0, help="A rank's bandwidth between nodes."),
        click.option("--tflops", type=RATE, default=150.0, help="A rank's speed in its kernels."),
        click.option("--node-size", type=SIZE, default=8, help="Ranks in a node."),
    ):
        command = option(command)
    return command


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: object, err: bool = False) -> None:
    if is_first_rank():
        click.echo(text, err=err)


def table(rows: Iterable[Sequence[object]], headers: Sequence[str], numbers: Sequence[str] = ()) -> str:
    """The columns named in `numbers` are aligned to the right. Every cell stays the text that it is."""
    cells = [[textwrap.fill(" ".join(str(cell).split()), CELL_WIDTH) for cell in row] for row in rows]
    alignment = ["right" if header in numbers else "left" for header in headers]
    return tabulate(cells, headers, disable_numparse=True, colalign=alignment if cells else None)


def report_of(kind: str, **fields: Any) -> dict[str, Any]:
    created = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return {"report": kind, "format": REPORT_FORMAT, "created": created, **fields}


def as_text(report: dict[str, Any]) -> str:
    return json.dumps(report, indent=1)


def output_option(kind: str, suffixes: Sequence[str], text: str) -> Callable[[Any], Any]:
    """Gives the command one path for each suffix. They are checked before the work starts."""

    def paths(context: click.Context, parameter: click.Parameter, given: Path | None) -> list[Path]:
        stem = given or Path(f"mm-{kind}-{datetime.now():%Y%m%d-%H%M%S-%f}")
        stem = stem.with_suffix("") if stem.suffix in suffixes else stem
        found = [Path(f"{stem}{suffix}") for suffix in suffixes]
        for path in found if is_first_rank() else ():
            if path.exists():
                raise InputError(f"{path} exists. Pass another --output, or remove it.")
            if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
                raise InputError(f"Cannot write in the folder {path.parent}. Pass another --output.")
        return found

    default = f"  [default: mm-{kind}-DATE-TIME]"
    return click.option("--output", type=Path, metavar="NAME", callback=paths, help=text + default)


@contextmanager
def within_memory(remedy: str) -> Iterator[None]:
    """Sizes within a command's limits may still be too much for this machine. On a CPU, torch has no type for that."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory|bad_alloc", str(error)):
            raise
        raise click.ClickException(f"This machine ran out of memory. {remedy}") from error


def write(paths: Sequence[Path], *writers: Callable[[Path], object]) -> None:
    """Rank 0 calls each writer with its path."""
    if not is_first_rank():
        return
    for path, writer in zip(paths, writers, strict=True):
        try:
            writer(path)
        except OSError as error:
            raise click.ClickException(f"Cannot write {path}: {error.strerror}.") from error
    say(f"wrote {' and '.join(map(str, paths))}", err=True)
