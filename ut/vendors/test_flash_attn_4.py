"""flash-attn 4 and the CUTLASS DSL, with no GPU.

Each of our calls goes to the real function on fake CUDA tensors, which checks it and builds its kernels but computes
nothing. The numbers come from the CPU stand-in.
"""

import functools
import importlib
import itertools
import os
import sys
import types
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.kernels import flash_attn
from mm_fsdp_ops.ops.attention.verify.case import Case
from ut.ops.attention.kernels.flash_stand_in import check_everything, fill, flash, on_cpu
from ut.ranks import run_ranks
from ut.vendors.folder import FOLDER, MARKS, put_first
from ut.vendors.races import check_bare_contender

pytestmark = MARKS
GPUS = {"hopper": (9, 132), "blackwell": (10, 148)}
"""The major compute capability, and the number of multiprocessors."""
PACKED = Case(q_len=300, lengths=(140, 160), dims=(64, 64))


def mirrored(real):
    def on_cuda(x):
        if not torch.is_tensor(x):
            return x
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda", requires_grad=x.requires_grad)

    @functools.wraps(real)
    def call(*args, **keywords):
        given = dict(zip(real.__code__.co_varnames, args, strict=False)) | keywords
        with FakeTensorMode():
            results = real(**{name: on_cuda(x) for name, x in given.items()})
        given = {"window_size_left": None, "window_size_right": None} | given
        if "dout" not in given:
            values = flash(given)[:2]
        elif given.get("dq") is None:
            values = flash(given)
        else:
            values = fill(given)
        assert [(x.shape, x.dtype) for x in results[: len(values)]] == [(x.shape, x.dtype) for x in values]
        return *values, *results[len(values) :]

    return call


def load(gpu):
    major, processors = GPUS[gpu]
    os.environ |= {"FLASH_ATTENTION_ARCH": f"sm_{major}0", "CUTE_DSL_ARCH": f"sm_{major}0a"}
    os.environ["FLASH_ATTENTION_NUM_SMS"] = str(processors)
    put_first(FOLDER / "packages")
    # It is a namespace package, which an installed flash-attn 2 would hide.
    sys.modules["flash_attn"] = types.ModuleType("flash_attn")
    sys.modules["flash_attn"].__path__ = [str(FOLDER / "packages/flash_attn")]
    sys.modules["flash_attn_interface"] = None
    torch.cuda.get_device_capability = lambda device=None: (major, 0)
    torch.cuda.current_device = lambda: 0
    interface = importlib.import_module(flash_attn.FlashAttn4.module)
    for name in flash_attn.FlashAttn4.dense:
        setattr(interface, name, mirrored(getattr(interface, name)))
    (kernel,) = flash_attn.load()
    return kernel


def check(kernel, case, **extra):
    with on_cpu(kernel), mm.record_routes() as routes:
        case.check(torch.bfloat16, **extra)
    assert routes[0].kernel == "flash-attn-4"


def _accepts(gpu):
    kernel = load(gpu)
    kernel.interface.cute.compile = mock.Mock()
    check_everything(kernel)
    features = {}, {"window": 5}, {"softcap": 2.0}, {"sinks": True}, {"causal": False}
    for dims, lengths, feature in itertools.product([(192, 128), (160, 160), (256, 256)], [None, (5, 7)], features):
        for deterministic in False, True:
            check(kernel, Case(dims=dims, lengths=lengths, **feature), deterministic=deterministic)
    check_bare_contender(kernel, dims=(64, 160))


@pytest.mark.parametrize("gpu", GPUS)
def test_it_accepts_every_call(gpu):
    run_ranks(1, _accepts, gpu, fresh=True)


def _compiles(gpu, case, extra):
    kernel = load(gpu)
    kernel.interface.cute.compile = compiler = mock.Mock(wraps=kernel.interface.cute.compile)
    check(kernel, case, **extra)
    built = {type(call.args[0]).__name__ for call in compiler.call_args_list}
    assert {f"FlashAttention{way}Sm{GPUS[gpu][0]}0" for way in ("Forward", "Backward")} <= built


@pytest.mark.parametrize(
    ("gpu", "case", "extra"),
    [
        pytest.param("hopper", replace(PACKED, softcap=2.0, window=70), {}, id="hopper, Gemma 2"),
        pytest.param("blackwell", replace(PACKED, sinks=True, window=70), {}, id="blackwell, gpt-oss"),
        pytest.param("blackwell", Case(q_len=300, dims=(192, 128), heads=(2, 2)), {}, id="blackwell, DeepSeek"),
        pytest.param("blackwell", replace(PACKED, dims=(256, 256)), {"deterministic": True}, id="blackwell, Qwen3.5"),
    ],
)
def test_its_kernels_compile(gpu, case, extra):
    run_ranks(1, _compiles, gpu, case, extra, fresh=True, timeout=280)
