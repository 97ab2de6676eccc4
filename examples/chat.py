"""Turns conversations into samples in which only the assistant's tokens have labels."""

import functools
import json
import re
from typing import Any, NamedTuple

from mm_fsdp_ops import InputError

ROLES = "system", "developer", "user", "assistant", "tool"
SWITCHES = "weight", "loss", "loss_mask", "train", "training"
"""Other trainers' ways to leave a message out of the loss."""
Spans = list[tuple[int, int]]


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None
    where: str

    def key(self) -> str:
        """The same for copies."""
        return json.dumps([self.messages, self.tools], sort_keys=True, ensure_ascii=False)


def checked(conversation: Conversation) -> Conversation:
    """A chat template skips or misprints what it does not expect, and says nothing."""
    messages, _, where = conversation
    for message in messages:
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            raise InputError(f'{where}: a message has no known "role". Use {", ".join(ROLES)}.')
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)  # Some templates take the key for a call.
        if not isinstance(message.get("content"), str | None if "tool_calls" in message else str):
            raise InputError(f'{where}: a message has no string under "content". Put its text there.')
        if switch := next((name for name in SWITCHES if message.get(name) not in (1, None)), None):
            raise InputError(f'{where}: a message has "{switch}", which the loss would not see. Remove it.')
        if message.get("function_call"):
            raise InputError(f'{where}: no chat template shows a "function_call". Put it in a list, as "tool_calls".')
        try:
            for function in (call.get("function", call) for call in message.get("tool_calls", ())):
                if isinstance(function.get("arguments"), str):  # A template would encode them a second time.
                    function["arguments"] = json.loads(function["arguments"])
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"{where}: a tool call is malformed ({error}). Give it JSON arguments.") from error
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise InputError(f"{where}: the assistant answers nothing, so there is nothing to learn. Remove that line.")
    return conversation


def samples_of(conversation: Conversation, tokenizer: Any) -> list[dict[str, list[int]]]:
    """One sample, unless the template rewrites earlier turns."""
    messages, tools, where = conversation
    if not tokenizer.chat_template:
        raise InputError("The data has conversations, but the tokenizer has no chat template. Use an instruct model's.")
    template = tokenizer.get_chat_template(tools=tools)
    for name, is_used in ("tools", tools), ("tool_calls", any(message.get("tool_calls") for message in messages)):
        if is_used and name not in template:
            raise InputError(f"{where}: the chat template would leave out the {name}. Use a model that has tools.")
    try:
        if re.search(r"\{%-?\s*generation\s*-?%\}", template):
            options = {"tools": tools, "return_dict": True, "return_assistant_tokens_mask": True}
            samples = [dict(tokenizer.apply_chat_template(messages, **options))]
            text = tokenizer.apply_chat_template(messages, tools, tokenize=False)
            _require_shown([x for x in messages if x["role"] != "assistant"] + messages[-1:], text, where)
        else:
            samples = [_tokenized(text, spans, tokenizer) for text, spans in _answers(conversation, tokenizer)]
    except InputError:
        raise
    except Exception as error:  # A template can raise anything.
        raise InputError(f"{where}: the chat template fails ({error}). Correct or remove that line.") from error
    if not all(any(sample["assistant_masks"]) for sample in samples):
        raise InputError(f"{where}: the chat template marks none of the assistant's tokens. Remove that line.")
    return samples


def _answers(conversation: Conversation, tokenizer: Any) -> list[tuple[str, Spans]]:
    """An answer is what a turn adds to the prompt from which the model would generate it.

    Qwen3's template drops the reasoning of earlier turns. A prompt that does not go on from the text so far therefore
    starts a new sample.
    """
    messages, tools, where = conversation
    texts: list[tuple[str, Spans]] = []
    render = functools.partial(tokenizer.apply_chat_template, tools=tools, tokenize=False)
    is_endless = _is_endless(render)
    for turn in (x for x in range(1, len(messages)) if messages[x]["role"] == "assistant"):
        prompt, text = render(messages[:turn], add_generation_prompt=True), render(messages[: turn + 1])
        if not text.startswith(prompt) or is_endless:
            raise InputError(
                f"{where}: the chat template does not show where an answer starts and ends. Mark the "
                "answers in the template with {% generation %} and {% endgeneration %}."
            )
        _require_shown([x for x in messages[:turn] if x["role"] != "assistant"], prompt, where)
        _require_shown([messages[turn]], text[len(prompt) :], where)
        earlier = texts.pop()[1] if texts and prompt.startswith(texts[-1][0]) else []
        texts.append((text, [*earlier, (len(prompt), len(text))]))
    return texts


def _is_endless(render: Any) -> bool:
    """GLM's template ends an answer with nothing, and an early one of Llama 3 with the prompt for another."""
    turns = [{"role": "user", "content": "\ue000"}, {"role": "assistant", "content": "\ue001"}]
    after_question = render(turns[:1], add_generation_prompt=True).rpartition("\ue000")[2]
    after_answer = render(turns).rpartition("\ue001")[2]
    return not after_answer.strip() or ("assistant" in after_question and after_answer.endswith(after_question))


def _require_shown(messages: list[dict[str, Any]], text: str, where: str) -> None:
    for message in messages:
        said = (message.get(name) or "" for name in ("content", "reasoning_content", "thinking"))
        for part in (x.strip() for whole in said for x in re.split("</?think>", whole)):
            if not any(x in text for x in (part, json.dumps(part, ensure_ascii=False)[1:-1])):
                raise InputError(
                    f"{where}: the chat template leaves out {part[:40]!r}, of the role {message['role']}. Remove that, "
                    "or use a template that shows it."
                )


def _tokenized(text: str, spans: Spans, tokenizer: Any) -> dict[str, list[int]]:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    mask = [int(any(start < b and end > a for a, b in spans)) for start, end in encoded["offset_mapping"]]
    return {"input_ids": encoded["input_ids"], "assistant_masks": mask}
