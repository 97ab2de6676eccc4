"""The library's defaults on Ascend, against the real torch_npu. Each needs a process that has opened no device."""

import os
import sys
import types
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mm_fsdp_ops as mm
from mm_fsdp_ops.training.host_memory import HostMemory
from ut import models
from ut.ranks import run_ranks
from ut.rig import findings

pytestmark = [pytest.mark.npu, pytest.mark.skipif(not findings.is_on_the_rig(), reason="needs scripts/npu-rig.sh")]
ALLOCATOR = "PYTORCH_NPU_ALLOC_CONF"


def _allocator(environment, modules):
    os.environ.update(environment)
    sys.modules.update({name: types.ModuleType(name) for name in modules})
    kept = torch.empty(2**22, device=mm.init_parallel_state().device)
    (segment,) = (x for x in torch.npu.memory_snapshot() if x["total_size"] >= kept.nbytes)
    return segment["is_expandable"], os.environ.get(ALLOCATOR)


@pytest.mark.parametrize(
    ("environment", "modules", "expandable"),
    [
        ({}, [], True),
        ({ALLOCATOR: "max_split_size_mb:64"}, [], False),
        ({}, ["vllm"], False),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, [], True),
    ],
)
def test_segments_are_expandable_unless_the_user_or_vllm_decides(environment, modules, expandable):
    assert run_ranks(1, _allocator, environment, modules, fresh=True) == [(expandable, environment.get(ALLOCATOR))]


def _device_opened_first():
    torch.npu.set_device(0)
    with mock.patch("mm_fsdp_ops.core.allocator.warn_once") as warning:
        expandable, _ = _allocator({}, [])
    return expandable != warning.called


def test_it_warns_exactly_if_it_comes_too_late():
    assert run_ranks(1, _device_opened_first, fresh=True) == [True]


def _group_settings(environment, trainer_was_first):
    os.environ.update(environment)
    if trainer_was_first:
        dist.init_process_group("hccl")
    state = mm.init_parallel_state()
    options = state.world_group._get_backend(state.device).options
    found = os.environ.get("HCCL_EXEC_TIMEOUT"), options._timeout, options.hccl_config.get("hccl_op_expansion_mode")
    mm.destroy_parallel_state()
    assert {name: x for name, x in os.environ.items() if name.startswith("HCCL_")} == environment
    return found


@pytest.mark.parametrize(
    ("environment", "trainer_was_first", "expected"),
    [
        ({}, False, ("540", timedelta(seconds=600), None)),
        ({"HCCL_EXEC_TIMEOUT": "1800"}, False, ("1800", timedelta(seconds=1860), None)),
        ({"HCCL_OP_EXPANSION_MODE": "AIV"}, True, (None, timedelta(seconds=1896), 1)),
    ],
)
def test_groups_outlast_hccls_timeout_and_avoid_aiv(environment, trainer_was_first, expected):
    assert run_ranks(1, _group_settings, environment, trainer_was_first, fresh=True) == [expected]


def _ring_on_two_nodes():
    os.environ["LOCAL_RANK"] = "0"  # Each node has eight devices, and one rank.
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2)
    model = mm.parallelize_model(models.build("llama"), check=False)
    model(**mm.shard_batch(models.packed(models.documents([40])))).loss.backward()
    return [x for x in findings.read() if x.kind == "second device"]


def test_a_ring_opens_no_other_device():
    assert run_ranks(2, _ring_on_two_nodes, fresh=True) == [[], []]


def _syncs_of_a_settled_step(sizes, fused):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(**sizes)
    model = models.build("llama")
    if fused:
        mm.fuse_model(model)
    mm.parallelize_model(model, param_dtype=torch.bfloat16, activation_checkpointing=True, offload_activations=fused)
    optimizer = torch.optim.AdamW(model.parameters())
    for lengths in [40, 9], [21, 30, 6]:
        before = len(findings.read())
        batches = [models.packed(models.documents(lengths))]
        count = mm.count_targets(batches)
        model(**mm.shard_batch(batches[0], num_items_in_batch=count)).loss.backward()
        mm.clip_grad_norm(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    new = findings.read()[before:]
    return [found.text for found in new if found.kind == findings.SYNC and found.rank == str(dist.get_rank())]


@pytest.mark.parametrize(("sizes", "fused"), [({"ring_size": 2}, True), ({"ulysses_size": 2}, False), ({}, True)])
def test_the_host_never_waits_for_the_device_in_a_settled_step(sizes, fused):
    assert run_ranks(2, _syncs_of_a_settled_step, sizes, fused) == [[], []]


def _pinned_over_needed():
    from ut.rig import library

    os.environ["NPU_RIG_SIZES_ONLY"] = "1"  # The memory is then not touched.
    device, host, needs = mm.init_parallel_state().device, HostMemory(), []
    for short in 0, *torch.randint(300, (19,)).tolist():
        layer_input = torch.empty((4096 - short) * 4096, dtype=torch.bfloat16, device=device)
        held = [host.pieces_for(layer_input) for _ in range(8)]
        needs.append(sum(piece.values.nbytes for pieces in held for piece in pieces))
        assert needs[-1] == 8 * layer_input.nbytes
        del held
    return library.pinned_bytes() / max(needs)


def test_packs_of_changing_length_pin_no_more_than_the_longest_needs():
    assert 1 <= run_ranks(1, _pinned_over_needed, fresh=True)[0] < 1.04
