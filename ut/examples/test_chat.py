"""The main example on chat data: its labels, accumulation, schedule and count of FLOPs."""

import json
import math
import shutil

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import mm_fsdp_ops as mm
from ut import models
from ut.commands import assert_refused
from ut.examples.conftest import example

chat, read_documents = example("chat.py"), example("corpus.py")["read_documents"]
TURNS = "{% for m in messages %}[{{ m.role[0] }}]BODY{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
TEXT = "{{ m.content }}<eos>"
PLAIN = TURNS.replace("BODY", TEXT)
MARKED = TURNS.replace(
    "BODY",
    "{% if m.role == 'assistant' %}{% generation %}" + TEXT + "{% endgeneration %}{% else %}" + TEXT + "{% endif %}",
)
FORGETFUL = TURNS.replace("BODY", "{{ m.content if loop.last else m.content.split('/')[-1] }}<eos>")


def messages(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def samples(folder, template, turns):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=template)
    found = chat["samples_of"](chat["Conversation"](turns, None, "line 1"), tokenizer)
    pairs = [zip(tokenizer.convert_ids_to_tokens(x["input_ids"]), x["assistant_masks"], strict=True) for x in found]
    return ["".join(token.upper() if said else token for token, said in x) for x in pairs]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, ["[u]b<eos>[a]HM/B<EOS>[u]c<eos>[a]D<EOS>"]),
        (MARKED, ["[u]b<eos>[a]HM/B<EOS>[u]c<eos>[a]D<EOS>"]),
        (FORGETFUL, ["[u]b<eos>[a]HM/B<EOS>", "[u]b<eos>[a]b<eos>[u]c<eos>[a]D<EOS>"]),
    ],
    ids=["plain", "marked", "forgetful"],
)
def test_only_answers_have_labels(small_model, template, expected):
    assert samples(small_model, template, messages("b", "hm/b", "c", "d")) == expected


@pytest.mark.parametrize(
    ("template", "more", "cause"),
    [
        (None, {}, "no chat template"),
        (PLAIN.replace("[a]", "[a]think"), {}, "line 1: .* where an answer starts"),
        (PLAIN.replace("<eos>", ""), {}, "and ends"),
        (
            PLAIN.replace("add_generation_prompt", "true").replace("[a]", "[assistant]").replace("[0]", ""),
            {},
            "and ends",
        ),
        (PLAIN, {"reasoning_content": "hm"}, "leaves out 'hm'"),
        (MARKED.replace("else %}{{ m.content }}", "else %}"), {}, "leaves out 'ask', of the role user"),
        ("{{ raise_exception('no') }}", {}, r"line 1: the chat template fails \(no\)"),
        (PLAIN, {"tool_calls": [{}]}, "would leave out the tool_calls"),
    ],
    ids=["none", "prompt", "no end", "always prompts", "reasoning", "role", "raises", "tools"],
)
def test_a_template_that_cannot_serve(small_model, template, more, cause):
    with pytest.raises(mm.InputError, match=cause):
        samples(small_model, template, [x | more for x in messages("ask", "b")])


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        ([{"from": "human", "value": "a"}], 'line 2: .* no known "role"'),
        (messages("a"), "line 2: the assistant answers nothing"),
        (messages("a", [{"text": "b"}]), 'no string under "content"'),
        ([x | {"weight": 0} for x in messages("a", "b")], "weight"),
        (messages("a", "\ud800"), "surrogate"),
        (messages("a", "b"), "other lines have text"),
    ],
)
def test_bad_conversations(tmp_path, turns, cause):
    (tmp_path / "x").write_text(f'{{"text": "a"}}\n{json.dumps({"messages": turns})}')
    with pytest.raises(mm.InputError, match=cause):
        read_documents(tmp_path / "x")


def test_tool_calls_as_apis_save_them(tmp_path):
    question, answer = messages("a", None)
    turns = [question | {"tool_calls": []}, answer | {"tool_calls": [{"function": {"arguments": '{"x": 1}'}}]}]
    (tmp_path / "x").write_text(json.dumps({"messages": turns}))
    (conversation,) = read_documents(tmp_path / "x")
    assert conversation.messages == [question, answer | {"tool_calls": [{"function": {"arguments": {"x": 1}}}]}]


def test_the_loss_is_that_of_the_answers_on_any_mesh_and_across_a_resume(finetune, small_model, tmp_path):
    folder = shutil.copytree(small_model, tmp_path / "chatty")
    (folder / "chat_template.jinja").write_text(PLAIN)
    pairs = [("why" * n, "because"[n:]) for n in range(1, 5)]
    lines = (json.dumps({"messages": messages(*pair)}) + "\n\n" for pair in pairs)
    (tmp_path / "chat").write_text("".join(lines), encoding="utf-8-sig", newline="\r\n")
    common = "--model", folder, "--data", "chat", "--steps", 4, "--warmup", 1, "--schedule", "cosine", "--rows", 4

    def figures(name, *arguments, **options):
        assert finetune(*common, "--metrics", name, "--checkpoints", "run", *arguments, **options).status == 0
        return [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]

    whole = figures("whole", "--save-every", 2)
    model, tokenizer = (x.from_pretrained(folder) for x in (transformers.LlamaForCausalLM, transformers.AutoTokenizer))
    losses = []
    for question, answer in pairs:
        ids = torch.tensor(tokenizer.encode(f"[u]{question}<eos>[a]{answer}<eos>"))
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses += each[-len(answer) - 1 :].tolist()
    assert whole[0]["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)
    assert [x["lr"] / 3e-3 for x in whole] == pytest.approx([0.5, 1, 0.75, 0.25])

    shutil.rmtree(tmp_path / "run/step-4")
    rest = figures("rest", "--accumulate", 2, "--keep", 1, ranks=2)
    assert [x["loss"] for x in rest] == pytest.approx([x["loss"] for x in whole[2:]], abs=1e-5)
    assert [x.name for x in (tmp_path / "run").iterdir()] == ["step-4"]
    assert_refused(finetune(*common, "--tokens", 8), "chat, line 7: the conversation has 23 tokens")


@pytest.mark.parametrize(("family", "window"), [("llama", math.inf), ("mistral", 4), ("deepseek_v3", math.inf)])
def test_the_flops_are_those_that_torch_counts(family, window):
    """Eager attention computes all pairs, where the count has only those that a query sees."""
    model = models.build(family, "eager", **({"sliding_window": window} if family == "mistral" else {}))
    model.config._experts_implementation, config, ids = "eager", model.config, torch.arange(12)[None]
    with FlopCounterMode(display=False) as counter:
        model(ids).logits.sum().backward()
    attention = model.model.layers[0].self_attn
    hidden = 12**2 - sum(min(x + 1, window) for x in range(12))
    widths = config.qk_head_dim + config.v_head_dim if family == "deepseek_v3" else 2 * attention.head_dim
    masked = 6 * config.num_attention_heads * widths * config.num_hidden_layers * hidden
    counted = example("flops.py")["of_batch"](model, {"position_ids": ids})
    assert counted == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)
