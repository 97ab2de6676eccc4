"""HCCL's settings in `doctor`."""

import importlib
import json

import pytest
from click.testing import CliRunner

from mm_fsdp_ops.checks import hccl

doctor = importlib.import_module("mm_fsdp_ops.cli.doctor")  # In its package, the command has this name.
UNSET = dict.fromkeys([*(setting.name for setting in hccl.SETTINGS), hccl.PCIE])


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(doctor, "versions", lambda: {"torch": "2.9.0", "torch_npu": "2.9.0"})
    monkeypatch.setattr(doctor.ascend_versions, "installed_cann", lambda: "8.5.0")
    monkeypatch.setattr(doctor, "_probe", lambda *_: ({}, None))
    return lambda environment, *arguments: CliRunner().invoke(doctor.doctor, arguments, env=UNSET | environment).stdout


def test_it_shows_each_value_or_its_default(run):
    lines = [line.split()[:3] for line in run({"HCCL_BUFFSIZE": "512"}).splitlines() if line.startswith("HCCL_")]
    assert lines[:2] == [["HCCL_CONNECT_TIMEOUT", "unset", "(120)"], ["HCCL_BUFFSIZE", "512", "MB."]]


@pytest.mark.parametrize(
    ("environment", "problem"),
    [
        ({}, None),
        ({"HCCL_CONNECT_TIMEOUT": "7200", "HCCL_BUFFSIZE": "", hccl.ROCE: "1", hccl.PCIE: "0"}, None),
        ({"HCCL_CONNECT_TIMEOUT": "60"}, "is '60', but HCCL takes a whole number from 120 to 7200"),
        ({"HCCL_BUFFSIZE": "1G"}, "is '1G', but HCCL takes a whole number from 1 up"),
        ({hccl.ROCE: "1", hccl.PCIE: "1"}, "are both 1"),
        ({hccl.MODE: "AIV"}, "may hang"),
    ],
)
def test_a_value_that_hccl_does_not_take_is_a_problem(run, environment, problem):
    report = json.loads(run(environment, "--json"))
    assert [problem in found for found in report["problems"]] == [True] * bool(problem)
    assert [x["value"] for x in report["ascend"]["hccl"]] == [environment.get(x.name) for x in hccl.SETTINGS]
