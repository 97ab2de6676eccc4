"""The parallel state: this rank's groups and meshes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True, eq=False)
class ParallelState:
    """This rank's place in the job, as `init_parallel_state` returns it.

    The ranks form `dp_size` data-parallel replicas of `cp_size` ranks each. The ranks of one replica, which have the
    same `dp_rank`, must be given the same batch, and each computes a part of its tokens.
    """

    device: torch.device
    mesh: DeviceMesh
    """All ranks, with the dimensions `dp_replicate`, `dp_shard`, `ring` and `ulysses`."""
    fsdp_mesh: DeviceMesh
    """All ranks as FSDP2 takes them: one dimension, or two under HSDP."""
    extra_meshes: tuple[DeviceMesh, ...]
    """For each extra size, the ranks of `fsdp_mesh` again, as `dp_replicate`, `extra_shard` and `extra`."""
    dp_rank: int
    dp_size: int
    world_group: ProcessGroup
    ring_group: ProcessGroup
    ulysses_group: ProcessGroup
    cp_group: ProcessGroup
    cp_order: tuple[int, ...]
    """For each rank of `cp_group`, its rank in a plan: `ring rank * ulysses_size + Ulysses rank`."""
    presharded: bool
    ring_engine: str
    max_fetched_keys: int | None
    timeout: timedelta
    is_replicated: Callable[[object], bool] = field(repr=False)
    """Tells whether an attention layer gets whole sequences even though its caller shards others."""
    owned_groups: Sequence[ProcessGroup | None] = field(default=(), repr=False)

    @property
    def ring_size(self) -> int:
        return self.ring_group.size()

    @property
    def ulysses_size(self) -> int:
        return self.ulysses_group.size()

    @property
    def cp_size(self) -> int:
        return len(self.cp_order)

    @property
    def cp_rank(self) -> int:
        """This rank's number in a plan."""
        return self.cp_order[self.cp_group.rank()]


current: ParallelState | None = None
"""Set by `init_parallel_state`. Read it through the module, since it changes."""


@contextmanager
def using(state: ParallelState | None) -> Iterator[None]:
    """Make another state the current one for a while, to compare several in one process."""
    global current
    before, current = current, state
    try:
        yield
    finally:
        current = before
