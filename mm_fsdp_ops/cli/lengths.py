"""Reads the document lengths that `plan` is given."""

import re
from pathlib import Path

from mm_fsdp_ops.core.errors import InputError

MAX_TOKENS, MAX_CHARACTERS = 2**30, 2**24


def read_lengths(path: Path) -> list[int]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Pass a UTF-8 file of token counts.") from error
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} is too long. Pass one row's token counts, in at most {MAX_CHARACTERS} characters.")
    return parse_lengths(text, str(path))


def parse_lengths(text: str, where: str) -> list[int]:
    """Whitespace, commas and semicolons separate, so a column, a row and a JSON list all read the same."""
    lengths: list[int] = []
    column = len(text.strip().splitlines()) > 1
    for number, line in enumerate(text.splitlines(), 1):
        place = f"{where}, line {number}" if column else where
        if grouped := _grouped_number(line, column):
            parts = re.findall(r"\d+", grouped[:40])
            raise InputError(
                f"{place}: {grouped[:40]!r} may have a thousands separator. "
                f"Write {''.join(parts)} for one length, or '{', '.join(parts)}' for several."
            )
        words = re.findall(r'[^\s,;\[\]"]+', line)
        if wrong := [word for word in words if not re.fullmatch(r"[0-9]{1,20}", word)]:
            raise InputError(
                f"{place}: {wrong[0][:40]!r} is not a token count. Give whole numbers only, with no header."
            )
        lengths += map(int, words)
    if not any(lengths):
        raise InputError(f"{where} has no tokens. Give at least one positive length.")
    if sum(lengths) > MAX_TOKENS:
        raise InputError(f"{where} has {sum(lengths)} tokens. Give the lengths of one row, of at most {MAX_TOKENS}.")
    return lengths


def _grouped_number(line: str, column: bool) -> str | None:
    """Some digits that could be one number written in groups, as well as several numbers."""
    # A leading zero gives it away, and so does a typographic space.
    if found := re.search(r"\b\d+([, \t]0|[^\S \t]\d)\d+", line):
        return found[0]
    if re.fullmatch(r"\s*\[[\d,]*\]\s*", line):  # JSON, as a program writes it.
        return None
    for word in re.findall(r"\d+(?:,\d+)*", line):
        if re.fullmatch(r"\d{1,3}(,\d{3}){1,2}|\d(,\d{3}){3}", word):
            return word
    # On its own, "100 200 300" is a row: no document has a hundred million tokens.
    spaced = r"\d{1,3}( \d{3})+" if column else r"\d{1,3} \d{3}|\d{1,2}( \d{3})+"
    return next((cell for cell in map(str.strip, re.split(r'[,;\t\[\]"]', line)) if re.fullmatch(spaced, cell)), None)
