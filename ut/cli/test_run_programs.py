"""`run` starts modules and commands, and reaches the Python processes that they start."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ut.commands import assert_refused, command

ROOT = Path(__file__).parents[2]
SHOW = "import sys, mm_fsdp_ops as mm; print(__name__, sys.argv[1:], bool(mm.patch_status()))"


def _commands_are_here():
    os.environ["PATH"] += os.pathsep + os.path.abspath("bin")


@pytest.fixture
def folder(tmp_path):
    for name, text in {"bin/a-tool": f"#!{sys.executable}\n{SHOW}", "bin/a-shell-tool": "#!/bin/sh"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/train.py").write_text(SHOW)
    return tmp_path


@pytest.mark.parametrize("program", [["-m", "tool.train"], ["a-tool"]])
def test_a_module_or_a_command_gets_the_patch_and_its_own_options(folder, program):
    outcome = command("run", *program, "-m", "--ring", folder=folder, prepare=_commands_are_here)
    assert (outcome.status, outcome.out) == (0, "__main__ ['-m', '--ring'] True\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-m", "absent"], "does not exist"),
        (["-m", "tool.absent"], "does not exist"),
        (["a-shell-tool"], "not written in Python"),
        (["--ring", 2, "a-tool"], "made no transformers Trainer"),
    ],
)
def test_a_run_that_cannot_do_what_was_asked_fails(folder, arguments, cause):
    assert_refused(command("run", *arguments, folder=folder, prepare=_commands_are_here), cause)


PARENT = """
import subprocess, sys
for code in sys.argv[1:]:
    subprocess.run([sys.executable, "-c", code], check=True)
"""
UNRELATED = "import sys, sitecustomize; print(sitecustomize.MARK, 'torch' in sys.modules)"
IMPORTS_US_FIRST = """
import mm_fsdp_ops as mm, torch
mm.fuse_model
print(mm.patch_status()[0].settings.strict)
mm.flash_attention_forward(None, *[torch.ones(1, 1, 4, 8)] * 3, None)
"""


@pytest.mark.slow
def test_children_keep_their_sitecustomize_and_are_patched_only_with_transformers(tmp_path):
    (tmp_path / "parent.py").write_text(PARENT)
    (tmp_path / "sitecustomize.py").write_text("MARK = 'own'")
    result = subprocess.run(
        [sys.executable, "-m", "mm_fsdp_ops", "run", "--strict", "parent.py", UNRELATED, IMPORTS_US_FIRST],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (result.returncode, result.stdout) == (0, "own False\nTrue\n"), result.stderr
    assert "no attention call" not in result.stderr


TRAINING = """
import sys, transformers
from ut import models

class Options:
    def __init__(self, model):
        super().__init__(model, transformers.TrainingArguments("out", use_cpu=True, report_to="none"))
        assert not hasattr(self, "_parallel_state")

class Tool(Options, transformers.Trainer):
    pass

state = Tool(models.build("llama", sys.argv[1]))._parallel_state
assert (state.ulysses_size, state.ring_size) == (2, 1)
"""


@pytest.mark.slow
def test_a_trainer_is_served_after_its_outermost_constructor_or_is_refused(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    outcome = command("run", "--ulysses", 2, "train.py", "flash_attention_2", folder=tmp_path, ranks=2)
    assert outcome.status == 0
    assert "Tool runs on" in outcome.err
    assert_refused(command("run", "train.py", "sdpa", folder=tmp_path), "Tool would run on sdpa")


LOOP = """
import sys, torch
from ut import models

model = models.build("llama", sys.argv[1])
optimizer = torch.optim.SGD(model.parameters(), lr=0)
optimizer.step()  # As torch does to load a checkpoint.
optimizer.param_groups[0]["lr"] = 0.1
tokens = torch.arange(8)[None]
model(tokens, labels=tokens).loss.backward()
optimizer.step()
print("updated")
"""


@pytest.mark.slow
def test_a_loop_is_stopped_before_it_learns_without_what_was_asked_for(tmp_path):
    (tmp_path / "train.py").write_text(LOOP)
    assert command("run", "train.py", "flash_attention_2", folder=tmp_path)[:2] == (0, "updated\n")
    for arguments, cause in [
        (["train.py", "sdpa"], "about to update its weights"),
        (["--ring", 2, "train.py", "flash_attention_2"], "made no transformers Trainer"),
    ]:
        outcome = command("run", *arguments, folder=tmp_path)
        assert_refused(outcome, cause)
        assert outcome.out == ""
