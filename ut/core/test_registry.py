"""An operator in the registry reaches every command, with no edit to any of them."""

import json

import pytest
import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.checks.probe import probe
from mm_fsdp_ops.core.registry import Operator
from mm_fsdp_ops.ops import REGISTRY
from mm_fsdp_ops.ops.race import OURS, Contender, Race
from mm_fsdp_ops.ops.verification import Check, Feature, require
from ut.commands import command


def working():
    return ["kernel"]


def broken():
    raise mm.UnsupportedError("It is not installed.")


def features(backend, device):
    yield Feature("any shape", True, backend, *SCALE.kernels_for(backend, device.type)[:1])


def checks(backend, device, states):
    yield Check("scale", "is wrong", lambda: require(False, "on purpose"))


def races(workload, backend, states):
    x, weight = workload.tensors[0], torch.full((workload.heads.dim,), 2.0)
    contenders = {OURS: Contender.of(torch.mul, [x, weight, x]), "sum": Contender.of(torch.add, [x, weight, x])}
    return Race(contenders, lambda: [2 * x, 2 * x, x.square().sum((0, 1, 2))])


KERNELS = {("absent", "cpu"): f"{__name__}:broken", ("vendor", "cpu"): f"{__name__}:working"}
SCALE = Operator("scale", KERNELS, *(f"{__name__}:{name}" for name in ("features", "checks", "races")))


def only_scale():
    REGISTRY.operators = (SCALE,)


def test_auto_passes_over_a_backend_that_does_not_load_and_a_named_one_raises():
    assert SCALE.kernels_for("auto", "cpu") == SCALE.kernels_for("vendor", "cpu") == ("kernel",)
    with pytest.raises(mm.UnsupportedError, match="not installed"):
        SCALE.kernels_for("absent", "cpu")
    with pytest.raises(mm.UnsupportedError, match="takes cpu tensors, but these are on cuda"):
        SCALE.kernels_for("vendor", "cuda")


def test_auto_never_takes_the_emulator():
    assert [kernel.backend for kernel in REGISTRY.operators[0].kernels_for("auto", "cpu")] == ["torch"]


def test_doctor(monkeypatch):
    monkeypatch.setattr(REGISTRY, "operators", (*REGISTRY.operators, SCALE))
    report = probe("vendor")
    assert [(x["name"], x["available"]) for x in report["backends"][-2:]] == [("absent", False), ("vendor", True)]
    assert [x["effective"] for x in report["features"] if x["operator"] == "scale"] == ["kernel"]


def test_verify_and_the_backend_choices(tmp_path):
    outcome = command("verify", "--backend", "vendor", folder=tmp_path, prepare=only_scale)
    assert outcome.status == 1
    assert "FAILED scale: is wrong: on purpose" in outcome.out


def test_bench(tmp_path):
    outcome = command(
        "bench", "--workload", "one", "--tokens", 8, "--repeats", 1, "--json", folder=tmp_path, prepare=only_scale
    )
    rows = [(row["operator"], row["contender"], row["status"]) for row in json.loads(outcome.out)["results"]]
    assert rows == [("scale", "ours", "ok"), ("scale", "sum", "wrong")]
