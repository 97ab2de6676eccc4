"""A checkpoint of each released format must keep loading. `format-1` was written on two ranks by torch 2.7.1."""

from pathlib import Path

import torch

import mm_fsdp_ops as mm
from ut.examples.conftest import example
from ut.ranks import run_ranks

checkpoints = example("checkpoints.py")
JOB = {"model": "linear"}


def trainee():
    mm.init_parallel_state(device_type="cpu")
    model = mm.parallelize_model(torch.nn.Linear(1, 2, bias=False))
    return model, torch.optim.AdamW(model.parameters(), 0.5, weight_decay=0)


def _resume():
    model, optimizer = trainee()
    step = checkpoints["resume"](Path(__file__).parent / "format-1", model, optimizer, JOB)
    state = optimizer.state[model.weight]
    values = (x.full_tensor().flatten().double().round(decimals=5) for x in (model.weight, state["exp_avg"]))
    return step, int(state["step"]), *(x.tolist() for x in values)


def test_format_1():
    """The weights were 1, and took one step against a gradient of 3."""
    assert run_ranks(1, _resume) == [(1, 1, [0.5, 0.5], [0.3, 0.3])]
