"""What has been released keeps working. `released.json` lists it: add to that file, and never take from it."""

import inspect
import json
import re
from pathlib import Path

import pytest
import torch
import transformers

import mm_fsdp_ops as mm
from mm_fsdp_ops.checks import verify
from mm_fsdp_ops.checks.probe import probe
from mm_fsdp_ops.cli import doctor, main
from mm_fsdp_ops.ops.verification import Check
from mm_fsdp_ops.patches.trainers import trainer_packs
from ut import released, stored_job
from ut.commands import command
from ut.ranks import run_ranks

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text(encoding="utf-8"))


def parameters(signature):
    """The positional parameters, in order, and the others."""
    entries = [x for x in re.split(r", (?=[\w*]+(?:=|,|$))", signature) if x]
    star = next((i for i, entry in enumerate(entries) if entry.startswith("*")), len(entries))
    return entries[:star], set(entries[star:]) - {"*"}


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_call_that_was_valid_stays_valid_and_keeps_its_defaults(name):
    positional, named = parameters(RELEASED["signatures"][name])
    # A group to adopt had the default None. Leaving it out means what it did, but None is now a missing group.
    positional_now, named_now = parameters(released.signatures()[name].replace("=OMITTED", "=None"))
    assert positional_now[: len(positional)] == positional
    assert named <= {*positional_now, *named_now}
    assert all("=" in new or new.startswith("*") for new in {*positional_now, *named_now} - {*positional, *named})


def test_the_errors_keep_their_bases():
    assert issubclass(mm.MMError, Exception)
    for error, base in (mm.InputError, ValueError), (mm.UnsupportedError, RuntimeError), (mm.PatchError, RuntimeError):
        assert issubclass(error, mm.MMError)
        assert issubclass(error, base)


def test_what_the_functions_return_keeps_its_attributes():
    def lacks(value, names):
        return [name for name in names.split() if not hasattr(value, name)]

    with mm.apply_transformers_attention_patch() as handle:
        assert not lacks(handle, "undo")
        assert mm.patch_status()[0]._fields[:3] == ("name", "settings", "replaced")
    assert not lacks(
        mm.plan_sequence([4]), "token_indices token_counts pairs keys_received lengths ring_size ulysses_size"
    )
    state = mm.init_parallel_state(device_type="cpu")
    mm.destroy_parallel_state()
    assert not lacks(state, "device mesh fsdp_mesh extra_meshes dp_rank dp_size cp_rank cp_size ring_size ulysses_size")
    assert not lacks(mm.fuse_model(torch.nn.Linear(1, 1)), "undo __enter__")
    assert not lacks(state, "world_group cp_group ring_group ulysses_group presharded")
    ids = torch.tensor([[5, 6]])
    assert {"shift_labels", "num_items_in_batch"} <= mm.shard_batch({"input_ids": ids, "labels": ids}).keys()


def test_flags_keep_their_names_defaults_and_choices():
    now = released.command_flags() | released.example_flags()
    for program, flags in RELEASED["flags"].items():
        choices = {flag: set(rest) for flag, *rest in map(str.split, now[program])}
        for flag, *rest in map(str.split, flags):
            assert set(rest) <= choices.pop(flag), (program, flag)
        assert not any(new.endswith("!") for new in choices), f"{program} requires a new flag"


def fields(value, prefix=""):
    if isinstance(value, list):
        return {field for item in value for field in fields(item, prefix)}
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in {prefix + key, *fields(item, f"{prefix}{key}.")}}
    return set()


BENCH = "bench --tokens 64 --repeats 1 --workload one"
REPORTS = {"doctor": "doctor", "verify": "verify", "plan": "plan --ranks 2 64 9", "bench": BENCH}
REPORTS["replay"] = f"{BENCH} --replay 2"


@pytest.mark.parametrize("kind", REPORTS)
def test_reports_keep_their_fields(kind, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(inspect.getmodule(doctor.callback), "_probe", lambda backend, _: (probe(backend), None))
    monkeypatch.setattr(verify, "_checks", lambda *_: [Check("group", "fails", lambda: 1 / 0)])
    with pytest.raises(SystemExit):
        main([*REPORTS[kind].split(), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["format"] == 1
    assert set(RELEASED["reports"][kind].split()) <= fields(report)


def test_the_report_of_fit_keeps_its_fields(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    transformers.LlamaConfig(**sizes, num_hidden_layers=1).save_pretrained(tmp_path)
    outcome = command("fit", ".", "--ranks", 2, "--tokens", 64, "--memory", 8, "--json", folder=tmp_path)
    assert set(RELEASED["reports"]["fit"].split()) <= fields(json.loads(outcome.out))


@pytest.mark.parametrize("folder", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name)
def test_what_a_release_stored_resumes_as_it_did(folder):
    """A checkpoint with a sampler's and a scheduler's state, and the Trainer's record of its packs."""
    losses, _ = run_ranks(2, stored_job.train, folder)
    assert losses == pytest.approx(json.loads((folder / "losses.json").read_text()), rel=1e-5)
    trainer_packs.require_same_order(str(folder), stored_job.sampler(), stored_job.TRAINER_ARGUMENTS)


@pytest.mark.parametrize("name", released.signatures())
def test_help_names_every_argument(name):
    function = mm
    for part in name.split("."):
        function = getattr(function, part)
    assert [x for x in inspect.signature(function).parameters if not re.search(rf"\b{x}\b", function.__doc__)] == []
