"""The main example on chat data: its labels, accumulation, schedule and count of FLOPs."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import mm_fsdp_ops as mm
from mm_fsdp_ops.training.flops import Flops
from ut import models
from ut.commands import assert_refused
from ut.examples.conftest import example, save_with_tokenizer

chat, read_documents = example("chat.py"), example("corpus.py")["read_documents"]
TURNS = "{% for m in messages %}[{{ m.role[0] }}]BODY{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
TEXT = "{{ m.content }}<eos>"
PLAIN = TURNS.replace("BODY", TEXT)
MARKED = TURNS.replace(
    "BODY",
    "{% if m.role == 'assistant' %}{% generation %}" + TEXT + "{% endgeneration %}{% else %}" + TEXT + "{% endif %}",
)
FORGETFUL = TURNS.replace("BODY", "{{ m.content if loop.last else m.content.split('/')[-1] }}<eos>")
MARKED_FORGETFUL = MARKED.replace("m.content", "m.content if loop.last else m.content.split('/')[-1]")
SLOW = pytest.mark.slow
END = "{% endgeneration %}"
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": "b"}}}


def messages(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def samples(folder, template, turns, tools=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=template)
    found = chat["samples_of"](chat["Conversation"](turns, tools, "line 1"), tokenizer)
    pairs = [zip(tokenizer.convert_ids_to_tokens(x["input_ids"]), x["assistant_masks"], strict=True) for x in found]
    return ["".join(token.upper() if said else token for token, said in x) for x in pairs]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, ["[u]b<eos>[a]HM/B<EOS>[u]c<eos>[a]D<EOS>"]),
        (MARKED, ["[u]b<eos>[a]HM/B<EOS>[u]c<eos>[a]D<EOS>"]),
        (FORGETFUL, ["[u]b<eos>[a]HM/B<EOS>", "[u]b<eos>[a]b<eos>[u]c<eos>[a]D<EOS>"]),
        (MARKED_FORGETFUL, ["[u]b<eos>[a]HM/B<EOS>", "[u]b<eos>[a]b<eos>[u]c<eos>[a]D<EOS>"]),
        (PLAIN.replace("[a]", "[a]hush"), ["[u]b<eos>[a]HM/B<EOS>[u]c<eos>[a]D<EOS>"]),
        (MARKED.replace("<eos>" + END, END + "<eos>"), ["[u]b<eos>[a]HM/B<EOS>[u]c<eos>[a]D<EOS>"]),
        (TURNS.replace("BODY", "{% generation %}" + TEXT + END), ["[u]b<eos>[a]HM/B<EOS>[u]c<eos>[a]D<EOS>"]),
        (PLAIN.replace("m.content", "m.content[0].text"), ["[u]b<eos>[a]HM/B<EOS>[u]c<eos>[a]D<EOS>"]),
    ],
    ids=["plain", "marked", "forgetful", "marked and forgetful", "prefill", "unmarked end", "all marked", "parts"],
)
def test_only_answers_have_labels(small_model, template, expected):
    assert samples(small_model, template, messages("b", "hm/b", "c", "d")) == expected


@pytest.mark.parametrize(
    ("template", "more", "cause"),
    [
        (None, {}, "no chat template"),
        (PLAIN.replace("<eos>", ""), {}, "line 1: .* and ends"),
        (
            PLAIN.replace("add_generation_prompt", "true").replace("[a]", "[assistant]").replace("[0]", ""),
            {},
            "and ends",
        ),
        (PLAIN, {"reasoning_content": "hm"}, "leaves out 'hm'"),
        (MARKED.replace("else %}{{ m.content }}", "else %}"), {}, "leaves out 'ask', of the role user"),
        ("{{ raise_exception('no') }}", {}, r"line 1: the chat template fails \(no\)"),
        (PLAIN, {"reasoning": "b"}, "leaves out 'b'"),
        (PLAIN.replace("m.content", "m.content[-9:]"), {"content": "the very long one"}, "leaves out 'the very"),
        (PLAIN, {"tool_calls": [CALL]}, "leaves out the .* of tool call 1"),
        (PLAIN.replace("m.content", "m.content ~ (m.tool_calls or [])[:1]"), {"tool_calls": [CALL] * 2}, "call 2"),
        (PLAIN.replace("<eos>", "{{ messages[0].content }}<eos>"), {}, "puts a loss on 'ask', of the role user"),
    ],
    ids=["none", "no end", "prompts", "reasoning", "role", "raises", "twin", "cut", "call", "second call", "echo"],
)
def test_a_template_that_cannot_serve(small_model, template, more, cause):
    with pytest.raises(mm.InputError, match=cause):
        samples(small_model, template, [*messages("ask"), messages("ask", "b")[1] | more])


@pytest.mark.parametrize("template", [PLAIN, MARKED], ids=["plain", "marked"])
@pytest.mark.parametrize("switch", [{"loss_weight": 0}, {"weight": 0.0}, {"train": False}], ids=str)
def test_a_greeting_is_learnt_and_a_switched_off_answer_is_not(small_model, template, switch):
    turns = messages("", "hi", "b", "bad", "c", "d")[1:]
    turns[2] |= switch
    assert samples(small_model, template, turns) == ["[a]HI<EOS>[u]b<eos>[a]bad<eos>[u]c<eos>[a]D<EOS>"]


def stock_templates(pattern="*"):
    folder = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
    return [path.read_text() for path in sorted(folder.glob(f"{pattern}.jinja")) if "training" not in path.name]


def learnt(folder, template, turns, tools=None):
    """The texts are in lower case, and `samples` gives what has a loss in upper case."""
    return "".join(samples(folder, template, turns, tools))


@pytest.mark.parametrize(
    "pattern",
    ["glm4moe", "gemma4_v6", "deepseek_r1_distill", "nemotron_3_nano", "olmo3_think", pytest.param("*", marks=SLOW)],
)
def test_stock_templates_learn_an_answer(small_model, pattern):
    for template in stock_templates(pattern):
        text = learnt(small_model, template, messages("riddle", "solved"))
        assert ("riddle" in text, text.count("SOLVED"), "solved" in text) == (True, 1, False), template


def test_gpt_oss_learns_all_reasoning_and_refuses_a_second_call(small_model):
    (template,) = stock_templates("gptoss")
    turns = messages("riddle", "solved", "again", "done")
    turns[1]["reasoning_content"], turns[3]["thinking"] = "ponder", "muse"
    text = learnt(small_model, template, turns)
    assert [text.count(word) for word in ("PONDER", "SOLVED", "MUSE", "DONE", "RIDDLE", "AGAIN")] == [1, 1, 1, 1, 0, 0]
    question, answer = messages("riddle", None)
    assert "FUNCTIONS.F" in learnt(small_model, template, [question, answer | {"tool_calls": [CALL]}])
    with pytest.raises(mm.InputError, match="tool call 2"):
        learnt(small_model, template, [question, answer | {"tool_calls": [CALL, CALL]}])


def conversation_in(folder, record):
    (folder / "x.jsonl").write_text(json.dumps(record))
    (conversation,) = read_documents(folder / "x.jsonl")
    return conversation


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "bc"}]},
        {"messages": messages("a", [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}])},
        {"messages": json.dumps(messages("a", "bc")), "text": None},
        {"prompt": "a", "completion": "bc"},
        {"prompt": messages("a"), "completion": messages("a", "bc")[1:]},
    ],
    ids=["ShareGPT", "parts", "string", "completion", "completion as messages"],
)
def test_the_forms_of_a_conversation(tmp_path, record):
    tools = [{"name": "f"}]
    conversation = conversation_in(tmp_path, record | {"tools": json.dumps(tools), "system": "s"})
    assert conversation[:2] == ([{"role": "system", "content": "s"}, *messages("a", "bc")], tools)


def test_only_a_completion_is_learnt(small_model, tmp_path):
    turns = messages("b", "c", "d", "e")
    conversation = conversation_in(tmp_path, {"prompt": turns[:3], "completion": turns[3:]})
    assert samples(small_model, PLAIN, conversation.messages) == ["[u]b<eos>[a]c<eos>[u]d<eos>[a]E<EOS>"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_model)
    found = chat["samples_of"](conversation_in(tmp_path, {"prompt": "ab", "completion": "c"}), tokenizer)
    assert found == [{"input_ids": tokenizer.encode("abc<eos>"), "assistant_masks": [0, 0, 1, 1]}]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [{"from": "robot", "value": "a"}]}, 'line 2: .* no known "role"'),
        ({"messages": messages("a")}, "line 2: the assistant answers nothing"),
        ({"messages": messages("a", 7)}, 'no string under "content"'),
        ({"messages": messages([{"type": "image"}], "b")}, "has the part"),
        ({"messages": messages("a", [{"text": "b", "train": False}])}, "has the part"),
        ({"messages": [x | {"weight": 0.5} for x in messages("a", "b")]}, "Use 1 or 0"),
        ({"messages": [x | {"masked": True} for x in messages("a", "b")]}, '"masked", which would be ignored'),
        ({"messages": messages("a", "b"), "loss_weight": 0}, '"loss_weight" would be ignored'),
        ({"messages": repr(messages("a", "b"))}, "Write that as JSON"),
        ({"prompt": "a", "completion": "b", "label": False}, "a bad one"),
        ({"messages": messages("a", "\ud800")}, "surrogate"),
        ({"messages": messages("a", "b")}, "other records have text"),
    ],
)
def test_bad_conversations(tmp_path, record, cause):
    (tmp_path / "x.jsonl").write_text(f'{{"text": "a"}}\n{json.dumps(record)}')
    with pytest.raises(mm.InputError, match=cause):
        read_documents(tmp_path / "x.jsonl")


@pytest.mark.slow
def test_an_export_stops_where_its_answers_end(finetune, small_model, tmp_path):
    folder = shutil.copytree(small_model, tmp_path / "base")
    (tmp_path / "chat.json").write_text(json.dumps([{"messages": messages(x, "yes")} for x in "bcde"]))
    arguments = "--model", folder, "--data", "chat.json", "--export", "out", "--steps", 30
    template = PLAIN.replace("<eos>", "Z")
    (folder / "chat_template.jinja").write_text(template)
    assert_refused(finetune(*arguments), "would never stop")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=template)
    tokenizer.add_tokens("Z", special_tokens=True)
    tokenizer.save_pretrained(folder)
    assert finetune(*arguments).status == 0
    prompt = torch.tensor([tokenizer.encode("[u]bZ[a]")])
    generated = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").generate(prompt, max_new_tokens=9)
    assert generated[0].tolist() == tokenizer.encode("[u]bZ[a]yesZ")


@pytest.mark.slow
@pytest.mark.parametrize("family", models.available("qwen3_5_vl", "qwen3_vl"))
def test_a_multimodal_model_is_exported_whole(finetune, tmp_path, family):
    source = models.build(family, "eager")
    folder = save_with_tokenizer(source, tmp_path / "model")
    (folder / "preprocessor_config.json").write_text("{}")
    (folder / "chat_template.jinja").write_text(PLAIN)
    (tmp_path / "chat.json").write_text(json.dumps([{"messages": messages(x, "ABC")} for x in "ABCD"]))
    for data in "chat.json", "data.txt":
        outcome = finetune("--model", folder, "--data", data, "--export", f"from-{data}", "--ring", 2, ranks=2)
        assert outcome.status == 0, outcome.err
    export = tmp_path / "from-chat.json"
    tuned = transformers.AutoModelForImageTextToText.from_pretrained(export)
    assert tuned.config.architectures == [type(source).__name__]
    torch.testing.assert_close(tuned.model.visual.state_dict(), source.model.visual.state_dict(), rtol=0, atol=0)
    assert not torch.equal(tuned.lm_head.weight, source.lm_head.weight)
    assert (export / "preprocessor_config.json").exists()


def test_tool_calls_as_apis_save_them(tmp_path):
    question, answer = messages("a", None)
    turns = [question | {"tool_calls": []}, answer | {"tool_calls": [{"function": {"arguments": '{"x": 1}'}}]}]
    conversation = conversation_in(tmp_path, {"messages": turns})
    assert conversation.messages == [question, answer | {"tool_calls": [{"function": {"arguments": {"x": 1}}}]}]


@pytest.mark.slow
def test_the_loss_is_that_of_the_answers_on_any_mesh_and_across_a_resume(finetune, small_model, tmp_path):
    folder = shutil.copytree(small_model, tmp_path / "chatty")
    (folder / "chat_template.jinja").write_text(PLAIN)
    pairs = [("why" * n, "because"[n:]) for n in range(1, 5)]
    lines = (json.dumps({"messages": messages(*pair)}) + "\n\n" for pair in pairs)
    (tmp_path / "chat.jsonl").write_text("".join(lines), encoding="utf-8-sig", newline="\r\n")
    common = "--model", folder, "--data", "chat.jsonl", "--steps", 4, "--warmup", 1, "--schedule", "cosine", "--rows", 4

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
    assert_refused(finetune(*common, "--tokens", 8), "chat.jsonl, line 7: the conversation has 23 tokens")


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
    counted = Flops.of(model).of_documents([12])
    assert counted == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)
