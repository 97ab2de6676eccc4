"""The rig catches planted faults, passes their cures, and computes what the CPU does."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ut.ranks import run_ranks
from ut.rig import findings
from ut.test_manual import ROOT

pytestmark = [pytest.mark.npu, pytest.mark.skipif(not findings.is_on_the_rig(), reason="needs scripts/npu-rig.sh")]

PLANTED = {
    "missing_wait": ("stream race", "sin at ut/rig/planted.py"),
    "memory_reused_too_soon": ("stream race", "cos at ut/rig/planted.py"),
    "host_reads_too_soon": ("stream race", "reads on the host"),
    "collective_not_waited_for": ("stream race", "AllReduce"),
    "tensor_left_on_the_cpu": ("mixed devices", "index_select at ut/rig/planted.py"),
    "index_left_on_the_cpu": ("index on the CPU", "index at ut/rig/planted.py"),
    "second_device": ("second device", "device 1, by"),
    "dtype_that_hccl_lacks": ("HCCL dtype", "bfloat16"),
}


def on_a_new_rig(*command, **environment):
    """Its findings stay out of this run's log."""
    launcher = [sys.executable, "-m", "ut.rig", *map(str, command)]
    return subprocess.run(launcher, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=200)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The outcome of one run with every cure and then every fault, and the findings of each."""
    folder, names = tmp_path_factory.mktemp("planted"), [*(f"{name}:cured" for name in PLANTED), *PLANTED]
    done = on_a_new_rig(sys.executable, Path(__file__).with_name("planted.py"), *names, NPU_RIG_LOG=str(folder / "log"))
    found = {}
    for finding in findings.read(folder):
        if finding.kind == "start of":
            found[finding.text] = []
        elif found and finding.kind != findings.SYNC:
            found[list(found)[-1]].append(finding)
    assert list(found) == names, done.stderr
    return done, found


@pytest.mark.parametrize("name", PLANTED)
def test_it_catches_a_fault_and_passes_its_cure(planted, name):
    (_, found), (kind, words) = planted, PLANTED[name]
    assert found[f"{name}:cured"] == []
    assert {finding.kind for finding in found[name]} == {kind}
    assert any(words in finding.text for finding in found[name])


def test_a_fault_fails_a_command_that_succeeded(planted):
    done, _ = planted
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "npu-rig: stream race" in done.stderr
    assert "a call at ut/rig/planted.py" in done.stderr.partition("host syncs")[2]


@pytest.mark.parametrize(("script", "status"), [("true", 0), ("exit 7", 7), ("kill -9 $$", 137)])
def test_it_passes_on_the_exit_status(script, status):
    assert on_a_new_rig("sh", "-c", script).returncode == status


def _values():
    def gradient(device):
        x = torch.linspace(-1, 1, 24).view(2, 3, 4).to(device).requires_grad_()
        (x @ x[0].T).softmax(-1)[x[..., 0] > 0].square().sum().backward()
        found[device] = x.grad.cpu()

    found = {}
    gradient("cpu")
    (thread := threading.Thread(target=gradient, args=["npu"])).start()
    thread.join()
    torch.testing.assert_close(found["npu"], found["cpu"])
    for dtype in torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32:
        (x := torch.zeros(3, dtype=dtype, device="npu"))[1:] = 3
        assert x.tolist() == torch.tensor([0, 3, 3]).to(dtype).tolist()
    order = torch.tensor([2, 0, 1], device="npu").argsort()
    assert (order.tolist(), torch.where(order > 0)[0].tolist()) == ([1, 2, 0], [0, 1])
    assert torch.nn.functional.one_hot(order).argmax(1).tolist() == [1, 2, 0]
    assert str(torch.arange(2.0, device="npu") / 4) == "tensor([0.0000, 0.2500], device='npu:0')"

    x, state = torch.ones(200, device="npu", requires_grad=True), torch.npu.get_rng_state()
    (dropped := torch.nn.functional.dropout(x, 0.5)).sum().backward()
    assert (torch.equal(x.grad, dropped), dropped.unique().tolist()) == (True, [0, 2])
    assert not torch.equal(torch.nn.functional.dropout(x, 0.5), dropped)
    torch.npu.set_rng_state(state)
    assert torch.equal(torch.nn.functional.dropout(x, 0.5), dropped)


def test_values_in_threads_in_print_and_from_the_devices_generator():
    run_ranks(1, _values, fresh=True)


def _reductions():
    torch.npu.set_device(rank := int(os.environ["RANK"]))
    dist.init_process_group("hccl")
    scales = torch.logspace(-9, 5, 2000)  # From below fp16's least number to above its greatest.
    parts = torch.randn(2, len(scales), generator=torch.Generator().manual_seed(0)) * scales
    for dtype in torch.float16, torch.bfloat16, torch.float32, torch.int64:
        first, second = parts.to(dtype)
        for operation, expected in (dist.ReduceOp.SUM, first + second), (dist.ReduceOp.MAX, first.maximum(second)):
            dist.all_reduce(actual := (first, second)[rank].npu(), operation)
            torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_reductions_round_as_torch_does():
    run_ranks(2, _reductions)
