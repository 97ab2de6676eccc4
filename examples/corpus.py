"""Reads documents from a file, and packs them into rows."""

import bisect
import itertools
import random
import re
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import conversations
import records
import torch
from torch import Tensor

from mm_fsdp_ops import InputError

UNREAD_SUFFIXES = ".xml", ".yaml", ".yml", ".tab", ".psv"


def read_documents(path: Path | None, field: str = "text", as_text: bool = False) -> list[Any]:
    """Strings or conversations, read as the file's suffix says. In a text file, blank lines separate documents."""
    if path is None:
        return [paragraph for topic in sorted(topics) for paragraph in _paragraphs(topics[topic])]
    suffix = path.suffix.lower()
    if suffix in records.READERS and not as_text:
        documents = [_document_of(record, field, where) for where, record in records.READERS[suffix](path)]
    else:
        text = records.read_text(path)
        if not as_text and (suffix in UNREAD_SUFFIXES or _is_plainly_json(text)):
            raise InputError(
                f"{path} holds records, and would be read as text. Save it as JSONL, with a name that ends in .jsonl, "
                "or pass --as-text to train on it as it is."
            )
        documents = _paragraphs(text)
    documents = [document for document in documents if not isinstance(document, str) or document.strip()]
    if not documents:
        raise InputError(f"{path} has no text. Pass a file with at least one document.")
    chats = [document for document in documents if not isinstance(document, str)]
    if 0 < len(chats) < len(documents):
        raise InputError(f"{chats[0].where} has messages, but other records have text. Keep to one kind.")
    return documents


def _is_plainly_json(text: str) -> bool:
    """It starts with a JSON object, or half of its lines do."""
    opening = re.compile(r'[\s\[]*\{\s*"')
    lines = [line for line in text.split("\n") if line.strip()]
    objects = [line for line in lines if opening.match(line)]
    return bool(opening.match(text)) or 2 * len(objects) >= len(lines) > 0


def _paragraphs(text: str) -> list[str]:
    return [part.strip("\n").rstrip() for part in re.split(r"\n(?:[^\S\n]*\n)+", text) if part.strip()]


def _document_of(record: Any, field: str, where: str) -> str | conversations.Conversation:
    if not isinstance(record, dict):
        raise InputError(f'{where} is no object. Write each record like {{"{field}": "..."}}.')
    value = record.get(field)
    may_be_elsewhere = field == "text" and not value
    messages = record.get("messages") or record.get("conversations")
    document: str | conversations.Conversation
    if conversations.holds_messages(value):
        document = conversations.from_messages(value, record, where)
    elif may_be_elsewhere and messages:
        document = conversations.from_messages(messages, record, where)
    elif may_be_elsewhere and "prompt" in record and "completion" in record:
        document = conversations.from_completion(record, where)
    elif isinstance(value, str):
        document = value
    else:
        raise InputError(
            f"{where}: no string under {field!r}, among the fields {list(record)}. Name the field of the text or "
            "messages with --field. A table needs a header, and commas (in a .tsv file, tabs) between its cells."
        )
    if re.search("[\ud800-\udfff]", document if isinstance(document, str) else document.key()):
        raise InputError(f"{where}: the text holds half of a surrogate pair. Remove or complete that \\u escape.")
    return document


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
