"""ms-swift's own command and config under `run`, against the stock tool on SDPA in one process."""

import dataclasses
import importlib.util
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

import mm_fsdp_ops as mm
from mm_fsdp_ops.patches.trainers.ms_swift import TOOL
from mm_fsdp_ops.patches.trainers.tools import require_exact_under_patch
from ut import models
from ut.hosts.tool_jobs import (
    Job,
    assert_refused,
    assert_same_run,
    assert_trained,
    make_model_and_data,
    run_jobs,
    run_recipe,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(importlib.util.find_spec("swift") is None, reason="needs ms-swift")]

PACKAGES = Path(sys.prefix, "for-ms-swift")  # scripts/test-hosts.sh fills it.
CONFIG = {
    "model": "model",
    "model_type": "qwen3",
    "template": "qwen2_5",
    "system": "s",
    "tuner_type": "full",
    "torch_dtype": "float32",
    "bf16": False,
    "fp16": False,
    "dataset": "train.jsonl",
    "val_dataset": "eval.jsonl",
    "max_length": 256,
    "output_dir": "recipe",
    "add_version": False,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 1,
    "optim": "sgd",
    "learning_rate": 0.2,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 1e9,
    "lora_dropout": 0,
    "logging_steps": 1,
    "save_steps": 1,
    "eval_steps": 3,
    "use_cpu": True,
    "ddp_backend": "gloo",
    "check_model": False,
    "report_to": "none",
}


def write_config(folder):
    (folder / "sft.yaml").write_text("".join(f"{name}: {value}\n" for name, value in CONFIG.items()))


def job(name, settings="", run_options=None, ranks=1):
    config = CONFIG | {"output_dir": name, "attn_impl": "sdpa" if run_options is None else "flash_attn"}
    if ranks == 1:
        del config["ddp_backend"]
    arguments = [text for option, value in config.items() for text in (f"--{option}", str(value))]
    return Job(name, (*arguments, *settings.split()), run_options, ranks)


def run(folder, jobs, command="sft"):
    return run_jobs(
        folder, PACKAGES, f"swift.cli.{command}", ["swift.pipelines.train.sft", "swift.trainers.seq2seq_trainer"], jobs
    )


# On several ranks, accelerate repeats samples of a streamed evaluation set, unless the ranks divide it.
STREAM = "--streaming true --max_steps 3 --tuner_type lora --use_logits_to_keep false --val_dataset train.jsonl"
LOSSES = "loss", "grad_norm", "eval_loss"
REFUSED = {
    job("default", "--attn_impl sdpa", ""): "would run on sdpa attention.*--attn_impl flash_attn",
    job("muonclip", "--optimizer muonclip", ""): "MuonClip.*another --optimizer",
    job("classifier", "--task_type seq_cls --num_labels 2", "--ring 2"): "ms-swift's Trainer.*leave out --ring",
    job("dft", "--enable_dft_loss true", "--ring 2"): "--enable_dft_loss",
    job("weights", "--loss_scale hermes", "--ring 2"): "--loss_scale default",
}


@pytest.mark.timeout(900)  # It has two launches, each with a limit of its own.
def test_its_config_trains_as_stock_does_or_is_refused(tmp_path):
    make_model_and_data(tmp_path)
    write_config(tmp_path)
    jobs = [
        job("stock"),
        job("alone", "--padding_free true", "--fuse"),
        job("replicas", "--padding_free true --per_device_train_batch_size 1", "--ring 2", 4),
        job("resumed", "--resume_from_checkpoint stock/checkpoint-1", "--ring 2", 2),
        job("stream-stock", STREAM),
        job("stream", STREAM, "--ulysses 2", 2),
    ]
    results = run(tmp_path, [*jobs, *REFUSED])
    printed = run_recipe(tmp_path, PACKAGES, "swift sft")

    assert_trained({each.name: results[each.name] for each in jobs})
    assert "runs on a ring of 2" in printed
    assert "swapped" in printed
    for name in "alone", "recipe":
        assert_same_run(tmp_path / name, tmp_path / "stock", (*LOSSES, "eval_token_acc"))
    for name in "replicas", "resumed":
        assert_same_run(tmp_path / name, tmp_path / "stock", (*LOSSES, "token_acc", "eval_token_acc"))
    assert_same_run(tmp_path / "stream", tmp_path / "stream-stock", (*LOSSES, "token_acc", "eval_token_acc"))
    assert_refused(tmp_path, results, {each.name: cause for each, cause in REFUSED.items()})


def test_its_own_sequence_parallelism_is_named_as_the_cause_of_another_attention():
    trainer = type("Trainer", (), {"__module__": "swift.trainers"})()
    trainer.model, trainer.template = models.build("llama", "sdpa"), SimpleNamespace(sequence_parallel_size=2)
    with pytest.raises(mm.UnsupportedError, match="--sequence_parallel_size 1"):
        require_exact_under_patch(trainer)


def test_a_model_on_several_devices_is_not_sharded(monkeypatch):
    """CPU ranks have one device, so a stand-in has the map that ms-swift would make."""
    monkeypatch.setattr("mm_fsdp_ops.patches.trainers.ms_swift.locate", lambda path: SimpleNamespace)
    model = SimpleNamespace(hf_device_map={"model": 0, "lm_head": 2})
    obstacles = TOOL.obstacles_to_sharding(SimpleNamespace(model=model, args=None, template=None))
    assert "NPROC_PER_NODE" in next(obstacles)


def test_a_moved_hook_names_the_release_that_has_run():
    hook = "swift.gone:BatchSamplerShard"
    with pytest.raises(mm.PatchError, match=rf"ms-swift has changed {hook}. Install {version('ms-swift')}"):
        dataclasses.replace(TOOL, hooks=(hook,)).require_hooks()
