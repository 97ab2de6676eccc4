"""Chooses the setting of the device's memory allocator, unless the user has. Importing this does not import torch.

By default the allocator carves tensors out of blocks that it never joins. Packs of changing length fragment those, and
a job runs out of memory with a sixth of the device unused. Expandable segments grow in place, so `fit`'s figure holds.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mm_fsdp_ops.core.log import warn_once

EXPANDABLE = "expandable_segments:True"
VARIABLES = {
    "npu": ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
    "cuda": ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
}
ROLLOUT_ENGINES = "vllm", "sglang"
"""To give the device back to a trainer, these keep their memory in a pool that expandable segments would bypass."""


def users_setting(device_type: str) -> str | None:
    """As `NAME=value`."""
    names = [name for name in VARIABLES[device_type] if os.environ.get(name)]
    if device_type == "npu" and names == ["PYTORCH_ALLOC_CONF"] and EXPANDABLE in os.environ[names[0]]:
        return None  # Most releases of torch_npu do not read that variable, so it is up to us to do as it says.
    return f"{names[0]}={os.environ[names[0]]}" if names else None


@contextmanager
def expandable_segments(device_type: str, runtime: Any) -> Iterator[None]:
    """Open the device inside. `runtime` is `torch.npu` or `torch.cuda`.

    No variable stays in the environment. A vLLM that the job starts would inherit it, and on Ascend refuse to run.
    """
    import torch

    variable = VARIABLES[device_type][0]
    if users_setting(device_type) or any(name in sys.modules for name in ROLLOUT_ENGINES):
        yield
    elif device_type == "cuda" and hasattr(torch._C, "_accelerator_setAllocatorSettings"):  # It replaces the next one.
        yield
        torch._C._accelerator_setAllocatorSettings(EXPANDABLE)
    elif hasattr(runtime.memory, "_set_allocator_settings"):
        yield
        runtime.memory._set_allocator_settings(EXPANDABLE)
    else:  # An older torch_npu reads the variable once, when it opens its first device.
        os.environ[variable] = EXPANDABLE
        try:
            yield
            _held = torch.empty(1, device=device_type)  # So that there is a segment to look at.
        finally:
            del os.environ[variable]
        if not any(segment["is_expandable"] for segment in runtime.memory_snapshot()):
            warn_once(
                "The NPU was in use before init_parallel_state, so this torch_npu can no longer change its allocator, "
                f"and a job may need more memory than `fit` says. Launch it with {variable}={EXPANDABLE}."
            )
