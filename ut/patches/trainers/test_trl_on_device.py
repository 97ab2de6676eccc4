"""TRL's trainers on a device, against the stock trainer on the CPU."""

import pytest
import torch

import mm_fsdp_ops as mm
from ut.patches.trainers import trl_jobs
from ut.patches.trainers.test_trl import ONE_OF_EACH, alone, run_ranks
from ut.rig import findings

JOBS = "dpo", "reward", "rloo", "distillation"


def _train(folder, ranks):
    alone()
    if ranks:
        mm.apply_transformers_attention_patch()
    weights = []
    for name in JOBS:
        on_device = {"use_cpu": False, "model_init_kwargs": {"device_map": None}} if ranks else {}
        sizes = (1, ranks) if ranks else None
        weights.append(trl_jobs.run(ONE_OF_EACH[name], f"{folder}/{name}", sizes, max_steps=1, **on_device)[1])
    return weights


@pytest.mark.skipif(findings.is_on_the_rig(), reason="it would fail on findings in TRL's and transformers' own code")
@pytest.mark.parametrize("device", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "npu")])
def test_a_step_and_an_evaluation(tmp_path, device):
    ranks = min(torch.get_device_module(device).device_count(), 2)
    (expected,) = run_ranks(1, _train, tmp_path / "stock", 0)
    for actual in run_ranks(ranks, _train, tmp_path / "ours", ranks):
        for name, weights, stock_weights in zip(JOBS, actual, expected, strict=True):
            assert abs(weights - stock_weights).max() < 1e-5, name
