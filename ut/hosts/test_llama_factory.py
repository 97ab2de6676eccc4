"""LLaMA-Factory's own command and config under `run`, against the stock tool on SDPA in one process."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from ut.hosts.tool_jobs import (
    Job,
    assert_refused,
    assert_same_run,
    assert_trained,
    make_model_and_data,
    run_jobs,
    run_recipe,
)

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
per_device_eval_batch_size: 2
gradient_accumulation_steps: 2
num_train_epochs: 1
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
    return Job(name, ("train", "sft.yaml", f"output_dir={name}", *attention, *settings.split()), run_options, ranks)


def run(folder, jobs):
    return run_jobs(folder, PACKAGES, "llamafactory.cli", ["llamafactory.train.tuner"], jobs)


PAIRS = "dataset=pairs eval_dataset=pairs"
PACKS = "neat_packing=true cutoff_len=128 per_device_train_batch_size=1 per_device_eval_batch_size=1 max_steps=3"
VARIANTS = {
    "packs": (f"{PACKS} finetuning_type=lora", "--fuse --ring 2", 2),
    "pt": ("stage=pt cutoff_len=32 max_steps=3", "--ulysses 2", 2),
    "dpo": (f"stage=dpo {PAIRS}", "--fuse", 1),
}
"""The settings, and the options and ranks with which they must match the stock tool."""
REFUSED = {
    job("default", "flash_attn=auto", ""): "would run on sdpa attention.*flash_attn=fa2",
    job("leaky-packs", "packing=true", ""): "packing without neat_packing",
    job("leaky-evaluation", "packing=true do_train=false dataset=null", ""): "packing without neat_packing",
    job("padding", "ignore_pad_token_for_loss=false", "--ring 2"): "ignore_pad_token_for_loss=true",
    job("asft-fused", "use_asft_loss=true", "--fuse"): "use_asft_loss on a fused model",
    job("asft-packs", f"{PACKS} use_asft_loss=true", ""): "use_asft_loss with neat_packing",
    job("value-head", f"stage=rm {PAIRS}", "--fuse"): "Leave out --fuse",
    job("dpo-ring", f"stage=dpo {PAIRS}", "--ring 2"): "stage dpo.*leave out --ring",
    job("dft", "use_dft_loss=true", "--ring 2"): "use_dft_loss=false",
    job("balancing", "model_name_or_path=routed", "--ring 2"): "Leave out moe_aux_loss_coef",
    job("prompts", f"{PACKS} train_on_prompt=true", "--ring 2", 2): "neat_packing and train_on_prompt",
}


@pytest.mark.timeout(900)  # It has two launches, each with a limit of its own.
def test_its_config_trains_as_stock_does_or_is_refused(tmp_path):
    make_model_and_data(tmp_path)
    write_config(tmp_path)
    config = shutil.copytree(tmp_path / "model", tmp_path / "routed") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"output_router_logits": True}))
    jobs = [
        job("stock"),
        job("alone", "", "--fuse"),
        job("replicas", "per_device_train_batch_size=1", "--fuse --ring 2", 4),
    ]
    for name, (settings, options, ranks) in VARIANTS.items():
        jobs += [job(f"{name}-stock", settings), job(name, settings, options, ranks)]
    results = run(tmp_path, [*jobs, *REFUSED])
    printed = run_recipe(tmp_path, PACKAGES, "llamafactory-cli")

    assert_trained({each.name: results[each.name] for each in jobs})
    assert "runs on a ring of 2" in printed
    assert "swapped" in printed
    for name in "alone", "replicas", "recipe":
        assert_same_run(tmp_path / name, tmp_path / "stock")
    for name in VARIANTS:
        assert_same_run(tmp_path / name, tmp_path / f"{name}-stock")
    assert_refused(tmp_path, results, {each.name: cause for each, cause in REFUSED.items()})
