"""What a process group needs on Ascend beyond torch's defaults."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from mm_fsdp_ops.core.devices import import_torch_npu

EXEC_TIMEOUT, DEFAULT_EXEC_SECONDS = "HCCL_EXEC_TIMEOUT", 1836
EXPANSION_MODE = "HCCL_OP_EXPANSION_MODE"
ON_HOST, ON_AI_CPU = 1, 2
"""Values of hcclOpExpansionMode: the defaults of an Atlas A2, and of later devices."""


@contextmanager
def environment_for(timeout: timedelta) -> Iterator[None]:
    """For a process whose first group is ours, as long as that lives. HCCL reads these for all groups of a process."""
    with ExitStack() as undo:
        if not os.environ.get(EXEC_TIMEOUT):
            os.environ[EXEC_TIMEOUT] = str(max(int(0.9 * timeout.total_seconds()), 1))
            undo.callback(os.environ.pop, EXEC_TIMEOUT, None)
        if os.environ.get(EXPANSION_MODE) == "AIV":  # An older HCCL on an A3 ignores the mode in `group_options`.
            del os.environ[EXPANSION_MODE]
            undo.callback(os.environ.update, {EXPANSION_MODE: "AIV"})
        yield


def watchdog_timeout(wanted: timedelta) -> timedelta:
    """The timeout to give a group. It must outlast HCCL's own, or the job ends before HCCL logs which rank hung."""
    given = os.environ.get(EXEC_TIMEOUT, "")
    hccl_timeout = timedelta(seconds=int(given) if given.isdecimal() else DEFAULT_EXEC_SECONDS)
    return wanted if wanted > hccl_timeout else hccl_timeout + timedelta(minutes=1)


def group_options() -> Any:
    """For one new group. None leaves it as the environment has it.

    Serving scripts often export the mode AIV, in which two groups must not run side by side. Ours do, on purpose.
    """
    if os.environ.get(EXPANSION_MODE) != "AIV":
        return None
    torch_npu = import_torch_npu()
    is_a2 = torch_npu.npu.get_device_name().startswith("Ascend910B")
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_op_expansion_mode": ON_HOST if is_a2 else ON_AI_CPU}
    return options


def batch_isend_irecv(operations: list[dist.P2POp]) -> list[Any]:
    """One HcclBatchSendRecv, which is what torch_npu makes of torch's function before CANN 9.0.

    From 9.0 it coalesces the transfers instead. That opens the device `rank % count`, which may be another rank's, and
    keeps the allocator from reusing the buffers until the host has next waited.
    """
    group, device = operations[0].group, operations[0].tensor.device
    assert group is not None
    backend: Any = group._get_backend(device)
    if not hasattr(backend, "batch_isend_irecv"):  # TORCH_DISTRIBUTED_DEBUG wraps the backend.
        return dist.batch_isend_irecv(operations)
    kinds, tensors = [x.op.__name__ for x in operations], [x.tensor for x in operations]
    return [backend.batch_isend_irecv(kinds, tensors, [x.group_peer for x in operations])]
