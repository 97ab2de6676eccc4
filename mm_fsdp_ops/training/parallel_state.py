"""Starts and ends the job's parallel state."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.agreement import of_every_rank
from mm_fsdp_ops.distributed.meshes import destroy_groups, make_state, world_size
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.ops.attention.context.mindspeed_ring import load_mindspeed_ring
from mm_fsdp_ops.patches.transformers.structure import is_stock_tower
from mm_fsdp_ops.sequence import recent_shards
from mm_fsdp_ops.training.storage import background


class _Omitted:
    """The default for what may be adopted. None cannot be that, since a trainer gives None for a group not yet set."""

    def __repr__(self) -> str:
        return "OMITTED"


OMITTED: Any = _Omitted()


def init_parallel_state(
    ulysses_size: int = 1,
    ring_size: int = 1,
    dp_replicate_size: int = 1,
    extra_parallel_sizes: Sequence[int] = (),
    presharded: bool = False,
    *,
    mesh: DeviceMesh | None = OMITTED,
    ulysses_group: ProcessGroup | None = OMITTED,
    ring_group: ProcessGroup | None = OMITTED,
    ring_engine: str = "native",
    device_type: str | None = None,
    timeout: timedelta | float = 600,
    max_fetched_keys: int | None = None,
) -> ParallelState:
    """Split the world into groups of `ulysses_size * ring_size` ranks that share a batch; the rest is data parallel.

    Every rank calls this. It starts the process group unless one exists, and works in one plain process too. It
    turns on the allocator's expandable segments, unless the environment has a setting or vLLM or SGLang is imported.

    Args:
        ulysses_size: The ranks that trade tokens for heads.
        ring_size: The ranks, or Ulysses groups, that keep their queries and fetch each other's keys.
        dp_replicate_size: Whole copies of the sharded weights. More than 1 gives HSDP.
        extra_parallel_sizes: Each gives one of `state.extra_meshes`, which subdivides the ranks and adds none. The
            first is for experts.
        presharded: The model's code shards sequences for itself, as MindSpeed-MM's does.
        mesh: A trainer's mesh to adopt, with a dimension named `ulysses` or `sp`, `ring` or `cp`, or one of each.
        ulysses_group, ring_group: A trainer's groups to adopt. Adopted sizes and rank order are the trainer's. Leave
            out what you do not have, since None is not taken for a group of one.
        ring_engine: `native`, or `mindspeed` for MindSpeed's ring.
        device_type: `npu`, `cuda` or `cpu`. The default is the first of these that is present.
        timeout: Bounds every collective on the groups made here. A number is seconds. On an NPU it is raised above
            `HCCL_EXEC_TIMEOUT` if that is set, or if a process group exists already.
        max_fetched_keys: The most tokens of other ranks whose keys and values a ring rank holds at a time. The default
            is half of the batch, but at least two and at most four times the tokens of its fullest ring rank. Fewer
            save memory, and take more kernel calls.

    Returns:
        The state, which is now the current one. Split the data by its `dp_rank` and `dp_size`: this rank's replica, and
        the number of replicas. `device` is this rank's device, `cp_rank` its number in a plan, and `cp_size` is U x R.
        `mesh` has all ranks as `dp_replicate`, `dp_shard`, `ring` and `ulysses`. `fsdp_mesh` has them in one dimension,
        or two under HSDP. Each of `extra_meshes` has them as `dp_replicate`, `extra_shard` and `extra`.

    Raises:
        InputError: If a state exists, the sizes do not divide the world, or the adopted groups form no grid. If
            `max_fetched_keys` is below 2, differs between ranks, or comes with MindSpeed's ring. If a mesh or group is
            None on several ranks, and no other argument gives its size.
        UnsupportedError: If the device is absent, or MindSpeed's ring was asked for and cannot be imported.
    """
    if parallel.current is not None and dist.is_initialized():
        raise InputError("A parallel state already exists. Call destroy_parallel_state() before making another.")
    if ring_engine not in ("native", "mindspeed"):
        raise InputError(f"ring_engine is {ring_engine!r}. Choose 'native' or 'mindspeed'.")
    if max_fetched_keys is not None:
        _check_budget(max_fetched_keys, ring_engine)
    if ring_engine == "mindspeed":
        load_mindspeed_ring()
    if world_size() > 1:
        _refuse_missing_groups(mesh, ulysses_group, ring_group, ulysses_size, ring_size)
    parallel.current = make_state(
        ulysses_size,
        ring_size,
        dp_replicate_size,
        extra_parallel_sizes,
        presharded,
        mesh=_or_none(mesh),
        ulysses_group=_or_none(ulysses_group),
        ring_group=_or_none(ring_group),
        ring_engine=ring_engine,
        max_fetched_keys=max_fetched_keys,
        device_type=device_type,
        timeout=timeout,
        is_replicated=is_stock_tower,
    )
    if parallel.current.ring_size > 1:
        _require_one_budget(max_fetched_keys)
    return parallel.current


def _or_none(argument: Any) -> Any:
    return None if argument is OMITTED else argument


def _refuse_missing_groups(
    mesh: object, ulysses_group: object, ring_group: object, ulysses_size: int, ring_size: int
) -> None:
    if _or_none(mesh) is not None:
        return
    has_ulysses = ulysses_size != 1 or _or_none(ulysses_group) is not None
    has_ring = ring_size != 1 or _or_none(ring_group) is not None
    for name, argument, is_replaced in (
        ("ulysses_group", ulysses_group, has_ulysses),
        ("ring_group", ring_group, has_ring),
        ("mesh", mesh, has_ulysses or has_ring),
    ):
        if argument is None and not is_replaced:
            raise InputError(
                f"{name} is None, as a trainer's is until the trainer has set it. Make this call after that, or leave "
                f"{name} out if its size is 1. verl's engines need no call: the patch follows their groups."
            )


def _check_budget(keys: object, ring_engine: str) -> None:
    if not isinstance(keys, int) or keys < 2:
        raise InputError(f"max_fetched_keys is {keys!r}. Pass None, or a whole number of tokens that is at least 2.")
    if ring_engine != "native":
        raise InputError("MindSpeed's ring keeps to no max_fetched_keys. Leave that out, or use ring_engine='native'.")


def _require_one_budget(keys: int | None) -> None:
    """Ranks with different budgets would cut their messages differently."""
    if len(set(of_every_rank(keys))) > 1:
        destroy_parallel_state()
        raise InputError("max_fetched_keys differs between the ranks. Pass the same value on all of them.")


def destroy_parallel_state() -> None:
    """Destroy the groups that `init_parallel_state` made, the default one too if it started it.

    Every rank calls this. Adopted groups stay. If there is no state, nothing happens.

    Raises:
        InputError: If a checkpoint that was being saved in the background, for which this waits, could not be written.
    """
    try:
        background.close()
    finally:
        state, parallel.current = parallel.current, None
        if state is not None:
            recent_shards.forget()
            destroy_groups(state)
