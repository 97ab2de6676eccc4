"""ms-swift's own command and config under `run`, against the stock tool on SDPA in one process."""

import importlib.util
import sys
from pathlib import Path

import pytest

from ut.hosts.tool_jobs import Job, assert_same_run, logged, make_model_and_data, run_jobs, run_recipe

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
    "max_steps": 3,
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
    return Job(name, [*arguments, *settings.split()], run_options, ranks)


def run(folder, jobs, command="sft"):
    return run_jobs(
        folder, PACKAGES, f"swift.cli.{command}", ["swift.pipelines.train.sft", "swift.trainers.seq2seq_trainer"], jobs
    )
