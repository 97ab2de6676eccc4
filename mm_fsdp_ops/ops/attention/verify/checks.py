"""Attention's rows in `doctor`, and its checks in `verify`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.utils.checkpoint import checkpoint

from mm_fsdp_ops.core.devices import import_torch_npu
from mm_fsdp_ops.core.settings import Settings
from mm_fsdp_ops.distributed.state import ParallelState, using
from mm_fsdp_ops.ops.attention import OPERATOR
from mm_fsdp_ops.ops.attention.context import ulysses
from mm_fsdp_ops.ops.attention.entry import flash_attention_forward
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Band
from mm_fsdp_ops.ops.attention.routing import choose_kernel
from mm_fsdp_ops.ops.attention.selective_checkpoint import keep_attention
from mm_fsdp_ops.ops.attention.verify import ascend
from mm_fsdp_ops.ops.attention.verify.case import Case
from mm_fsdp_ops.ops.attention.verify.cases import CASES, DROPOUT, IN_ROUNDS, LARGE, SHARDED
from mm_fsdp_ops.ops.verification import DTYPES, Check, Feature, group_of

FEATURES: dict[str, dict[str, Any]] = {
    "dense, packed and padded": {},
    "sliding window": {"band": Band(127, 0)},
    "sinks": {},
    "narrower V": {"head_dim": 192},
    "dropout": {"dropout": True},
    "softcap": {"softcap": True},
    "4-D boolean mask": {"mask": torch.bool},
    "4-D additive mask": {"mask": torch.float32},
    "position bias": {},
    "float32": {"dtype": torch.float32},
}


def features(backend: str, device: torch.device) -> Iterator[Feature]:
    plain = AttentionSpec(device, torch.bfloat16, heads=32, kv_heads=8, head_dim=128, value_dim=128, longest=4096)
    for name, changes in FEATURES.items():
        unfused = name if name == "position bias" else None
        kernel, gap = choose_kernel(Settings(backend), plain._replace(**changes), unfused)
        note = "applied exactly, after the kernel" if name == "sinks" and not kernel.has_sinks(device) else None
        note = f"{gap}. Exact but slower; strict=True refuses it." if gap else note
        yield Feature(name, gap is None, kernel.backend, kernel.name, note)


def checks(backend: str, device: torch.device, states: Sequence[ParallelState]) -> Iterator[Check]:
    if device.type == "npu":
        sinks = OPERATOR.kernels_for("npu", "npu")[0].has_sinks(device)
        for name, probe in ascend.assumptions(import_torch_npu(), device, sinks).items():
            yield Check("Ascend assumptions", name, probe)
    for dtype in DTYPES[device.type]:
        yield from _on_one_device(dtype, device)
    for state in states:
        yield from _across_ranks(DTYPES[device.type][0], state)


def _on_one_device(dtype: torch.dtype, device: torch.device) -> Iterator[Check]:
    group = f"attention, {str(dtype).removeprefix('torch.')}"
    for name, case in (CASES | (LARGE if dtype == DTYPES[device.type][0] else {})).items():
        yield Check(group, name, partial(case.check, dtype, device))
    for name, case in DROPOUT.items():
        yield Check(group, name, partial(case.check_dropout, dtype, device))
    recomputed = partial(checkpoint, flash_attention_forward, use_reentrant=False)
    kept = partial(recomputed, context_fn=keep_attention)
    for name, attend in ("recomputed", recomputed), ("kept under checkpointing", kept):
        yield Check(group, name, partial(CASES["sinks, packed window"].check, dtype, device, attend=attend))


def _across_ranks(dtype: torch.dtype, state: ParallelState) -> Iterator[Check]:
    for name, case in SHARDED.items():
        yield Check(group_of(state), name, partial(case.check_sharded, dtype, state.device), state)
    in_bnsd = partial(SHARDED["long window"].check_sharded, dtype, state.device, ring_in_bnsd=True)
    yield Check(group_of(state), "ring_in_bnsd", in_bnsd, state)
    for name, case in IN_ROUNDS.items():
        yield Check(group_of(state), name, partial(_in_rounds, case, dtype, state), state)


def _in_rounds(case: Case, dtype: torch.dtype, state: ParallelState) -> float:
    """A small case, run as a large one is: heads in groups and keys in slices, with transfers in flight."""
    with using(replace(state, max_fetched_keys=64)), mock.patch.object(ulysses, "LEAST_GROUP_VALUES", 1):
        return case.check_sharded(dtype, state.device)
