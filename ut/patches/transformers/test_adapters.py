"""Each PEFT method is exact on a packed or sharded batch, or refused."""

import peft
import pytest
import torch
import transformers

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from mm_fsdp_ops.patches.transformers.adapters import EXACT
from ut import models
from ut.ranks import run_ranks

DOCS = models.documents([25, 7, 6])
INSTALLED = {method.value: config for method, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
LINEAR = {"target_modules": ["q_proj", "down_proj"]}
OPTIONS = {
    "ADALORA": LINEAR | {"total_step": 10, "orth_reg_weight": 1e-30},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1},
    "BOFT": LINEAR | {"boft_block_size": 4},
    "C3A": LINEAR | {"block_size": 8},
    "FOURIERFT": LINEAR | {"n_frequency": 20},
    "IA3": LINEAR | {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {},
    "OFT": LINEAR | {"oft_block_size": 4, "r": 0},
    "ROAD": LINEAR | {"group_size": 8},
    "TRAINABLE_TOKENS": {"token_indices": [3, 4, 5]},
    "VBLORA": LINEAR | {"vector_length": 8},
    "WAVEFT": LINEAR | {"n_frequency": 20},
}


def wrapped(config, implementation="flash_attention_2"):
    model = peft.get_peft_model(models.build("llama", implementation), config)
    with torch.no_grad():
        for weight in (x for x in model.parameters() if x.requires_grad):
            weight += 0.05 * torch.randn_like(weight)
    return model.eval()


def _exact_methods():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2)
    failures = {}
    for method in sorted(EXACT & INSTALLED.keys()):
        try:
            model = wrapped(INSTALLED[method](task_type="CAUSAL_LM", **OPTIONS.get(method, LINEAR)))
            task = {"task_ids": torch.tensor([0])} if method == "POLY" else {}
            local = mm.shard_batch(models.packed(DOCS))
            alone = torch.cat([model(doc[None], **task).logits for doc in DOCS], 1)
            assert_close(mm.gather_sequence(model(**local, **task).logits, local), alone, 1e-4)
        except ImportError:  # AdaMSS needs scikit-learn.
            assert method == "ADAMSS"
        except Exception as error:
            failures[method] = repr(error)[:300]
    return failures


@pytest.mark.slow
def test_every_method_that_is_accepted_treats_each_token_on_its_own():
    assert run_ranks(2, _exact_methods) == [{}, {}]


def _adalora():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2)
    config = peft.AdaLoraConfig(task_type="CAUSAL_LM", total_step=10, **LINEAR)
    ours, eager, whole = wrapped(config), wrapped(config, "eager"), models.padded(DOCS)
    eager(**whole | {"labels": whole["labels"].masked_fill(whole["attention_mask"] == 0, -100)}).loss.backward()
    parts = [models.packed(DOCS[:1]), models.packed(DOCS[1:])]
    count = mm.count_targets(parts)
    # A trainer passes the plain count, and undoes the mean over the ranks itself.
    for keywords, factor in ({}, 1), ({"num_items_in_batch": int(count)}, 2):
        ours.zero_grad()
        for part in parts:
            (factor * ours(**mm.shard_batch(part, num_items_in_batch=count) | keywords).loss).backward()
        for grad in (gradients := models.gradients(ours)).values():
            torch.distributed.all_reduce(grad.div_(2))
        models.assert_same_gradients(gradients, models.gradients(eager))
    with pytest.raises(mm.UnsupportedError, match="AdaLoRA's regulariser"):
        mm.parallelize_model(wrapped(config), check=False)(**mm.shard_batch(parts[0]))


def test_adalora_counts_its_regulariser_once_in_a_step():
    run_ranks(2, _adalora)


PROMPTS = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
REFUSED = {
    "virtual tokens": peft.PromptTuningConfig(**PROMPTS),
    "P_TUNING": peft.PromptEncoderConfig(**PROMPTS),
    "PREFIX_TUNING": peft.PrefixTuningConfig(**PROMPTS),
    "activated LoRA": peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5], **LINEAR),
} | ({"has not been shown": peft.LilyConfig(task_type="CAUSAL_LM", **LINEAR)} if "LILY" in INSTALLED else {})


@pytest.mark.parametrize("cause", REFUSED)
def test_a_method_that_looks_at_the_row_is_refused(patched, cause):
    model, batch = wrapped(REFUSED[cause]), models.packed(DOCS)
    for keywords in batch, mm.shard_batch(batch):
        with pytest.raises(mm.UnsupportedError, match=cause):
            model(**keywords)


def _prompt_tuning(config):
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state()
    ours, eager = wrapped(config), wrapped(config, "eager")
    mm.parallelize_model(ours)
    ours(**mm.shard_batch(models.padded([DOCS[:1], DOCS[1:]][state.dp_rank]))).loss.backward()
    whole = models.padded(DOCS)
    eager(**whole | {"labels": whole["labels"].masked_fill(whole["attention_mask"] == 0, -100)}).loss.backward()
    models.assert_same_gradients(models.gradients(ours), models.gradients(eager))


@pytest.mark.parametrize("cause", ["virtual tokens", "PREFIX_TUNING"])
def test_prompt_learning_on_padded_rows(cause):
    run_ranks(2, _prompt_tuning, REFUSED[cause])


def _prompt_tuning_in_a_trainer(folder):
    mm.apply_transformers_attention_patch()
    options = {"use_cpu": True, "max_steps": 2, "report_to": [], "save_strategy": "no", "optim": "sgd"}

    def collate(rows):
        batch = models.padded([row["input_ids"] for row in rows])
        return batch | {"labels": batch["labels"].masked_fill(batch["attention_mask"] == 0, -100)}

    def trainer(implementation):
        arguments = transformers.TrainingArguments(folder, learning_rate=1.0, disable_tqdm=True, **options)
        data = [{"input_ids": doc} for doc in DOCS]
        return transformers.Trainer(wrapped(REFUSED["virtual tokens"], implementation), arguments, collate, data)

    ours, stock = mm.parallelize_trainer(trainer("flash_attention_2")), trainer("eager")
    assert ours.train().training_loss == pytest.approx(stock.train().training_loss, 1e-5)


@pytest.mark.skipif(models.VERSION < (5, 17), reason="the stock trainer of transformers 5.5 counts other labels")
def test_prompt_tuning_in_a_trainer_matches_the_stock_one(tmp_path):
    run_ranks(1, _prompt_tuning_in_a_trainer, str(tmp_path), fresh=True)
