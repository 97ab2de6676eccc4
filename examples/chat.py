"""Turns conversations into samples in which only the assistant's tokens have labels."""

import json
import re
from typing import Any, NamedTuple

from mm_fsdp_ops import InputError

ROLES = "system", "developer", "user", "assistant", "tool"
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
        if not isinstance(content := message.get("content"), str) and not (
            content is None and message.get("tool_calls")
        ):
            raise InputError(f'{where}: a message has no string under "content". Put its text there.')
        if message.get("weight", 1) not in (1, None):
            raise InputError(f'{where}: a message has a "weight", which the loss would not see. Remove it.')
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
    for turn in (x for x in range(1, len(messages)) if messages[x]["role"] == "assistant"):
        prompt = tokenizer.apply_chat_template(messages[:turn], tools, tokenize=False, add_generation_prompt=True)
        text = tokenizer.apply_chat_template(messages[: turn + 1], tools, tokenize=False)
        if not text.startswith(prompt):
            raise InputError(
                f"{where}: the chat template writes an answer that does not go on from its own prompt. Mark the "
                "answers in the template with {% generation %} and {% endgeneration %}."
            )
        earlier = texts.pop()[1] if texts and prompt.startswith(texts[-1][0]) else []
        texts.append((text, [*earlier, (len(prompt), len(text))]))
    return texts


def _tokenized(text: str, spans: Spans, tokenizer: Any) -> dict[str, list[int]]:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    mask = [int(any(start < b and end > a for a, b in spans)) for start, end in encoded["offset_mapping"]]
    return {"input_ids": encoded["input_ids"], "assistant_masks": mask}
