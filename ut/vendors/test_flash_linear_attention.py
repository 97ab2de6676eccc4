"""Recurrences on flash-linear-attention's Triton kernels, which Triton's interpreter runs on the CPU.

Triton chooses its interpreter when it is imported, so each rank runs this file in a new interpreter.
"""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.recurrence import OPERATOR, fla
from mm_fsdp_ops.ops.recurrence.cases import FORMS, check_scan
from mm_fsdp_ops.ops.tokenwise.suite import Draw
from ut import models
from ut.ranks import run_ranks
from ut.training.test_fsdp import assert_matches, step
from ut.vendors.folder import FOLDER, MARKS

pytestmark = MARKS
DOCS = models.documents([3, 70, 1, 21])
"""The kernels work in chunks of 64 tokens."""


class Counter(int):
    """A loop's counter is a tensor to Triton's compiler, but a plain integer to its interpreter."""

    def to(self, dtype):
        return self


def interpret_kernels():
    """Make the operator call the Triton kernels for CPU tensors, and return spies on the scan and the convolution."""
    from triton.runtime.autotuner import Autotuner

    def with_one_configuration(self, kernel, names, configurations, *args, **kwargs):
        """Tuning would time each one on a GPU."""
        construct(self, kernel, names, configurations[:1], *args, **kwargs)

    construct, Autotuner.__init__ = Autotuner.__init__, with_one_configuration

    (kernel,) = fla.load()
    for name, module in list(sys.modules.items()):
        if name.startswith(("fla.ops.common.", "fla.ops.kda.", "fla.modules.causal_conv1d.")):
            module.range = lambda *bounds: map(Counter, range(*bounds))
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


def _in_a_new_interpreter(reference):
    paths = os.pathsep.join(map(str, [FOLDER / "packages", Path(__file__).parents[2]]))
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-m", __name__, reference], env=environment, timeout=270, check=True)


def test_packed_qwen3_5_on_a_ring(tmp_path):
    """Against the eager model on transformers' reference kernels, with each document alone."""
    torch.save(models.reference(build("eager"), DOCS), reference := tmp_path / "reference.pt")
    run_ranks(2, _in_a_new_interpreter, reference, fresh=True, timeout=280)


if __name__ == "__main__":
    train(torch.load(sys.argv[1]))
