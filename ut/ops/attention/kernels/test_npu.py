"""The NPU backend on the releases and chips whose operators differ from the emulator's."""

import types

import pytest

from mm_fsdp_ops import emulator
from mm_fsdp_ops.ops.attention import prepare
from mm_fsdp_ops.ops.attention.kernels.npu import Ascend
from mm_fsdp_ops.ops.attention.verify.cases import CASES


def current(*args, **keywords):
    return emulator.npu_fusion_attention(*args, **keywords)


def old_torch_npu(*args, **keywords):
    if "sink" in keywords:
        raise TypeError("npu_fusion_attention() got an unexpected keyword argument 'sink'")
    return current(*args, **keywords)


def old_cann(*args, sink=None, **keywords):
    if sink is not None:
        raise RuntimeError("aclnnFlashAttentionScoreV3 not in libopapi.so")
    return current(*args, **keywords)


def drops_sinks(*args, sink=None, **keywords):
    return current(*args, **keywords)


@pytest.mark.parametrize(
    ("forward", "native"), [(current, True), (old_torch_npu, False), (old_cann, False), (drops_sinks, False)]
)
def test_sinks_are_native_where_they_work_and_exact_everywhere(monkeypatch, forward, native):
    given = []
    operators = types.SimpleNamespace(
        npu_fusion_attention=lambda *args, **kwargs: given.append("sink" in kwargs) or forward(*args, **kwargs),
        npu_fusion_attention_grad=lambda *args, **kwargs: emulator.npu_fusion_attention_grad(*args, **kwargs)[:4],
    )
    monkeypatch.setattr(prepare, "choose_kernel", lambda *_: (Ascend("npu", operators), None))
    CASES["sinks, packed window"].check()
    assert given[-1] is native
