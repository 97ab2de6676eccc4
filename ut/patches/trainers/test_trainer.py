"""Trainer and TRL's SFTTrainer across ranks, against the same trainer in one process with stock eager attention."""

import contextlib
import functools
import os

import pytest
import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy

import mm_fsdp_ops as mm
from mm_fsdp_ops.patches.fusion.swap import is_fused
from mm_fsdp_ops.training.fuse import fusing_loaded_models
from ut import models, moe, ranks

run_ranks = functools.partial(ranks.run_ranks, fresh=True)  # accelerate keeps its state for the life of a process.

LENGTHS = [9, 3, 17, 5, 2, 11, 4, 6] * 3
# Nothing predicts a first token, but the stock trainer of transformers 4 would count its label.
DATA = [{"input_ids": doc.tolist(), "labels": [-100, *doc.tolist()[1:]]} for doc in models.documents(LENGTHS)]


def _padded(rows):
    return models.collated([{name: torch.tensor([x]) for name, x in row.items()} for row in rows])


def _trainer(kind, folder, stock, replicas=1, **changes):
    options = {"output_dir": folder, "use_cpu": True, "report_to": "none", "disable_tqdm": True, "bf16": False}
    options |= {"per_device_train_batch_size": 4 // replicas, "per_device_eval_batch_size": 2}
    options |= {"gradient_accumulation_steps": 2, "max_steps": 5, "learning_rate": 0.1, "logging_steps": 1}
    options |= {"max_grad_norm": 1e9}  # Clipping, or Adam, would hide a wrong scale.
    sgd = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.5})}  # It has state to resume.
    options |= {"save_steps": 2, "gradient_checkpointing": not stock, "dataloader_pin_memory": False} | changes
    implementation = "eager" if stock else "flash_attention_2"
    model = models.build("llama", implementation)
    if "moe" in kind:  # TRL turns the balancing loss on by itself.
        model = moe.build("qwen3_moe", implementation, output_router_logits=kind == "moe")
        options |= {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
        options |= {"ddp_find_unused_parameters": True}  # transformers 4 skips an expert that gets no tokens.
    if "trl" in kind:
        import datasets
        import trl

        tokenizer = transformers.ByT5Tokenizer()
        data = datasets.Dataset.from_list(DATA)
        arguments = trl.SFTConfig(**options, padding_free=not stock, max_length=None)
        return trl.SFTTrainer(
            model, arguments, train_dataset=data, eval_dataset=data.take(7), processing_class=tokenizer, **sgd
        )
    collator = _padded if stock or kind == "padded" else transformers.DataCollatorWithFlattening()
    return transformers.Trainer(model, transformers.TrainingArguments(**options), collator, DATA, DATA[:9], **sgd)


def _let_accelerate_use_fsdp_on_cpus():
    """It takes up the FSDP plugin only on a list of accelerators. FSDP2 itself runs on gloo."""
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    stock = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            # In torch 2.7, gloo sums when FSDP2 asks for the mean. For this dtype, FSDP2 divides a sum itself.
            fsdp_plugin.mixed_precision_policy = MixedPrecisionPolicy(reduce_dtype=torch.float64)
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = init
    wrap = True
    if transformers.__version__.startswith("4."):  # It learns these from the launcher alone.
        wrap = "full_shard auto_wrap"
        os.environ.update(FSDP_VERSION="2", FSDP_STATE_DICT_TYPE="FULL_STATE_DICT")
    config = {"version": 2, "activation_checkpointing": True}
    return {"fsdp": wrap, "fsdp_config": config, "gradient_checkpointing": False}


def _train(kind, folder, sizes=None, resume=None, fuse=None):
    if os.environ["WORLD_SIZE"] == "1":
        del os.environ["WORLD_SIZE"], os.environ["RANK"], os.environ["LOCAL_RANK"]
    if sizes is not None:
        mm.apply_transformers_attention_patch()
    replicas = int(os.environ.get("WORLD_SIZE", 1)) // (sizes[0] * sizes[1]) if sizes else 1
    wrapping = _let_accelerate_use_fsdp_on_cpus() if kind == "fsdp" and sizes else {}
    with fusing_loaded_models(repr) if fuse == "before" else contextlib.nullcontext():
        trainer = _trainer(kind, folder, sizes is None, replicas, **wrapping)
    if fuse == "after":
        mm.fuse_model(trainer.model)
    assert is_fused(trainer.model.model.norm) == bool(fuse)
    if sizes is not None:
        mm.parallelize_trainer(trainer, *sizes)
        if fuse == "after":
            trainer.evaluate()  # This must not cost the training its DDP.
    trainer.train(resume)
    history = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    weights = [x.full_tensor() if wrapping else x for x in trainer.model.parameters()]
    return torch.cat([x.detach().flatten() for x in weights]).numpy(), history, trainer.evaluate()["eval_loss"]


def assert_same_run(actual, expected):
    assert abs(actual[0] - expected[0]).max() < 1e-5
    assert actual[1] == pytest.approx(expected[1], abs=2e-4)  # transformers 4 logs four decimals.
    assert actual[2] == pytest.approx(expected[2], abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "world", "sizes"),
    [
        pytest.param("packed", 1, (1, 1), marks=pytest.mark.slow),
        ("packed", 2, (1, 2)),
        pytest.param("padded", 2, (2, 1), marks=pytest.mark.slow),
        ("packed", 4, (1, 2)),
        pytest.param("trl", 2, (1, 2), marks=pytest.mark.slow),
        pytest.param("fsdp", 4, (1, 2), marks=pytest.mark.slow),
    ],
)
def test_training_evaluation_saving_and_resuming(tmp_path, kind, world, sizes):
    if kind == "trl":
        pytest.importorskip("trl.trainer.sft_trainer")
    (expected,) = run_ranks(1, _train, kind, tmp_path / "stock")
    for resume in None, str(tmp_path / "ours/checkpoint-2"):
        for actual in run_ranks(world, _train, kind, tmp_path / "ours", sizes, resume):
            assert_same_run(actual, expected)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours/checkpoint-5")
    assert abs(torch.cat([x.detach().flatten() for x in saved.parameters()]).numpy() - expected[0]).max() < 1e-5


def _train_a_mixture(kind, folder, sizes):
    if sizes:
        mm.apply_transformers_attention_patch()
    else:
        del os.environ["WORLD_SIZE"], os.environ["RANK"], os.environ["LOCAL_RANK"]
    # The stock Trainer adds the balancing loss for each micro-batch, where TRL takes their mean.
    steps = {"gradient_accumulation_steps": 1 + ("trl" in kind), "max_steps": 3, "save_strategy": "no"}
    trainer = _trainer(kind, folder, sizes is None, **steps)
    if sizes:
        mm.parallelize_trainer(trainer, *sizes)
    trainer.train()
    history = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    weights = torch.cat([x.detach().flatten() for x in trainer.model.parameters()]).numpy()
    return weights, history, trainer.evaluate()["eval_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["trl moe", "moe"])
def test_a_balancing_loss_on_a_ring(tmp_path, kind):
    if "trl" in kind:
        pytest.importorskip("trl.trainer.sft_trainer")
    (expected,) = run_ranks(1, _train_a_mixture, kind, tmp_path / "stock", None)
    for actual in run_ranks(2, _train_a_mixture, kind, tmp_path / "ours", (1, 2)):
        assert_same_run(actual, expected)


@pytest.mark.parametrize(
    ("kind", "fuse"),
    [
        ("packed", "after"),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [("trl", "before"), ("trl", "after"), ("fsdp", "before")]),
    ],
)
def test_a_fused_model(tmp_path, kind, fuse):
    if kind == "trl":
        pytest.importorskip("trl.trainer.sft_trainer")
    (expected,) = run_ranks(1, _train, kind, tmp_path / "stock")
    for actual in run_ranks(2, _train, kind, tmp_path / "ours", (1, 2), None, fuse):
        assert_same_run(actual, expected)


def _streamed(folder):
    import datasets

    mm.apply_transformers_attention_patch()
    trainer = _trainer("packed", folder, stock=False, replicas=2, max_steps=3)
    trainer.train_dataset = datasets.IterableDataset.from_generator(
        lambda files: (row for file in files for row in file), gen_kwargs={"files": [DATA[:12], DATA[12:16]]}
    )
    batches = list(mm.parallelize_trainer(trainer).get_train_dataloader())
    trainer.train()
    return len(batches), [token for batch in batches for token in batch["input_ids"][0].tolist()]


def test_a_stream_of_uneven_files_keeps_the_replicas_in_step_and_loses_nothing(tmp_path):
    pytest.importorskip("datasets")
    counts, tokens = zip(*run_ranks(2, _streamed, tmp_path), strict=True)
    assert counts == (4, 4)
    assert sorted(tokens[0] + tokens[1]) == sorted(token for row in DATA[:16] for token in row["input_ids"])


def _refusals(folder):
    mm.apply_transformers_attention_patch()
    own_loss = _trainer("packed", folder, stock=False)
    own_loss.compute_loss = lambda *_, **__: 0
    for trainer, message in [
        (_trainer("packed", folder, stock=True), "eager attention"),
        (_trainer("packed", folder, stock=False, label_smoothing_factor=0.1), "label smoothing"),
        (own_loss, "set on the trainer itself"),
        (object(), "Pass a transformers Trainer"),
    ]:
        with pytest.raises(mm.MMError, match=message):
            mm.parallelize_trainer(trainer, ring_size=2)


def test_what_would_be_inexact_is_refused(tmp_path):
    run_ranks(2, _refusals, tmp_path)
