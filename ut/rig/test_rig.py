"""The rig catches planted faults, passes their cures, and computes what the CPU does."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ut.ranks import run_ranks
from ut.rig import findings
from ut.test_manual import ROOT

pytestmark = [pytest.mark.npu, pytest.mark.skipif(not findings.is_on_the_rig(), reason="needs scripts/npu-rig.sh")]

PLANTED = {
    "missing_wait": ("stream race", "sin at ut/rig/planted.py"),
    "memory_reused_too_soon": ("stream race", "cos at ut/rig/planted.py"),
    "host_reads_too_soon": ("stream race", "reads on the host"),
    "host_lists_too_soon": ("stream race", "may still write from the device"),
    "numpy_reads_too_soon": ("stream race", "numpy at ut/rig/planted.py"),
    "host_saves_too_soon": ("stream race", "reads on the host"),
    "collective_not_waited_for": ("stream race", "AllReduce at ut/rig/planted.py"),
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
    done = on_a_new_rig("sh", "-c", script)
    assert (done.returncode, "FAILED" in done.stderr) == (status, status != 0)
    assert f"with status {status}; no findings" in done.stderr


def test_a_log_that_cannot_be_written_is_refused_before_the_command_runs(tmp_path):
    done = on_a_new_rig("touch", tmp_path / "ran", NPU_RIG_LOG=str(tmp_path / "missing/log"))
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "cannot write NPU_RIG_LOG" in done.stderr


EXPRESSIONS = {
    "conjugate": lambda x, i: torch.view_as_real(complex_of(x) * complex_of(x.flip(0)).conj()),
    "negated view": lambda x, i: complex_of(x).conj().imag.clone(),
    "polar": lambda x, i: torch.view_as_real(torch.polar(x.abs(), x)),
    "complex matmul": lambda x, i: torch.view_as_real(complex_of(x).mm(complex_of(x).mH)),
    "zero gradient": lambda x, i: x.sgn() + x,
    "broadcast matmul": lambda x, i: x.view(2, 1, 4, 4) @ x.view(1, 2, 4, 4) @ x[0, :4],
    "gather": lambda x, i: x.gather(1, i),
    "repeat by a number": lambda x, i: x.repeat_interleave(2),
    "repeat by a tensor": lambda x, i: x.repeat_interleave(i[:, 0], 0),
    "logsigmoid": lambda x, i: F.logsigmoid(x),
    "binary cross entropy": lambda x, i: F.binary_cross_entropy_with_logits(x, (x > 0.5).float(), x[0].detach().abs()),
    "kl_div": lambda x, i: F.kl_div(x.log_softmax(1), x.detach().flip(0).softmax(1), reduction="batchmean"),
    "l1_loss": lambda x, i: F.l1_loss(x, x.flip(0)),
    "inverse": lambda x, i: torch.linalg.inv(x[:, :4]),
    "max_pool3d": lambda x, i: F.max_pool3d(x.view(1, 1, 2, 4, 4), 2),
    "sdpa": lambda x, i: sdpa(x),
    "causal sdpa": lambda x, i: sdpa(x, is_causal=True),
    "masked sdpa": lambda x, i: sdpa(x, attn_mask=i[:, :1] >= i[:, 0]),
}
UNSUPPORTED = {
    "another shape": lambda x: F.max_pool2d(x[None, None], 2),
    "another dtype": lambda x: complex_of(x).expm1(),
    "torch_npu's own": lambda x: torch.view_as_real(torch.fft.rfft(x)).sum().backward(),
}


def complex_of(x):
    return torch.view_as_complex(x.view(4, 4, 2))


def sdpa(x, **options):
    x = x.view(1, 2, 4, 4)
    return F.scaled_dot_product_attention(x, x.cos(), x.sin(), **options)


def _expressions():
    def leaf(device):
        return torch.randn(4, 8, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()

    def value_and_gradient(expression, device):
        x, index = leaf(device), torch.tensor([[0, 2], [1, 1], [7, 3], [5, 0]], device=device)
        value = expression(x, index)
        value.sin().sum().backward()
        return value.detach().cpu(), x.grad.cpu()

    expected = {name: value_and_gradient(expression, "cpu") for name, expression in EXPRESSIONS.items()}
    actual = {name: value_and_gradient(expression, "npu") for name, expression in EXPRESSIONS.items()}
    torch.testing.assert_close(actual, expected)

    # The output is linear in the values, so this holds only if the backward drops what the forward dropped.
    query, values = leaf("npu").detach().view(1, 2, 4, 4), leaf("npu")
    total = F.scaled_dot_product_attention(query, query, values.view_as(query), dropout_p=0.5).sum()
    total.backward()
    torch.testing.assert_close((values.grad * values).sum().cpu(), total.cpu())

    for expression in UNSUPPORTED.values():
        with pytest.raises(NotImplementedError, match="The rig cannot compute"):
            expression(leaf("npu"))


def test_values_and_gradients_are_the_cpus_or_it_says_that_it_cannot():
    run_ranks(1, _expressions)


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
    assert F.one_hot(order).argmax(1).tolist() == [1, 2, 0]
    assert str(torch.arange(2.0, device="npu") / 4) == "tensor([0.0000, 0.2500], device='npu:0')"

    x, state = torch.ones(200, device="npu", requires_grad=True), torch.npu.get_rng_state()
    (dropped := F.dropout(x, 0.5)).sum().backward()
    assert (torch.equal(x.grad, dropped), dropped.unique().tolist()) == (True, [0, 2])
    assert not torch.equal(F.dropout(x, 0.5), dropped)
    torch.npu.set_rng_state(state)
    assert torch.equal(F.dropout(x, 0.5), dropped)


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
