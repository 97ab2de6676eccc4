"""The largest workloads that `bench` takes. They are refused before anything is allocated."""

from __future__ import annotations

from collections.abc import Sequence

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.ops.attention.races.race import REFERENCE_ROWS
from mm_fsdp_ops.ops.workloads import Workload

MAX_CPU_VALUES, MAX_DEVICE_VALUES = 2**27, 2**31
"""In the queries. A race holds some twenty tensors of that size."""
SCORES_PER_VALUE = 8
"""Only a few tensors of scores are held, so they may be larger."""


def check_size(workload: Workload, backend: str, replay: Sequence[int]) -> None:
    heads, device = workload.heads, workload.device.type
    tokens, longest = sum(workload.lengths), max(workload.lengths)
    most = MAX_CPU_VALUES if device == "cpu" else MAX_DEVICE_VALUES
    # The emulator scores a whole document at once, and the reference a strip of it. A replay has no reference.
    rows = longest if backend == "npu-emulated" else 0 if replay else min(longest, REFERENCE_ROWS)
    scores = heads.query * rows * longest
    for what, size, limit, other in (
        ("--tokens x --heads x --head-dim", tokens * heads.query * heads.dim, most, "--heads"),
        (f"The number of scores held for the workload {workload.name!r}", scores, SCORES_PER_VALUE * most, "--heads"),
        ("--replay x --tokens", max(replay, default=0) * tokens, most, "ranks"),
    ):
        if size > limit:
            raise InputError(f"{what} is {size}, and the limit on {device} is {limit}. Pass fewer --tokens or {other}.")
