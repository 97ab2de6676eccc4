"""Turns conversations into samples in which only the assistant's tokens have labels."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import answers
from answers import Answer, UnfitTemplate
from conversations import REASONING, Conversation, Message, checked, is_learnt
from transformers.utils.chat_template_utils import render_jinja_template

from mm_fsdp_ops import InputError

Sample = dict[str, list[int]]
Spans = list[tuple[int, int]]

_QUESTION = {"role": "user", "content": "\ue000"}
_ANSWER = {"role": "assistant", "content": "\ue001"}
_NO_BOUNDS = (
    "does not show where an answer starts and ends. Put each answer, with the token that ends it, between "
    "{% generation %} and {% endgeneration %} in the template."
)


class Template(NamedTuple):
    """A chat template, and one way to use it."""

    source: str
    variables: dict[str, Any]
    bounds: Literal["marks", "prompt", "header"]
    """An answer is what `{% generation %}` marks, or what its turn adds to the prompt for it, or to the prompt less
    what that says on the model's behalf, such as `<think>`."""
    content_form: Literal["string", "null", "parts"] = "string"
    """Some templates show a call only where the content is null, and some take only a list of parts."""

    def render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> tuple[str, Spans]:
        (text,), spans = render_jinja_template(
            [[self._adapted(message) for message in messages]],
            tools=tools,
            chat_template=self.source,
            return_assistant_tokens_mask=self.bounds == "marks",
            add_generation_prompt=prompting,
            **self.variables,
        )
        return text, spans[0] if spans else []

    def _adapted(self, message: Message) -> Message:
        content: Any = message.get("content") or ""
        if self.content_form == "parts":
            content = [{"type": "text", "text": content}]
        elif self.content_form == "null" and "tool_calls" in message:
            content = content or None
        reasoning = [message[key] for key in REASONING if key in message]
        under_every_key = dict.fromkeys(REASONING, reasoning[0]) if reasoning else {}
        return under_every_key | message | {"content": content}

    def last_answer(self, messages: list[Message], tools: Any = None) -> Answer:
        text, spans = self.render(messages, tools)
        earlier = messages[:-1]
        if self.bounds == "marks":
            earlier_spans = self.render(earlier, tools)[1] if earlier else []
            own = spans[len(earlier_spans) :]
            if not own:
                raise UnfitTemplate(_NO_BOUNDS)
            return Answer(text[: own[0][0]], text[own[0][0] : own[-1][1]])
        header, prefill = self._prompt_ending()
        if earlier:
            prompt = self.render(earlier, tools, prompting=True)[0]
        else:  # No template renders an empty conversation, so a greeting is found by its header.
            prompt = text[: text.find(header) + len(header)] if header and header in text else text
        if self.bounds == "header" and not text.startswith(prompt):
            prompt = prompt.removesuffix(prefill)
        if not text.startswith(prompt) or text == prompt:
            raise UnfitTemplate(_NO_BOUNDS)
        return Answer(prompt, text[len(prompt) :])

    def _prompt_ending(self) -> tuple[str, str]:
        """What the template adds to ask for an answer: the part that a finished turn has too, and the rest."""
        prompt = self.render([_QUESTION], prompting=True)[0]
        start = _common_length(prompt, self.render([_QUESTION])[0])
        end = _common_length(prompt, self.render([_QUESTION, _ANSWER])[0])
        return prompt[start:end], prompt[end:]

    def takes_strings(self) -> bool:
        try:
            return _ANSWER["content"] in self.render([_QUESTION, _ANSWER])[0]
        except Exception:  # A template can raise anything.
            return False

    def require_an_ending(self) -> None:
        """GLM's template ends an answer with nothing, and an early one of Llama 3 with the prompt for another."""
        answer = self.last_answer([_QUESTION, _ANSWER])
        after_question = answer.context.rpartition(_QUESTION["content"])[2]
        ending = answer.learnt.rpartition(_ANSWER["content"])[2]
        if not ending.strip() or ("assistant" in after_question and ending.endswith(after_question)):
            raise UnfitTemplate(_NO_BOUNDS)


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def samples_of(conversation: Conversation, tokenizer: Any) -> list[Sample]:
    """One sample, unless the template rewrites earlier turns."""
    messages, tools, where, is_plain = checked(conversation)
    if not tokenizer.chat_template:
        if is_plain and tokenizer.eos_token:
            return [_joined(messages[0]["content"], messages[1]["content"], tokenizer)]
        raise InputError("The data has conversations, but the tokenizer has no chat template. Use an instruct model's.")
    failures = []
    for template in _templates(tokenizer, tools):
        try:
            found = _checked_answers(messages, tools, template)
        except UnfitTemplate as error:
            failures.append(str(error))
        except Exception as error:  # A template can raise anything.
            failures.append(f"fails ({error}). Correct or remove that record.")
        else:
            return [_tokenized(text, spans, tokenizer) for text, spans in _merged(found)]
    # The way that got furthest has the true cause.
    cause = min(failures, key=lambda failure: (failure == _NO_BOUNDS, failure.startswith("fails")))
    raise InputError(f"{where}: the chat template {cause}")


def _templates(tokenizer: Any, tools: Any) -> Iterator[Template]:
    """The ways to try. The tokenizer's own template comes first, since the model will be prompted with that."""
    own = Template(tokenizer.get_chat_template(tools=tools), tokenizer.special_tokens_map, "prompt")
    has_marks = re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", own.source)
    for form in ("string", "null") if own.takes_strings() else ("parts",):
        template = own._replace(content_form=form)
        if has_marks:
            yield template._replace(bounds="marks")
        yield template
        if training_source := _training_template(tokenizer):
            yield template._replace(source=training_source, bounds="marks")
        yield template._replace(bounds="header")


def _training_template(tokenizer: Any) -> str | None:
    """TRL has copies of well-known templates, mended and marked for training."""
    from trl.chat_template_utils import get_training_chat_template

    try:
        return get_training_chat_template(tokenizer, require_prefix_preservation=False)
    except ValueError:  # It has none for this one.
        return None


def _checked_answers(messages: list[Message], tools: Any, template: Template) -> list[Answer]:
    template.require_an_ending()
    if tools and template.render(messages, tools)[0] == template.render(messages)[0]:
        raise UnfitTemplate("leaves out the tools. Use a model that has tools.")
    tagged, tags = answers.with_tags(messages)
    found = []
    for end, message in enumerate(messages, 1):
        if is_learnt(message):
            found.append(template.last_answer(messages[:end], tools))
            answers.require_whole_texts(found[-1], messages[:end])
            answers.require_tags_in_place(template.last_answer(tagged[:end], tools), messages[:end], tags)
    return found


def _merged(found: list[Answer]) -> list[tuple[str, Spans]]:
    """Answers share a text as long as each goes on from the one before.

    Qwen3's template drops the reasoning of earlier turns, so there an answer starts a text of its own.
    """
    texts: list[tuple[str, Spans]] = []
    for context, learnt in found:
        goes_on = texts and context.startswith(texts[-1][0])
        spans = texts.pop()[1] if goes_on else []
        texts.append((context + learnt, [*spans, (len(context), len(context) + len(learnt))]))
    return texts


def _tokenized(text: str, spans: Spans, tokenizer: Any) -> Sample:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    mask = [int(any(start < b and end > a for a, b in spans)) for start, end in encoded["offset_mapping"]]
    return {"input_ids": encoded["input_ids"], "assistant_masks": mask}


def _joined(prompt: str, completion: str, tokenizer: Any) -> Sample:
    """With no template, the completion follows the prompt directly."""
    starts_with_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    context = tokenizer.bos_token + prompt if starts_with_bos else prompt
    text = context + completion + tokenizer.eos_token
    return _tokenized(text, [(len(context), len(text))], tokenizer)


def stop_tokens(samples: Iterable[Sample], tokenizer: Any) -> set[int]:
    """The tokens with which the model learns to end its answers."""
    found = set()
    for sample in samples:
        tokens = zip(sample["input_ids"], sample["assistant_masks"], strict=True)
        for has_loss, run in itertools.groupby(tokens, key=lambda pair: pair[1]):
            if has_loss:
                visible = (token for token, _ in reversed(list(run)) if tokenizer.decode([token]).strip())
                found.update(itertools.islice(visible, 1))
    return found
