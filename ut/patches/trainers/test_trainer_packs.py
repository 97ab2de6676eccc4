"""A Trainer on a PackingSampler, against a plain loop that gives the eager model each of a step's samples alone."""

import functools
import os

import pytest
import torch
import transformers

import mm_fsdp_ops as mm
from ut import models
from ut.patches.models.test_samples import chats
from ut.patches.trainers.test_trainer import run_ranks
from ut.sequence.test_sampler import replicas

MIXED = [9, 3, 17, 5, 2, 11, 4, 6, 12, 7, 8, 3, 10, 13, 2, 5, 9, 6, 4, 11]
ONE_A_PACK = [11, 12, 9, 10, 15, 9, 13, 14, 10]
MAX_TOKENS, EPOCHS, ACCUMULATED = 16, 3, 2


def _trainer(kind, lengths, folder, **changes):
    if os.environ.get("WORLD_SIZE") == "1":
        del os.environ["WORLD_SIZE"], os.environ["RANK"], os.environ["LOCAL_RANK"]
    options = {"output_dir": folder, "use_cpu": True, "report_to": "none", "disable_tqdm": True, "bf16": False}
    options |= {"gradient_accumulation_steps": ACCUMULATED, "num_train_epochs": EPOCHS, "save_steps": 1}
    options |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 1e9}
    options |= {"dataloader_pin_memory": False} | changes
    model = models.build("llama")
    data = [{name: x[0].tolist() for name, x in sample.items()} for sample in chats(lengths)[1]]
    if kind == "trl":
        import datasets
        import trl

        arguments = trl.SFTConfig(**options, padding_free=True, max_length=None)
        data = datasets.Dataset.from_list(data)
        return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=transformers.ByT5Tokenizer())
    collator = transformers.DataCollatorWithFlattening()
    if kind in ("masks", "unread masks"):
        data = [{"input_ids": x["input_ids"], "assistant_masks": [y != -100 for y in x["labels"]]} for x in data]
        collator = functools.partial(mm.pack_samples, config=model.config) if kind == "masks" else collator
        options = {"remove_unused_columns": False} | options
    return transformers.Trainer(model, transformers.TrainingArguments(**options), collator, data)


def _weights(model):
    return torch.cat([x.detach().flatten() for x in model.parameters()]).numpy()


def _train(kind, lengths, folder, ring_size, resume):
    mm.apply_transformers_attention_patch()
    trainer = _trainer(kind, lengths, folder)
    sampler = mm.PackingSampler(lengths, MAX_TOKENS, seed=3, overlong="truncate")
    mm.parallelize_trainer(trainer, ring_size=ring_size, sampler=sampler, check=False).train(resume)
    return _weights(trainer.model)


def _plain_loop(lengths, dp_size):
    eager = models.build("llama", "eager")
    samples = [{name: x[:, :MAX_TOKENS] for name, x in sample.items()} for sample in chats(lengths)[1]]
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.1)
    for epoch in range(EPOCHS):
        ranks = [list(x) for x in replicas([min(x, MAX_TOKENS) for x in lengths], MAX_TOKENS, dp_size, epoch, seed=3)]
        for start in range(0, len(ranks[0]), ACCUMULATED):
            models.reference(
                eager, [samples[i] for x in ranks for pack in x[start : start + ACCUMULATED] for i in pack]
            )
            optimizer.step()
    return _weights(eager), -(-len(ranks[0]) // ACCUMULATED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "lengths", "dp_size", "ring_size"),
    [("masks", MIXED, 1, 1), ("flat", MIXED, 2, 2), ("flat", ONE_A_PACK, 2, 1), ("trl", ONE_A_PACK, 2, 2)],
)
def test_training_and_resuming(tmp_path, kind, lengths, dp_size, ring_size):
    if kind == "trl":
        pytest.importorskip("trl.trainer.sft_trainer")
    expected, steps = _plain_loop(lengths, dp_size)
    for resume in None, str(tmp_path / f"checkpoint-{steps + 1}"):  # In the middle of the second epoch.
        for actual in run_ranks(dp_size * ring_size, _train, kind, lengths, tmp_path, ring_size, resume):
            assert abs(actual - expected).max() < 2e-5


def _refusals(folder):
    mm.apply_transformers_attention_patch()

    def attached(kind="flat", sampler=None, **changes):
        sampler = mm.PackingSampler(**{"lengths": MIXED, "max_tokens": 20} | sampler) if sampler is not None else None
        return mm.parallelize_trainer(_trainer(kind, MIXED, folder, **{"max_steps": 1} | changes), sampler=sampler)

    attached(sampler={}).train()
    for options, message in [
        ({"sampler": {"seed": 1}}, "seed=0, not 1"),
        ({"sampler": {}, "gradient_accumulation_steps": 3}, "gradient_accumulation_steps=2, not 3"),
        ({}, "saved with a sampler"),
        ({"sampler": {"lengths": MIXED[1:]}}, "19 lengths"),
        ({"sampler": {"dp_size": 2}}, "Leave out dp_rank and dp_size"),
        ({"kind": "masks", "sampler": {}, "remove_unused_columns": True}, "a column assistant_masks"),
        ({"kind": "unread masks", "sampler": {}}, "its collator ignores"),
    ]:
        with pytest.raises(mm.MMError, match=message):
            attached(**options).train(str(folder / "checkpoint-1"))
    trainer = _trainer("flat", MIXED, folder, max_steps=1)
    trainer.train_dataset = [{"input_ids": [3, 4], "loss_weights": [1.0, 0.5]}] * 8
    with pytest.raises(mm.UnsupportedError, match="dataset has loss_weights"):
        mm.parallelize_trainer(trainer).train()
    trainer = attached(sampler={"seed": 1}, ignore_data_skip=True, max_steps=2)
    assert trainer.train(str(folder / "checkpoint-1")).global_step == 2


def test_what_would_change_the_data_is_refused(tmp_path):
    run_ranks(1, _refusals, tmp_path)
