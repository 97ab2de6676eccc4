"""A run that diverges or cannot write stops on every rank with one line, and spoils nothing."""

import functools
import os
import resource
import shutil
from pathlib import Path

import pytest
import torch

import mm_fsdp_ops as mm
from ut.commands import assert_refused, run

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def fill_the_disk(rank, size=3000):
    """Past this size, a write fails as it does on a full disk."""
    if os.environ.get("RANK", "0") == str(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("rank", [slow(0), 1])
def test_a_checkpoint_with_no_space(finetune, tmp_path, rank):
    finetune("--checkpoints", "saved", "--steps", 1)
    before = contents(tmp_path)
    outcome = finetune("--checkpoints", "saved", "--steps", 2, ranks=2, prepare=functools.partial(fill_the_disk, rank))
    assert_refused(outcome, "Cannot write saved/step-2: File too large")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("flag", "size"), [("--export", 3000), slow("--export", 10), slow("--metrics", 0)])
def test_another_output_with_no_space(finetune, tmp_path, flag, size):
    outcome = finetune(flag, "out", "--steps", 1, ranks=2, prepare=functools.partial(fill_the_disk, 0, size))
    assert_refused(outcome, "File too large")
    assert "has space" in outcome.err
    assert [path.name for path, data in contents(tmp_path).items() if data != b""] == ["data.txt"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--export x --checkpoints x", "clashes"),
        ("--export x --checkpoints link/inner", "clashes"),
        ("--export x --metrics x/log", "clashes"),
        ("--export x/step-6 --checkpoints x", "clashes"),
        ("--metrics x --checkpoints ./x", "clashes"),
        ("--export data.txt/out", "another --export"),
        slow("--checkpoints data.txt", "another folder for checkpoints"),
        slow("--metrics .", "another --metrics"),
        ("--model copy --metrics copy/config.json", "a file of the model"),
    ],
)
def test_a_bad_output_path_is_refused_before_training(finetune, small_model, tmp_path, arguments, cause):
    (tmp_path / "link").symlink_to("x")
    shutil.copytree(small_model, tmp_path / "copy")
    before = contents(tmp_path)
    assert_refused(outcome := finetune(*arguments.split()), cause)
    assert (outcome.out, contents(tmp_path)) == ("", before)


@pytest.mark.slow
def test_outputs_may_share_the_checkpoints_folder_and_go_through_a_link(finetune, tmp_path):
    (tmp_path / "link").symlink_to("run/final")
    assert finetune("--checkpoints", "run", "--export", "link", "--metrics", "run/log", "--steps", 1).status == 0
    assert sorted(os.listdir(tmp_path / "run")) == ["final", "log", "step-1"]


@pytest.mark.parametrize("program", ["finetune.py", slow("finetune_vl.py")])
def test_a_huge_rate_exports_no_weights(finetune, tmp_path, program):
    train = finetune if program == "finetune.py" else functools.partial(run, program, folder=tmp_path)
    assert_refused(train("--lr", 1e30, "--export", "out", ranks=2), "lower --lr")
    assert os.listdir(tmp_path) == ["data.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--export", "--checkpoints"])
def test_weights_that_the_last_update_spoils_are_not_written(finetune, tmp_path, flag):
    assert_refused(finetune("--lr", 1e30, "--steps", 1, flag, "out", ranks=2), "finite")
    assert {path.name for path in contents(tmp_path)} <= {"data.txt", "out"}


def spoil_a_gradient(step):
    """On the last rank alone, and with a finite loss."""
    clip, steps = mm.clip_grad_norm, iter(range(1, 100))

    def spoiled(model, limit):
        if next(steps) == step and os.environ["RANK"] == "1":
            next(model.parameters()).grad.to_local().fill_(torch.inf)
        return clip(model, limit)

    mm.clip_grad_norm = spoiled


def test_a_bad_gradient_on_one_rank_keeps_the_last_good_checkpoint(finetune, tmp_path):
    saving = "--checkpoints", "saved", "--save-every", 2
    outcome = finetune(*saving, ranks=2, prepare=functools.partial(spoil_a_gradient, 3))
    assert_refused(outcome, "gradients' norm is inf at step 3")
    assert os.listdir(tmp_path / "saved") == ["step-2"]


@pytest.mark.slow
def test_replicas_with_and_without_an_image_save(tmp_path):
    arguments = "--samples", 2, "--seed", 1, "--steps", 2, "--checkpoints", "saved", "--save-every", 1
    assert run("finetune_vl.py", *arguments, folder=tmp_path, ranks=2).status == 0


@pytest.mark.slow
def test_the_trainer_example(small_model, tmp_path):
    def train(folder, *arguments, **options):
        arguments = "--model", small_model, "--output-dir", folder, "--ring", 2, *arguments
        outcome = run("trainer.py", *arguments, folder=tmp_path, ranks=2, **options)
        assert "Traceback" not in outcome.err
        return outcome.status, outcome.err.splitlines()[-1]

    assert train("out", "--steps", 2)[0] == 0
    before = contents(tmp_path)
    status, line = train("out", "--steps", 4, prepare=functools.partial(fill_the_disk, 0))
    assert (status, "Cannot write out/checkpoint-4" in line) == (1, True)
    assert contents(tmp_path) == before
    for steps in 1, 4:
        status, line = train("huge", "--steps", steps, "--lr", 1e30)
        assert (status, "lower --lr" in line, os.listdir(tmp_path / "huge")) == (1, True, [])
    assert "another --output-dir" in train(Path(small_model, "config.json"))[1]
