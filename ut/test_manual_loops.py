"""The manual's loops, run as they stand, do what their pages say."""

import os
import re

import pytest
import torch
import torch.distributed as dist
import transformers

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.ranks import run_ranks
from ut.test_manual import ROOT, text_of

DOCS = models.documents([25, 7, 6, 9])


def block(page, *words):
    blocks = re.findall(r"^```python\n(.*?)^```", text_of(ROOT / page), re.MULTILINE | re.DOTALL)
    (found,) = (code for code in blocks if all(word in code for word in words))
    return found


@pytest.fixture
def name(tmp_path):
    """A checkpoint in bf16, as most are."""
    models.build("llama", "eager").bfloat16().save_pretrained(tmp_path)
    return str(tmp_path)


def eager_from(name, auto=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    return auto.from_pretrained(name, attn_implementation="eager", dtype=torch.float32, **options)


def _own_loop(name):
    os.chdir(name)
    with mm.record_routes() as routes:
        exec(block("docs/training.md", "in batches("), {"name": name, "batches": lambda *_: [models.packed(DOCS)]})
    assert [route.parallel for route in routes[-4:]] == ["hybrid"] * 4  # Two layers, and both again.

    code, given = block("README.md", "shard_batch").replace("% 100", "% 1").replace("% 10 ", "% 1 "), {"name": name}
    exec(code, given := given | {"data": [{"input_ids": x} for x in DOCS]})
    exec(code.replace('"tuned"', '"resumed"'), given)  # The epochs are over, so it only loads and exports.
    models.reference(eager := eager_from(name), DOCS)
    moved = eager_from("resumed").lm_head.weight - eager.lm_head.weight
    downhill = moved * -eager.lm_head.weight.grad.sign()
    assert downhill.median().item() == pytest.approx(3e-5, 0.02)  # Adam's first three steps are as long as its rate.

    if hasattr(torch.optim, "Muon"):
        exec(block("docs/training.md", "Muon").replace('"run"', '"with-muon"'), given)
        assert [len(x.param_groups[0]["params"]) for x in given["optimizers"]] == [14, 7]

    given["state"] = mm.init_parallel_state()
    exec(block("docs/large-jobs.md", "get_peft_model"), given)
    assert {x.dtype for x in given["model"].parameters() if x.requires_grad} == {torch.float32}


def _on_one_process_group(function, *args):
    dist.init_process_group("gloo")
    function(*args)


@pytest.mark.slow
def test_your_own_loop(name):
    run_ranks(4, _on_one_process_group, _own_loop, name, fresh=True)


def _reward_loop(name):
    batch = {key: x for key, x in models.packed(DOCS).items() if key != "labels"}
    torch.manual_seed(0)
    exec(block("docs/training.md", "logsigmoid"), given := {"name": name, "pairs": lambda rank, size: [batch] * 3})
    eager = eager_from(name, transformers.AutoModelForSequenceClassification, num_labels=1)
    optimizer = torch.optim.AdamW(eager.parameters(), lr=1e-5)
    for _ in range(3):
        scores = torch.cat([eager(doc[None]).logits for doc in DOCS])
        (-torch.nn.functional.logsigmoid(scores[0::2] - scores[1::2]).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(given["scores"], scores, 1e-4)


def test_the_reward_loop(name):
    run_ranks(2, _reward_loop, name)


def _fragments():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2)
    model, eager = mm.parallelize_model(models.build("llama")), models.build("llama", "eager")
    given = {
        "mm": mm,
        "torch": torch,
        "model": model,
        "micro_batches": [models.packed(DOCS[:1]), models.packed(DOCS[1:])],
    }
    exec(block("docs/training.md", "held_out"), given := given | {"held_out": given["micro_batches"]})
    assert_close(given["loss"] / 2, models.expected("llama", DOCS)[0], 1e-5)
    exec(block("docs/training.md", "count_targets(micro"), given)
    models.assert_same_gradients(models.gradients(model), models.expected("llama", DOCS)[1])
    exec(block("docs/context-parallelism.md", "log_probs"), given := given | {"batch": models.packed(DOCS)})
    alone = [eager(doc[None]).logits[0, :-1].log_softmax(-1).gather(1, doc[1:, None])[:, 0] for doc in DOCS]
    assert_close(given["log_probs"][0], torch.cat([torch.nn.functional.pad(x, (0, 1)) for x in alone]), 1e-5)


def test_accumulation_and_log_probabilities():
    run_ranks(2, _fragments)


def _trainer_loop(name):
    options = {"use_cpu": True, "max_steps": 1, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(name, per_device_train_batch_size=4, logging_steps=1, **options)
    data = [{"input_ids": doc.tolist()} for doc in DOCS]
    exec(
        block("docs/training.md", "parallelize_trainer"), given := {"name": name, "arguments": arguments, "data": data}
    )
    loss = given["trainer"].state.log_history[-1]["train_loss"]
    assert_close(torch.tensor(loss), models.reference(eager_from(name), DOCS)[0], 1e-5)


@pytest.mark.slow
def test_the_trainer(name):
    run_ranks(2, _trainer_loop, name, fresh=True)


def _packing_loop():
    mm.apply_transformers_attention_patch()
    state, model, eager = mm.init_parallel_state(), models.build("llama"), models.build("llama", "eager")
    given = {"mm": mm, "state": state, "model": mm.parallelize_model(model), "data": [{"input_ids": x} for x in DOCS]}
    exec(block("docs/packing.md", "range(3)"), given | {"optimizer": torch.optim.SGD(model.parameters(), lr=0.1)})
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.1)
    for _ in range(3):
        models.reference(eager, DOCS)
        optimizer.step()
    assert_close(model.lm_head.weight.full_tensor(), eager.lm_head.weight, 1e-5)


def test_the_packing_loop():
    run_ranks(2, _packing_loop)
