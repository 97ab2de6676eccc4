"""Each engine's process groups. An actor, a reference and a critic share a process, and may have different sizes."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from verl.utils.device import get_device_name

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.training.parallel_state import init_parallel_state
from mm_fsdp_ops.verl.config import EngineConfig


class Groups(NamedTuple):
    state: parallel.ParallelState
    """It is the current one only while its engine runs."""
    data_parallel: dist.ProcessGroup
    """The ranks that have this rank's place in each replica."""


def groups_for(config: EngineConfig) -> Groups:
    world = dist.get_world_size()
    shards = config.fsdp_size if 0 < config.fsdp_size < world else world
    ulysses, ring, experts = config.ulysses_sequence_parallel_size, config.ring_size, config.expert_parallel_size
    if min(ulysses, ring, experts) < 1 or world % shards or world % (ulysses * ring) or shards % experts:
        raise InputError(
            f"ulysses_sequence_parallel_size={ulysses} x ring_size={ring} and fsdp_size={shards} must each divide the "
            f"{world} ranks, and expert_parallel_size={experts} must divide fsdp_size. Change the sizes."
        )
    if shards % (ulysses * ring):
        raise InputError(
            f"fsdp_size is {shards}. Make it -1, or a multiple of the {ulysses * ring} ranks of a replica."
        )
    return _shared_groups(dist.group.WORLD, ulysses, ring, world // shards, experts, config.timeout)


@functools.cache
def _shared_groups(
    world: dist.ProcessGroup, ulysses: int, ring: int, copies: int, experts: int, timeout: float
) -> Groups:
    """Engines of equal sizes share their groups, since each group holds device memory. `world` is only a key."""
    with parallel.using(None):
        state = init_parallel_state(
            ulysses, ring, copies, [experts] if experts > 1 else [], device_type=get_device_name(), timeout=timeout
        )
    by_place = state.mesh.mesh.reshape(state.dp_size, state.cp_size).T
    data_parallel, _ = dist.new_subgroups_by_enumeration(by_place.tolist(), timeout=state.timeout)
    return Groups(replace(state, fsdp_mesh=_with_verls_names(state.fsdp_mesh)), data_parallel)


def _with_verls_names(mesh: DeviceMesh) -> DeviceMesh:
    """A checkpoint holds its weights' mesh, and `verl.model_merger` accepts only these names in it."""
    if mesh.ndim == 1:
        return DeviceMesh.from_group(mesh.get_group(), mesh.device_type, mesh_dim_names=("fsdp",))
    return DeviceMesh.from_group(
        mesh.get_all_groups(), mesh.device_type, mesh=mesh.mesh, mesh_dim_names=("ddp", "fsdp")
    )
