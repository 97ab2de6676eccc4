"""Holds the bare contender of `bench` to flash-attn's public functions."""

from unittest import mock

import torch

from mm_fsdp_ops.ops.attention.races import race, single
from mm_fsdp_ops.ops.attention.verify.case import TOLERANCE
from mm_fsdp_ops.ops.race import Contender
from mm_fsdp_ops.ops.verification import assert_close
from mm_fsdp_ops.ops.workloads import Heads, Workload
from ut.ops.attention.kernels.flash_stand_in import on_cpu


def check_bare_contender(kernel, dims):
    """The ideal and the classic Ulysses are built on the same function."""
    for dim in dims:
        for lengths, name in ((12,), "flash_attn_func"), ((5, 7), "flash_attn_varlen_func"):
            workload = Workload("test", lengths, Heads(4, 2, dim), torch.float16, torch.device("cpu"))
            spy = mock.patch.object(kernel.interface, name, autospec=True, side_effect=getattr(kernel.interface, name))
            with on_cpu(kernel), spy as function:
                results = Contender.of(single.bare(workload, "auto"), workload.tensors).run()
            function.assert_called_once()
            for actual, expected in zip(results, race.reference(workload), strict=True):
                assert_close(actual, expected, TOLERANCE[torch.float16])
