"""Tells records from prose, so that a table or a JSON file is never trained on as if it were text."""

import csv
import io
import json
import re
from collections import Counter

JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
OTHER_SUFFIXES = ".csv", ".tsv", ".tab", ".psv", ".xml", ".yaml", ".yml"
SAMPLE = 2**16
DELIMITERS = {",": "CSV", ";": "CSV", "\t": "TSV", "|": "a table"}


def format_of(text: str, suffix: str, field: str) -> str:
    """Return "text", "JSONL", or the name of a format that the examples do not read."""
    text = text.lstrip()
    if suffix in JSON_SUFFIXES or isinstance(_json(text.partition("\n")[0]), dict):
        return "JSONL"
    lines = [line for line in text[:SAMPLE].split("\n") if line.strip()]
    records = sum(bool(re.match(r"""\s*[\[{]+\s*["']""", line)) or type(_json(line)) is list for line in lines)
    opens = re.search(r"""\A[\[\s]*\{\s*["']|\A\[\s*["'].*["']\s*[,\]]""", text[:SAMPLE])
    if opens or 2 * records >= len(lines) > 0 or isinstance(_json(text), list):
        return "JSON"
    if len(lines) > 1 and all(isinstance(_json(line), str) for line in lines):
        return "a list of quoted strings"
    if text.startswith("<?xml"):
        return "XML"
    if suffix in OTHER_SUFFIXES:
        return suffix[1:].upper()
    return next((name for mark, name in DELIMITERS.items() if _is_table("\n".join(lines), mark, field)), "text")


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_table(sample: str, delimiter: str, field: str) -> bool:
    """It has a header that names the field, or most rows have one width. In prose, a space follows a comma."""
    rows = list(csv.reader(io.StringIO(sample), delimiter=delimiter))
    header = [cell.strip() for cell in rows[0]] if rows else []
    if field in header and sample.strip() != field and not any(" " in cell for cell in header):
        return True
    filled = ((len(row), [cell for cell in row if cell.strip()]) for row in rows)
    widths = Counter(width for width, cells in filled if len(cells) > 1 and not cells[1].startswith(" "))
    return 2 * max(widths.values(), default=0) > len(rows) > 1
