"""The one check on chat data: all that the assistant said has a loss, and nothing else has."""

import copy
import json
import re
from typing import Any, NamedTuple

from conversations import REASONING, Message


class Answer(NamedTuple):
    """A conversation as text, up to the end of one of the assistant's turns."""

    context: str
    learnt: str


class Tag(NamedTuple):
    """A word that occurs once in a conversation. It tells a short or repeated text from its look-alikes."""

    word: str
    turn: int
    what: str


class UnfitTemplate(Exception):
    """What a chat template does wrong with a conversation, and the remedy."""


def with_tags(messages: list[Message]) -> tuple[list[Message], list[Tag]]:
    """A copy with a tag on each text, and on the name and the arguments of each tool call."""
    tags: list[Tag] = []

    def tagged(value: Any, turn: int, what: str) -> Any:
        if isinstance(value, dict):
            return {tagged(key, turn, what): tagged(item, turn, what) for key, item in value.items()}
        if isinstance(value, list):
            return [tagged(item, turn, what) for item in value]
        if not isinstance(value, str) or not value.strip():
            return value
        tags.append(Tag(f"qzx{len(tags)}xzq", turn, what))
        return value + tags[-1].word

    messages = copy.deepcopy(messages)
    for turn, message in enumerate(messages):
        for key in "content", *REASONING:
            if message.get(key):
                message[key] = tagged(message[key], turn, repr(message[key][:40]))
        for number, call in enumerate(message.get("tool_calls", ()), 1):
            function = call.get("function", call)
            for key in sorted(function.keys() - {"id", "type", "index"}):
                function[key] = tagged(function[key], turn, f"the {key} of tool call {number}")
    return messages, tags


def require_tags_in_place(answer: Answer, messages: list[Message], tags: list[Tag]) -> None:
    """`answer` is the last of `messages`, rendered with tags. A template may shorten earlier answers."""
    last = len(messages) - 1
    for tag in tags:
        if tag.turn > last:
            break
        role = messages[tag.turn]["role"]
        if tag.turn < last and tag.word in answer.learnt:
            raise UnfitTemplate(f"puts a loss on {tag.what}, of the role {role}. Correct its generation marks.")
        if tag.turn == last and tag.word not in answer.learnt:
            raise _left_out(tag.what, role)
        if role != "assistant" and tag.word not in answer.context:
            raise _left_out(tag.what, role)


def require_whole_texts(answer: Answer, messages: list[Message]) -> None:
    """A tag shows only that the end of a text is there."""
    shown_in = [(message, answer.context) for message in messages if message["role"] != "assistant"]
    for message, text in [*shown_in, (messages[-1], answer.learnt)]:
        for key in "content", *REASONING:
            for part in re.split("</?think>", message.get(key) or ""):
                part = part.strip()
                if part not in text and json.dumps(part, ensure_ascii=False)[1:-1] not in text:
                    raise _left_out(repr(part[:40]), message["role"])


def _left_out(what: str, role: str) -> UnfitTemplate:
    return UnfitTemplate(f"leaves out {what}, of the role {role}. Remove that, or use a template that shows it.")
