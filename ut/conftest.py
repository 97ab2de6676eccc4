import pytest
import torch
import torch.distributed as dist

import mm_fsdp_ops as mm
from mm_fsdp_ops.core.log import log_once
from mm_fsdp_ops.core.registry import default_device
from mm_fsdp_ops.ops.attention import prepare as job

torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    present = default_device().type
    for item in items:
        for marker, hardware in ("npu", "an Ascend NPU"), ("cuda", "a CUDA GPU"):
            if item.get_closest_marker(marker) and present != marker:
                item.add_marker(pytest.mark.skip(reason=f"needs {hardware}"))


@pytest.fixture(autouse=True)
def _isolated():
    torch.manual_seed(0)
    log_once.cache_clear()
    job._plain_jobs.clear()
    yield
    assert mm.patch_status() == [], "the test leaked a patch"
    assert not dist.is_initialized(), "the test leaked a process group"


@pytest.fixture(params=["torch", "npu-emulated"])
def backend(request):
    with mm.apply_transformers_attention_patch(request.param):
        yield request.param


@pytest.fixture
def patched():
    with mm.apply_transformers_attention_patch():
        yield


@pytest.fixture
def emulated():
    with mm.apply_transformers_attention_patch("npu-emulated"):
        yield
