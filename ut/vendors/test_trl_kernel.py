"""Sparse attention on TRL's Triton kernel, which Triton's interpreter runs on the CPU."""

from unittest import mock

import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.sparse_attention import OPERATOR
from mm_fsdp_ops.ops.sparse_attention.cases import Form, check_layer
from mm_fsdp_ops.ops.sparse_attention.kernels import trl
from mm_fsdp_ops.ops.tokenwise.suite import Draw
from ut.vendors.folder import MARKS, interpret_triton_in

pytestmark = MARKS


def attend():
    """The second form merges the kernel's result with a window's, and both have sinks. So they need its LSE."""
    OPERATOR._loaded["auto", "cpu"] = tuple(trl.load())
    with mock.patch("trl.kernels.sparse_attention._shared_memory", return_value=2**16):
        for form in Form(heads=4, kv_heads=2), Form(heads=2, size=3, picks=1):
            with mm.record_routes() as routes:
                check_layer(form, [3, 14], Draw(torch.float32, torch.device("cpu")), "auto", None)
            assert routes[-1].backend == "trl"


def test_results_and_gradients():
    interpret_triton_in(__name__)


if __name__ == "__main__":
    attend()
