"""Brings chat records into the one form that chat templates take."""

import copy
import json
import re
from typing import Any, NamedTuple

from mm_fsdp_ops import InputError

Message = dict[str, Any]

ROLES = "system", "developer", "user", "assistant", "tool"
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
REASONING = "reasoning_content", "thinking", "reasoning"
"""Data sets and templates differ in which of these keys they use."""
SWITCHES = "weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable", "learn"
"""Other trainers' ways to leave an answer out of the loss, by 0 or false."""
_MEANINGFUL_KEY = re.compile(
    "weight|loss|mask|train|learn|label|ignore|skip|reason(?!$)|think|thought|analysis|refusal|function_call|image|audio"
)
"""A message's key with such a name is no mere metadata: it says what to learn, or holds something that was said."""
_MESSAGES_AS_STRING = re.compile(r"""\s*\[\s*\{.*\b(role|from)["']\s*:\s*["'](user|human|assistant|gpt)["']""", re.S)
_UNREAD_FIELDS = "chat_template_kwargs", "functions", "image", "images", "video", "videos", "audio", "audios"


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    where: str
    is_plain: bool = False
    """A prompt and a completion that came as two strings, and so need no chat template."""

    def key(self) -> str:
        """The same for copies."""
        return json.dumps([self.messages, self.tools], sort_keys=True, ensure_ascii=False, default=str)


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and all(message.get(name) != 0 for name in SWITCHES)


def from_messages(messages: Any, record: dict[str, Any], where: str) -> Conversation:
    """`record` has what goes with the messages: tools, or a system prompt."""
    unread = [name for name in _UNREAD_FIELDS if record.get(name)]
    unread += [name for name in SWITCHES if record.get(name) not in (None, "", 1, "1")]
    if unread:
        raise InputError(f'{where}: "{unread[0]}" would be ignored. Remove it, or the whole record.')
    messages = _list_of(messages, "messages", where)
    if record.get("system"):
        system = {"role": "system", "content": record["system"]}
        if messages[:1] != [system]:
            messages = [system, *messages]
    tools = _list_of(record.get("tools") or [], "tools", where)
    tools = [_parse(tool, "a tool", where) for tool in tools]
    return checked(Conversation(messages, tools or None, where))


def from_completion(record: dict[str, Any], where: str) -> Conversation:
    """Only the completion is learnt, even where the prompt holds earlier answers."""
    prompt, completion = record["prompt"], record["completion"]
    if record.get("label") in (0, "0", "false", "False", "FALSE"):
        raise InputError(f'{where}: its "label" marks the completion as a bad one. Remove such records.')
    is_plain = not holds_messages(prompt) and not holds_messages(completion)
    if not holds_messages(prompt):
        prompt = [{"role": "user", "content": prompt}]
    if not holds_messages(completion):
        completion = [{"role": "assistant", "content": completion}]
    context = [_checked_message(message, where) for message in _list_of(prompt, "prompt", where)]
    context = [message | {"weight": 0} if is_learnt(message) else message for message in context]
    conversation = from_messages(context + _list_of(completion, "completion", where), record, where)
    return conversation._replace(is_plain=is_plain and len(conversation.messages) == 2 and not conversation.tools)


def holds_messages(value: Any) -> bool:
    """A table's cell has its messages as a string of JSON."""
    if isinstance(value, str):
        return bool(_MESSAGES_AS_STRING.match(value))
    return isinstance(value, list)


def checked(conversation: Conversation) -> Conversation:
    """A copy in the usual form. A chat template skips or misprints what it does not expect, and says nothing."""
    where = conversation.where
    messages = [_checked_message(message, where) for message in conversation.messages]
    if len(messages) < 2 or not any(map(is_learnt, messages)):
        raise InputError(f"{where}: the assistant answers nothing, so there is nothing to learn. Remove that record.")
    return conversation._replace(messages=messages)


def _checked_message(given: Any, where: str) -> Message:
    message = dict(given) if isinstance(given, dict) else {}
    if "from" in message and "role" not in message:
        message = _from_sharegpt(message, where)
    if message.get("role") not in ROLES:
        raise InputError(f'{where}: a message has no known "role", but {str(given)[:60]}. Use {", ".join(ROLES)}.')
    # Some templates take the mere key for a call, or for reasoning.
    message = {key: value for key, value in message.items() if key == "content" or value not in (None, "", [])}
    for key, value in message.items():
        if key in SWITCHES and value not in (0, 1):
            raise InputError(f'{where}: a message has "{key}": {value!r}, but is learnt whole or not. Use 1 or 0.')
        if key in REASONING and not isinstance(value, str):
            raise InputError(f'{where}: a message has no string under "{key}". Put its reasoning there as one.')
        if key not in (*SWITCHES, *REASONING) and _MEANINGFUL_KEY.search(key.lower()):
            raise InputError(
                f'{where}: a message has "{key}", which would be ignored. Remove it, or say the same by "content", '
                '"reasoning_content", "tool_calls" or "weight": 0.'
            )
    if "tool_calls" in message:
        calls = _list_of(message["tool_calls"], "tool_calls", where)
        message["tool_calls"] = [_checked_call(call, where) for call in calls]
    if isinstance(message.get("content"), list):
        message["content"] = "".join(_text_of_part(part, where) for part in message["content"])
    if not isinstance(message.get("content"), str | None if "tool_calls" in message else str):
        raise InputError(f'{where}: a message has no string under "content". Put its text there.')
    return message


def _from_sharegpt(turn: Message, where: str) -> Message:
    from trl.data_utils import maybe_convert_to_chatml

    (message,) = maybe_convert_to_chatml({"messages": [turn]})["messages"]
    # TRL renames the keys, but leaves the roles as they are.
    role = str(message["role"])
    if role != "function_call":
        return message | {"role": SHAREGPT_ROLES.get(role, role)}
    functions = _parse(message.get("content"), "a tool call", where)
    if not isinstance(functions, list):
        functions = [functions]
    calls = [{"type": "function", "function": function} for function in functions]
    return message | {"role": "assistant", "content": None, "tool_calls": calls}


def _checked_call(call: Any, where: str) -> dict[str, Any]:
    call = copy.deepcopy(call)  # Even one object that is listed twice must become two calls.
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise InputError(f'{where}: a tool call is malformed. Give it a "function" with a "name" and "arguments".')
    if "arguments" in function:  # A template would encode a string a second time.
        function["arguments"] = _parse(function["arguments"], "a tool call's arguments", where)
    return call


def _text_of_part(part: Any, where: str) -> str:
    if isinstance(part, dict) and part.get("type", "text") in ("text", "input_text", "output_text"):
        has_more = any(part[key] is not None and _MEANINGFUL_KEY.search(key) for key in part)
        if isinstance(part.get("text"), str) and not has_more:
            return part["text"]
    raise InputError(
        f'{where}: a message has the part {str(part)[:60]}. Keep only parts like {{"type": "text", "text": "..."}}.'
    )


def _list_of(value: Any, name: str, where: str) -> list[Any]:
    value = _parse(value, f'"{name}"', where)
    if not isinstance(value, list):
        raise InputError(f'{where}: "{name}" is no list. Put its entries in one.')
    return value


def _parse(value: Any, what: str, where: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise InputError(f"{where}: cannot read {what} ({error}). Write that as JSON.") from error
