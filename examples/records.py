"""Reads the records of a JSON, CSV or Parquet file, with every value as the file has it."""

import csv
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from mm_fsdp_ops import InputError

Records = list[tuple[str, Any]]
"""Each record, after its place in the file."""


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Pass a file as --data.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 ({error.reason} at byte {error.start}). Unpack it, or save it as UTF-8."
        ) from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
    return text


def read_json(path: Path) -> Records:
    """One array, or an object on each line.

    `datasets` is not used here, because it changes values: "2024-01-01" to a date, "12" to 12, and 1e-12 to 0.
    """
    text = read_text(path)
    if text.lstrip().startswith("["):
        return [(f"{path}, item {number}", item) for number, item in enumerate(_parse_json(text, path, 1), 1)]
    lines = enumerate(text.split("\n"), 1)
    return [(f"{path}, line {number}", _parse_json(line, path, number)) for number, line in lines if line.strip()]


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}: {error.msg} (column {error.colno}). Put one JSON object on "
            "each line, or all of them in one array."
        ) from error


def read_csv(path: Path, separator: str = ",") -> Records:
    """The first row names the columns, and every cell is a string."""
    text = read_text(path).lstrip("\n ")
    if not text:
        return []
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    first_line = text.partition("\n")[0]
    most_columns = first_line.count(separator) + 1
    header, *rows = _load(
        "csv",
        text.encode(),
        f"Cannot read {path} as a table. Start it with a header, separate its cells by {separator!r}, and put quotes "
        "around a cell that holds that or a quote.",
        sep=separator,
        skipinitialspace=f"{separator} " in first_line,
        engine="python",  # The C parser drops stray quotes, and fills up short rows.
        header=None,  # Under a header that is too short, pandas would take each row's first cell for an index.
        chunksize=None,
        converters=dict.fromkeys(range(most_columns), lambda cell: cell),  # "007" is no number,
        na_filter=False,  # and "None" and "NA" are answers like any other.
    )
    names = [name.strip() for name in header.values()]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    records = []
    for number, row in enumerate(rows, 2):
        if None in row.values():
            raise InputError(f"{path}, row {number} has too few cells. Put quotes around a cell that has line breaks.")
        if any(cell.strip() for cell in row.values()):
            records.append((f"{path}, row {number}", dict(zip(names, row.values(), strict=True))))
    return records


def read_tsv(path: Path) -> Records:
    return read_csv(path, "\t")


def read_parquet(path: Path) -> Records:
    rows = _load("parquet", path.read_bytes(), f"Cannot read {path} as Parquet. Copy or write it again.")
    return [(f"{path}, row {number}", _without_nulls(row)) for number, row in enumerate(rows, 1)]


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all others in its column, with null for those that it lacked."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _load(kind: str, content: bytes, advice: str, **options: Any) -> list[dict[str, Any]]:
    """`datasets` gets a copy in a new folder. It would take a name for a pattern, and keep a cache of the data."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(logging.CRITICAL)  # It logs each error that it raises.
    read = getattr(datasets.Dataset, f"from_{kind}")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, f"data.{kind}")
        copy.write_bytes(content)
        try:
            return list(read(str(copy), cache_dir=folder, keep_in_memory=True, **options))
        except Exception as error:  # pandas, pyarrow and datasets each have types of their own.
            raise InputError(f"{advice} The reader says: {error.__cause__ or error}") from error


READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_tsv,
    ".parquet": read_parquet,
}
