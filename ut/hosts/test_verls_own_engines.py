"""verl's FSDP and VeOmni engines under the patch, against the same engine on SDPA in one process with no patch."""

import contextlib
import importlib
import importlib.util
import io
import os
import re

import pytest
import torch
import torch.distributed as dist
import transformers

import mm_fsdp_ops as mm
from ut import models
from ut.hosts import verl_sft
from ut.ranks import run_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("verl") is None, reason="needs verl: run scripts/test-hosts.sh"),
]

MANUAL = (verl_sft.ROOT / "docs/other-trainers.md").read_text(encoding="utf-8")
PATCH_FILE, FSDP_COMMAND, VEOMNI_COMMAND, VEOMNI_ALONE = re.findall(r"(?ms)^```\w+\n(.*?)^```", MANUAL)
IN_FP32 = "ut.hosts.veomni_in_fp32"

FSDP = [*verl_sft.FSDP_IN_FP32_WITH_SGD, "optim.weight_decay=0"]
VEOMNI = [
    "engine=veomni",
    "optim=veomni",
    "engine.moe_implementation=eager",  # The default needs a GPU or an NPU.
    "engine.use_torch_compile=false",
    "engine.mixed_precision=true",
    "optim.lr=0.1",
    "optim.lr_scheduler_type=constant",
    "optim.clip_grad=1e9",
]
FUSED = ["model.use_fused_kernels=true"]
STOCK = {"stock": [*FSDP, *verl_sft.STOCK_SDPA]}  # The VeOmni engine cannot run on one CPU rank.
ON_ONE_RANK = {"fsdp": FSDP}
ON_FOUR_RANKS = {  # In this order, since VeOmni keeps its group, and verl's fused kernels stay in the model's class.
    "fsdp, 2 x 2": [*FSDP, "engine.ulysses_sequence_parallel_size=2"],
    "fsdp, 4 replicas": FSDP,
    "fsdp, Ulysses 4, fused kernels": [*FSDP, *FUSED, "engine.ulysses_sequence_parallel_size=4"],
    "veomni, 2 x 2": [*VEOMNI, "engine.ulysses_parallel_size=2"],
    "veomni, 2 x 2, fused kernels": [*VEOMNI, *FUSED, "engine.ulysses_parallel_size=2"],
}


def _start_verl():
    os.environ.update(verl_sft.environment(IN_FP32))
    importlib.import_module("verl.trainer.sft_trainer")
    dist.init_process_group("gloo")


def _trainer(folder, name, settings):
    import hydra
    from verl.trainer.sft_trainer import SFTTrainer

    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("sft_trainer_engine", [*verl_sft.settings(folder, folder / _slug(name)), *settings])
    return SFTTrainer(config)


def _slug(name):
    return re.sub(r"\W+", "-", name)


def _train(folder, jobs):
    """For each job, what it logged, and whether our attention ran."""
    results = {}
    for name, settings in jobs.items():
        with contextlib.redirect_stdout(io.StringIO()) as printed, mm.record_routes() as routes:
            _trainer(folder, name, settings).fit()
        results[name] = printed.getvalue(), bool(routes)
    return results


def _on_one_rank(folder):
    _start_verl()
    results = _train(folder, STOCK)
    mm.apply_transformers_attention_patch()
    return results | _train(folder, ON_ONE_RANK)


def _on_four_ranks(folder):
    mm.apply_transformers_attention_patch()  # Before verl and VeOmni are imported, as under `mm-fsdp-ops run`.
    _start_verl()
    return _train(folder, ON_FOUR_RANKS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl")
    verl_sft.write_model_and_data(folder)
    return folder


@pytest.fixture(scope="module")
def one_rank(folder):
    return run_ranks(1, _on_one_rank, folder, fresh=True)[0]


@pytest.fixture(scope="module")
def four_ranks(folder):
    return run_ranks(4, _on_four_ranks, folder, fresh=True)[0]


def assert_trained_like_stock(name, printed, folder, one_rank):
    stock = "stock"
    stock_printed, stock_ran_ours = one_rank[stock]
    assert not stock_ran_ours
    for metric, count in ("train/loss", verl_sft.STEPS), ("train/grad_norm", verl_sft.STEPS), ("val/loss", 1):
        values = verl_sft.logged(printed, metric)
        assert len(values) == count
        print("DIFF", name, metric, values, verl_sft.logged(stock_printed, metric))
        assert values == pytest.approx(verl_sft.logged(stock_printed, metric), abs=1e-4)
    weights, expected = (verl_sft.saved_weights(folder / _slug(job)) for job in (name, stock))
    print("DIFF", name, max((weights[k] - expected[k]).abs().max() for k in weights), {w.dtype for w in weights.values()})
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)
    before = verl_sft.load_file(folder / "model" / "model.safetensors")
    assert max((weights[key] - before[key]).abs().max() for key in before) > 1e-2


@pytest.mark.parametrize("name", [*ON_ONE_RANK, *ON_FOUR_RANKS])
def test_sft(name, folder, one_rank, four_ranks):
    printed, ran_ours = (one_rank | four_ranks)[name]
    assert ran_ours
    assert_trained_like_stock(name, printed, folder, one_rank)


@pytest.mark.parametrize(
    ("name", "command", "settings"),
    [("fsdp, manual", FSDP_COMMAND, FSDP), ("veomni, manual", VEOMNI_COMMAND, VEOMNI)],
    ids=["fsdp", "veomni"],
)
def test_the_commands_in_the_manual(name, command, settings, folder, one_rank):
    (folder / "patch_attention.py").write_text(PATCH_FILE)
    variables = verl_sft.environment(IN_FP32) | {"MODEL": f"{folder}/model", "DATA": f"{folder}/chats.parquet"}
    added = [*verl_sft.settings(folder, folder / _slug(name)), *settings]
    printed_names = {word.partition("=")[0] for word in command.split()}
    added = [setting for setting in added if setting.partition("=")[0] not in printed_names]
    assert_trained_like_stock(name, verl_sft.launch(command, added, variables, folder), folder, one_rank)
