"""LLaMA-Factory's own command and config under `run`, against the stock tool on SDPA in one process."""

import importlib.util
import json
from pathlib import Path

import pytest

from ut.hosts.tool_jobs import Job, assert_same_run, make_model_and_data, run_jobs, run_recipe

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("llamafactory") is None, reason="needs LLaMA-Factory"),
]

PACKAGES = Path(__file__).with_name("stand_ins")
CONFIG = """
model_name_or_path: model
stage: sft
do_train: true
finetuning_type: full
template: qwen3_nothink
default_system: s
dataset_dir: .
dataset: train
eval_dataset: eval
cutoff_len: 256
output_dir: recipe
per_device_train_batch_size: 2
per_device_eval_batch_size: 1
gradient_accumulation_steps: 2
max_steps: 3
optim: sgd
learning_rate: 0.2
lr_scheduler_type: constant
max_grad_norm: 1.0e+9
logging_steps: 1
save_steps: 1
eval_strategy: steps
eval_steps: 3
use_cpu: true
report_to: none
disable_tqdm: true
"""


def write_config(folder):
    (folder / "sft.yaml").write_text(CONFIG)
    files = {name: {"file_name": f"{name}.jsonl"} for name in ("train", "eval")}
    columns = {"prompt": "instruction", "chosen": "output", "rejected": "instruction"}
    files["pairs"] = files["train"] | {"ranking": True, "columns": columns}
    (folder / "dataset_info.json").write_text(json.dumps(files))


def job(name, settings="", run_options=None, ranks=1):
    attention = [] if run_options is None else ["flash_attn=fa2"]
    return Job(name, ["train", "sft.yaml", f"output_dir={name}", *attention, *settings.split()], run_options, ranks)


def run(folder, jobs):
    return run_jobs(folder, PACKAGES, "llamafactory.cli", ["llamafactory.train.tuner"], jobs)
