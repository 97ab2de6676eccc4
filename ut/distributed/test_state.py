"""Which ranks `init_parallel_state` puts together, and how the ranks agree on an error."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import mm_fsdp_ops as mm
from ut.ranks import run_ranks

PAIRS, STRIDED = [[0, 1], [0, 1], [2, 3], [2, 3]], [[0, 2], [1, 3], [0, 2], [1, 3]]
ALONE, EVERYONE = [[0], [1], [2], [3]], [[0, 1, 2, 3]] * 4


def _place(options):
    state = mm.init_parallel_state(**options, timeout=60)
    groups = {"ulysses": state.ulysses_group, "ring": state.ring_group, "cp": state.cp_group}
    groups |= {name: state.fsdp_mesh.get_group(name) for name in state.fsdp_mesh.mesh_dim_names}
    groups |= {name: mesh.get_group(name) for mesh in state.extra_meshes for name in ("extra_shard", "extra")}
    place = {name: dist.get_process_group_ranks(group) for name, group in groups.items()}
    dist.barrier()
    return place | {"dp": (state.dp_rank, state.dp_size), "cp_rank": state.cp_rank}


ONE_REPLICA = {"cp": EVERYONE, "shard": EVERYONE, "dp": [(0, 1)] * 4}
TWO_RINGS = {"ulysses": ALONE, "ring": PAIRS, "cp": PAIRS, "cp_rank": [0, 1, 0, 1]}
TWO_RINGS |= {"dp": [(0, 2), (0, 2), (1, 2), (1, 2)]}
LAYOUTS = {
    "Ulysses takes neighbours, which share a node": (
        {"ulysses_size": 2, "ring_size": 2},
        ONE_REPLICA | {"ulysses": PAIRS, "ring": STRIDED, "cp_rank": [0, 1, 2, 3]},
    ),
    "presharded, the ring takes neighbours": (
        {"ulysses_size": 2, "ring_size": 2, "presharded": True},
        ONE_REPLICA | {"ulysses": STRIDED, "ring": PAIRS, "cp_rank": [0, 2, 1, 3]},
    ),
    "HSDP shards each copy among neighbours": (
        {"ring_size": 2, "dp_replicate_size": 2},
        TWO_RINGS | {"shard": PAIRS, "replicate": STRIDED},
    ),
    "an extra size subdivides the ranks": (
        {"ring_size": 2, "extra_parallel_sizes": (2,)},
        TWO_RINGS | {"shard": EVERYONE, "extra": PAIRS, "extra_shard": STRIDED},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_groups_of_each_rank(layout):
    options, expected = LAYOUTS[layout]
    places = run_ranks(4, _place, options)
    assert {name: [place[name] for place in places] for name in places[0]} == expected


def _adopt_beside(name):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=(name, "cp"))
    with pytest.raises(mm.InputError, match="tensor or pipeline ranks"):
        mm.init_parallel_state(mesh=mesh)
    assert mm.init_parallel_state(mesh=mesh, presharded=True).presharded
    dist.barrier()


@pytest.mark.parametrize("name", ["tp", "pp"])
def test_a_mesh_with_tensor_or_pipeline_ranks_is_adopted_only_presharded(name):
    run_ranks(2, _adopt_beside, name)


def _adopt_none():
    for name in "ulysses_group", "ring_group", "mesh":
        with pytest.raises(mm.InputError, match=f"{name} is None"):
            mm.init_parallel_state(presharded=True, **{name: None})
    dist.init_process_group("gloo")
    with pytest.raises(mm.InputError, match="ulysses_group is None"):
        mm.init_parallel_state(ulysses_group=None, ring_group=dist.group.WORLD)
    assert mm.init_parallel_state(ulysses_size=2, ulysses_group=None, mesh=None).ulysses_size == 2
    dist.barrier()


def test_a_missing_group_is_not_taken_for_a_group_of_one():
    run_ranks(2, _adopt_none)
    try:  # In one process it can be nothing else.
        assert mm.init_parallel_state(ulysses_group=None, device_type="cpu").cp_size == 1
    finally:
        mm.destroy_parallel_state()


def _errors():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2, timeout=60)
    ids = torch.tensor([[5, 6, 7, 8]])
    good = {"input_ids": ids, "labels": ids}
    malformed, unsupported = {"labels": ids[:, 1:]}, {"position_bias": torch.ones(1, 1, 4, 4)}
    errors = []
    for faults in {2: unsupported}, {1: malformed, 3: unsupported}:
        with pytest.raises(mm.MMError) as caught:
            mm.shard_batch(good | faults.get(dist.get_rank(), {}))
        errors.append((caught.type, str(caught.value)))
    return *errors, mm.count_targets([good])


def test_a_rank_raises_its_own_error_or_else_names_the_first_rank_that_has_one():
    one, two, counts = zip(*run_ranks(4, _errors), strict=True)
    (_, unsupported), (_, malformed) = one[2], two[1]
    assert "position_bias" in unsupported
    assert malformed.startswith("labels is (1, 3)")
    own, heard = (mm.UnsupportedError, unsupported), (mm.UnsupportedError, f"On rank 2: {unsupported}")
    assert one == (heard, heard, own, heard)
    heard = mm.InputError, f"On rank 1: {malformed}"
    assert two == (heard, (mm.InputError, malformed), heard, own)
    assert counts == (6,) * 4  # The ranks are still in step.


def _restarts():
    for start in range(4):
        mm.init_parallel_state(timeout=10)
        dist.all_reduce(total := torch.ones(1))
        assert total.item() == 2
        if dist.get_rank() == start % 2:  # The other rank starts again while this one still has the old groups.
            time.sleep(0.2)
        mm.destroy_parallel_state()


def test_ranks_that_torchrun_did_not_start_connect_again_whichever_is_late():
    run_ranks(2, _restarts)
