"""Recurrences on flash-linear-attention's Triton kernels, which Triton's interpreter runs on the CPU."""

import contextlib
import sys
from unittest import mock

import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.recurrence import OPERATOR, fla
from mm_fsdp_ops.ops.recurrence.cases import FORMS, check_scan
from mm_fsdp_ops.ops.tokenwise.suite import Draw
from ut import models
from ut.ranks import run_ranks
from ut.training.test_fsdp import assert_matches, step
from ut.vendors.ascend_triton import importing_as_on_ascend
from ut.vendors.folder import MARKS, interpret_triton_in

pytestmark = MARKS
DOCS = models.documents([3, 70, 1, 21])
"""The kernels work in chunks of 64 tokens."""


class Counter(int):
    """A loop's counter is a tensor to Triton's compiler, but a plain integer to its interpreter."""

    def to(self, dtype):
        return self


def _staying_a_counter(name):
    def method(self, other):
        result = getattr(int, name)(self, other)
        return result if result is NotImplemented else Counter(result)

    return method


for _name in "add", "radd", "sub", "rsub", "mul", "rmul", "floordiv", "mod":
    setattr(Counter, f"__{_name}__", _staying_a_counter(f"__{_name}__"))


def interpret_kernels(importing=contextlib.nullcontext):
    """Make the operator call the Triton kernels for CPU tensors, and return spies on the scan and the convolution."""
    from triton.runtime import interpreter
    from triton.runtime.autotuner import Autotuner

    def with_one_configuration(self, kernel, names, configurations, *args, **kwargs):
        """Tuning would time each one on a GPU."""
        construct(self, kernel, names, configurations[:1], *args, **kwargs)

    construct, Autotuner.__init__ = Autotuner.__init__, with_one_configuration

    with importing():
        (kernel,) = fla.load()
    for name, module in list(sys.modules.items()):
        is_for_cuda = name.startswith(("fla.ops.common.", "fla.ops.kda.", "fla.modules.causal_conv1d."))
        if is_for_cuda or "triton_ascend" in name or module is interpreter:
            module.range = lambda *bounds, **_: map(Counter, range(*bounds))
    spied = kernel._replace(scan=mock.Mock(wraps=kernel.scan), convolve=mock.Mock(wraps=kernel.convolve))
    OPERATOR._loaded["auto", "cpu"] = (spied,)
    return spied


def build(implementation):
    """With a slow decay, a state that crossed a boundary or a chunk wrongly would still show many tokens later."""
    model = models.build("qwen3_5", implementation)
    torch.nn.init.constant_(model.model.layers[0].linear_attn.A_log, -3)
    return model


def train(expected):
    kernel = interpret_kernels()
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(ring_size=2, timeout=120)
    actual = step(mm.parallelize_model(build("flash_attention_2"), check=False), [models.packed(DOCS)])
    assert kernel.convolve.called
    assert any(call.args[3] is not None for call in kernel.scan.call_args_list)  # A run had an initial state.
    assert_matches(actual, expected)
    for name in "KDA", "Mamba 2":
        kernel.scan.reset_mock()
        check_scan(FORMS[name], [12], Draw(torch.float32, state.device), "auto", state)
        assert kernel.scan.called
    mm.destroy_parallel_state()


def scan_with_ascends_kernels():
    """Its convolution needs parts of triton-ascend that the interpreter lacks."""
    from triton.runtime.interpreter import GridExecutor

    interpret_kernels(importing_as_on_ascend)
    state = mm.init_parallel_state(ring_size=2, device_type="cpu", timeout=120)
    for name in "gated delta rule", "KDA", "Mamba 2":
        with mock.patch.object(GridExecutor, "__call__", autospec=True, side_effect=GridExecutor.__call__) as launch:
            check_scan(FORMS[name], [12], Draw(torch.float32, state.device), "auto", state)
        assert {"ascend" in call.args[0].fn.__module__ for call in launch.call_args_list} == {True}
    mm.destroy_parallel_state()


def test_packed_qwen3_5_on_a_ring(tmp_path):
    """Against the eager model on transformers' reference kernels, with each document alone."""
    torch.save(models.reference(build("eager"), DOCS), reference := tmp_path / "reference.pt")
    run_ranks(2, interpret_triton_in, __name__, reference, fresh=True, timeout=280)


def test_ascends_kernels_on_a_ring():
    run_ranks(2, interpret_triton_in, __name__, fresh=True, timeout=280)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(torch.load(sys.argv[1]))
    else:
        scan_with_ascends_kernels()
