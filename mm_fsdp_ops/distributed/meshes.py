"""Makes process groups and device meshes, or adopts a trainer's."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from mm_fsdp_ops.core.allocator import expandable_segments
from mm_fsdp_ops.core.devices import COLLECTIVE_BACKENDS, default_device
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.distributed import hccl
from mm_fsdp_ops.distributed.splits import factor_pairs
from mm_fsdp_ops.distributed.state import ParallelState

ULYSSES_NAMES, RING_NAMES = ("ulysses", "sp"), ("ring", "cp")
_until_the_default_group_ends = ExitStack()
_starts = itertools.count(1)
_kept_store: dist.Store | None = None
"""Without torchrun, rank 0 serves the store. If that ended with the group, it would cut off a faster rank's restart."""


def make_state(
    ulysses_size: int = 1,
    ring_size: int = 1,
    dp_replicate_size: int = 1,
    extra_parallel_sizes: Sequence[int] = (),
    presharded: bool = False,
    *,
    mesh: DeviceMesh | None = None,
    ulysses_group: ProcessGroup | None = None,
    ring_group: ProcessGroup | None = None,
    ring_engine: str = "native",
    max_fetched_keys: int | None = None,
    device_type: str | None = None,
    timeout: timedelta | float = 600,
    is_replicated: Callable[[object], bool] = lambda layer: False,
) -> ParallelState:
    """Make the groups and meshes, without making the state current. `init_parallel_state` documents the arguments."""
    if mesh is not None:
        ulysses_group, ring_group = _groups_of(mesh, presharded)
    adopted = mesh is not None or ulysses_group is not None or ring_group is not None
    if adopted:
        ulysses_size = _adopted_size(ulysses_group, ulysses_size, "ulysses_size")
        ring_size = _adopted_size(ring_group, ring_size, "ring_size")
    world = world_size()
    _check_sizes(world, ulysses_size, ring_size, dp_replicate_size, extra_parallel_sizes)

    device = _open_device(device_type or (mesh.device_type if mesh is not None else None))
    timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
    groups = _Groups(device, timeout)
    ranks = torch.arange(world, device="cpu")
    if adopted:
        grid = _adopted_grid(ring_group, ulysses_group)
    elif presharded:
        grid = ranks.view(-1, ulysses_size, ring_size).mT
    else:
        grid = ranks.view(-1, ring_size, ulysses_size)
    full = groups.mesh(grid.unflatten(0, (dp_replicate_size, -1)), "dp_replicate", "dp_shard", "ring", "ulysses")
    by_copy = ranks.view(dp_replicate_size, -1)
    # FSDP2 has groups of its own, or its prefetches would queue in front of the exchanges of tokens.
    weights = _Groups(groups.device, timeout)
    dp_rank = int((grid == dist.get_rank()).nonzero()[0, 0])
    members = grid[dp_rank].flatten()
    ring_group = ring_group or full.get_group("ring")
    if ring_size > 1:  # NCCL and HCCL need every rank in a group's first call, and a ring stage may leave some out.
        dist.all_reduce(torch.zeros(1, device=groups.device), group=ring_group)
    state = ParallelState(
        device=groups.device,
        mesh=full,
        fsdp_mesh=weights.mesh(*(by_copy, "replicate") if dp_replicate_size > 1 else (ranks,), "shard"),
        extra_meshes=tuple(
            weights.mesh(by_copy.unflatten(1, (-1, size)), "dp_replicate", "extra_shard", "extra", last=groups)
            for size in extra_parallel_sizes
        ),
        dp_rank=dp_rank,
        dp_size=len(grid),
        world_group=weights.along(ranks, 0),
        ring_group=ring_group,
        ulysses_group=ulysses_group or full.get_group("ulysses"),
        cp_group=groups.along(grid.flatten(1), 1),
        cp_order=tuple(members.argsort().tolist()),
        presharded=presharded,
        ring_engine=ring_engine,
        max_fetched_keys=max_fetched_keys,
        timeout=timeout,
        is_replicated=is_replicated,
        owned_groups=groups.owned + weights.owned,
    )
    if dist.get_backend() == "gloo":  # A rank that destroyed its groups at once would break a peer's connecting.
        dist.all_reduce(torch.zeros(1, device="cpu"), group=state.world_group)
    return state


def world_size() -> int:
    """The number of ranks, even before the process group has started."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def let_gloo_threads_finish() -> None:
    """torch 2.7 joins a group's threads while it holds the GIL, which they need to free the last call's tensors."""
    time.sleep(0.1)


def destroy_groups(state: ParallelState) -> None:
    """Destroy the groups that `make_state` made, the default one too if it started it."""
    if not dist.is_initialized():
        return
    if state.device.type == "cpu":
        let_gloo_threads_finish()
    for group in reversed(state.owned_groups):
        dist.destroy_process_group(group)
    if not dist.is_initialized():
        _until_the_default_group_ends.close()
    # DTensor caches its results' meshes by value, and would hand these dead groups to the next equal mesh.
    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    if hasattr(torch._C, "_clear_DTensor_sharding_propagator_cache"):  # Newer releases have a second one, in C++.
        torch._C._clear_DTensor_sharding_propagator_cache()


@contextmanager
def every_split(device_type: str, timeout: float = 600, **options: Any) -> Iterator[list[ParallelState]]:
    """A state for each U x R of the whole world, side by side, to compare them. None of them is made current."""
    states: list[ParallelState] = []
    try:
        for ulysses, ring in factor_pairs(int(os.environ["WORLD_SIZE"])):
            states.append(make_state(ulysses, ring, device_type=device_type, timeout=timeout, **options))
        yield states
    finally:
        while states:
            destroy_groups(states.pop())


def _meeting(timeout: timedelta) -> dict[str, Any]:
    """Where the ranks meet. Each start has keys of its own, or it would read the last start's addresses."""
    global _kept_store
    if "WORLD_SIZE" not in os.environ:
        return {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    store, rank, world = next(dist.rendezvous("env://", timeout=timeout))
    _kept_store = store
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        start = next(_starts)  # torchrun's store may have seen earlier processes, which died at any point.
    else:
        start = store.add(f"mm_fsdp_ops/starts/{world}/{rank}", 1)  # This process may have served in other jobs.
    return {"store": dist.PrefixStore(f"mm_fsdp_ops/{world}/{start}", store), "rank": rank, "world_size": world}


class _Groups:
    """Makes groups itself, because those that a DeviceMesh makes ignore the default group's timeout."""

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self.device = device
        if device.type == "npu" and not dist.is_initialized():
            _until_the_default_group_ends.enter_context(hccl.environment_for(timeout))
        self._timeout = hccl.watchdog_timeout(timeout) if device.type == "npu" else timeout
        self.owned: list[ProcessGroup | None] = []
        self._made: dict[str, ProcessGroup] = {}
        if not dist.is_initialized():
            dist.init_process_group(COLLECTIVE_BACKENDS[device.type], **self._options(), **_meeting(self._timeout))
            self.owned.append(None)

    def _options(self) -> dict[str, Any]:
        return {"timeout": self._timeout, "pg_options": hccl.group_options() if self.device.type == "npu" else None}

    def along(self, grid: torch.Tensor, dim: int) -> ProcessGroup:
        """The same ranks get the same group, since each one in use holds device memory."""
        members = sorted(grid.movedim(dim, -1).reshape(-1, grid.shape[dim]).tolist())
        if (key := str(members)) not in self._made:
            self._made[key], _ = dist.new_subgroups_by_enumeration(members, **self._options())
            self.owned.append(self._made[key])
        return self._made[key]

    def mesh(self, grid: torch.Tensor, *names: str, last: _Groups | None = None) -> DeviceMesh:
        """`last` makes the group of the last dimension."""
        makers = [self] * (grid.dim() - 1) + [last or self]
        groups = [maker.along(grid, dim) for dim, maker in enumerate(makers)]
        if len(groups) == 1:
            return DeviceMesh.from_group(groups[0], self.device.type, mesh_dim_names=names)
        return DeviceMesh.from_group(groups, self.device.type, mesh=grid.contiguous(), mesh_dim_names=names)


def _open_device(device_type: str | None) -> torch.device:
    if device_type is None:
        on_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
        device_type = "cpu" if on_gloo else default_device().type
    if device_type not in COLLECTIVE_BACKENDS:
        raise InputError(f"device_type is {device_type!r}. Choose one of {', '.join(COLLECTIVE_BACKENDS)}.")
    if device_type == "cpu":
        return torch.device("cpu")
    module = getattr(torch, device_type, None)
    if module is None or not module.is_available():
        raise UnsupportedError(f"device_type is {device_type!r}, but torch finds none. See `mm-fsdp-ops doctor`.")
    with expandable_segments(device_type, module):
        # A launcher such as Ray shows each rank one device, and may still set LOCAL_RANK.
        if "LOCAL_RANK" in os.environ and module.device_count() > 1:
            module.set_device(int(os.environ["LOCAL_RANK"]))
        return torch.device(device_type, module.current_device())


def _check_sizes(world: int, ulysses: int, ring: int, replicas: int, extras: Sequence[int]) -> None:
    sizes = {"ulysses_size": ulysses, "ring_size": ring, "dp_replicate_size": replicas}
    for name, size in (*sizes.items(), *(("extra_parallel_sizes", extra) for extra in extras)):
        if not isinstance(size, int) or size < 1:
            raise InputError(f"{name} has {size!r}. Pass a positive integer.")
    if world % (product := math.prod(sizes.values())):
        factors = " x ".join(f"{name}={size}" for name, size in sizes.items())
        raise InputError(
            f"{factors} is {product}, which does not divide the world size, {world}. Change the sizes, or launch a "
            f"multiple of {product} ranks with torchrun."
        )
    for extra in extras:
        if (world // replicas) % extra:
            raise InputError(
                f"extra_parallel_sizes has {extra}, which does not divide the {world // replicas} ranks that shard one "
                "copy of the weights. Choose a divisor: extra sizes subdivide those ranks and add none."
            )


def _groups_of(mesh: DeviceMesh, presharded: bool) -> tuple[ProcessGroup | None, ProcessGroup | None]:
    names = mesh.mesh_dim_names or ()
    found = [next((name for name in options if name in names), None) for options in (ULYSSES_NAMES, RING_NAMES)]
    if not any(found):
        raise InputError(
            f"The mesh has the dimensions {names}, and none is one of {ULYSSES_NAMES + RING_NAMES}. "
            "Pass its groups as ulysses_group and ring_group."
        )
    if not presharded and any(name in names and mesh[name].size() > 1 for name in ("tp", "pp")):
        raise InputError("shard_batch cannot serve a mesh with tensor or pipeline ranks. Pass presharded=True.")
    ulysses, ring = (mesh.get_group(name) if name else None for name in found)
    return ulysses, ring


def _adopted_size(group: ProcessGroup | None, asked: int, name: str) -> int:
    size = 1 if group is None else group.size()
    if asked not in (1, size):
        raise InputError(f"{name} is {asked}, but the adopted group has {size} ranks. Leave {name} out.")
    return size


def _adopted_grid(ring: ProcessGroup | None, ulysses: ProcessGroup | None) -> torch.Tensor:
    """`[data, ring, ulysses]` ranks, pieced together from the groups that every rank brought."""
    mine = [[dist.get_rank()] if group is None else dist.get_process_group_ranks(group) for group in (ring, ulysses)]
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    grids = sorted({tuple(tuple(everyone[peer][1]) for peer in ring_ranks) for ring_ranks, _ in everyone})
    if sorted(rank for grid in grids for row in grid for rank in row) != list(range(len(everyone))):
        raise InputError("ring_group and ulysses_group do not form a grid. Pass two dimensions of one device mesh.")
    return torch.tensor(grids, device="cpu")
