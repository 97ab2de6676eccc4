"""Reads documents from a text or JSONL file, and packs them into rows."""

import bisect
import itertools
import json
import random
import re
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import chat
import formats
import torch
from torch import Tensor

from mm_fsdp_ops import InputError


def read_documents(path: Path | None, field: str = "text", as_text: bool = False) -> list[Any]:
    """JSONL, under any name, has a string or a conversation on each line. In text, blank lines separate documents."""
    if path is None:
        return [paragraph for topic in sorted(topics) for paragraph in _paragraphs(topics[topic])]
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Pass a text or JSONL file as --data.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 ({error.reason} at byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
    found = "text" if as_text else formats.format_of(text, path.suffix.lower(), field)
    if found == "JSONL":
        lines = enumerate(text.split("\n"), 1)
        documents = [_field_of(line, field, f"{path}, line {number}") for number, line in lines if line.strip()]
        if conversations := [x for x in documents if isinstance(x, chat.Conversation)]:
            if len(conversations) < len(documents):
                raise InputError(f"{conversations[0].where} has messages, but other lines have text. Keep to one kind.")
            return conversations
    elif found == "text":
        documents = _paragraphs(text)
    else:
        raise InputError(
            f"{path} looks like {found}. Convert it to JSONL, with one object like {json.dumps({field: '...'})} on "
            "each line, or pass --as-text to train on it as it is."
        )
    if not any(map(str.strip, documents)):
        raise InputError(f"{path} has no text. Pass a file with at least one document.")
    return [document for document in documents if document.strip()]


def _paragraphs(text: str) -> list[str]:
    return [part.strip("\n").rstrip() for part in re.split(r"\n(?:[^\S\n]*\n)+", text) if part.strip()]


def _field_of(line: str, field: str, where: str) -> Any:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{where}: {error.msg} (column {error.colno}). Put one JSON object on each line.") from error
    record = record if isinstance(record, dict) else {}
    value = record.get(field, record.get("messages") if field == "text" else None)
    if isinstance(value, list):
        if unused := next((name for name in ("system", "chat_template_kwargs") if record.get(name)), None):
            raise InputError(f'{where}: "{unused}" would be ignored. Put it in the messages, or in the chat template.')
        value = chat.checked(chat.Conversation(value, record.get("tools") or None, where))
    elif not isinstance(record.get(field), str):
        raise InputError(f"{where}: no string under {field!r}. Name the field of the text or messages with --field.")
    if re.search("[\ud800-\udfff]", value if isinstance(value, str) else value.key()):
        raise InputError(f"{where}: the text holds half of a surrogate pair. Remove or complete that \\u escape.")
    return value


def pack(documents: Iterable[list[int]], tokens: int, seed: int) -> Tensor:
    """`[rows, 2, tokens]`: ids and positions. A document that overflows its row goes on in the next, from position 0.

    The last row is filled up with the first tokens again, so that no token is left out.
    """
    shuffled = [torch.tensor(document) for document in _shuffled(documents, seed)]
    stream = torch.stack([torch.cat(shuffled), torch.cat([torch.arange(len(document)) for document in shuffled])])
    rows = -(-stream.shape[1] // tokens)
    ids, positions = stream[:, torch.arange(rows * tokens) % stream.shape[1]].view(2, rows, tokens)
    return torch.stack([ids, positions.minimum(torch.arange(tokens))], 1)


def unseen(documents: Iterable[list[int]], seen_tokens: int, seed: int) -> list[list[int]]:
    """The documents that `pack` puts after its first `seen_tokens` tokens, less any copy of an earlier one."""
    shuffled = _shuffled(documents, seed)
    first = bisect.bisect_left([0, *itertools.accumulate(map(len, shuffled))], seen_tokens)
    seen = set(map(tuple, shuffled[:first]))
    return [document for document in shuffled[first:] if tuple(document) not in seen]


def _shuffled(documents: Iterable[list[int]], seed: int) -> list[list[int]]:
    shuffled = [document for document in documents if document]
    random.Random(seed).shuffle(shuffled)
    return shuffled


def batch_of(rows: Tensor) -> dict[str, Tensor]:
    """Positions mark the documents. `shard_batch` shifts the labels, and lets none cross a boundary."""
    ids, positions = rows.unbind(1)
    return {"input_ids": ids, "labels": ids, "position_ids": positions}
