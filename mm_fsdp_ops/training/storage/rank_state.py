"""What each rank keeps for itself in a checkpoint: its random state, and that of the objects in `extra`."""

from __future__ import annotations

import hashlib
import io
import pickle
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only, tree_map_with_path

from mm_fsdp_ops.core.devices import default_device
from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed import state as parallel


def sharded_in(state: Any) -> dict[str, DTensor]:
    """These are saved with the weights, by their paths in `state`."""
    return {keystr(path): x for path, x in tree_leaves_with_path(state) if isinstance(x, DTensor)}


def with_sharded(state: Any, sharded: Mapping[str, DTensor]) -> Any:
    return tree_map_with_path(lambda path, x: sharded.get(keystr(path), x), state) if sharded else state


def frozen(name: str, state: Any) -> bytes:
    """It is loaded again at once, so that a checkpoint which could not be resumed is not written."""
    try:
        unsharded = tree_map_only(Tensor, lambda x: None if isinstance(x, DTensor) else x.cpu(), state)
        torch.save(unsharded, buffer := io.BytesIO())
        thawed(buffer.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise InputError(
            f"The state of extra[{name!r}] holds an object that torch.load(weights_only=True) does not load. Make its "
            "state_dict return tensors, numbers, strings, lists and dictionaries."
        ) from error
    return buffer.getvalue()


def thawed(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)


def summary(extra: Mapping[str, bytes]) -> tuple[int, dict[str, str]]:
    """This rank's replica, and a digest of each state."""
    replica = parallel.current.dp_rank if parallel.current else dist.get_rank() if dist.is_initialized() else 0
    return replica, {name: hashlib.sha256(data).hexdigest() for name, data in extra.items()}


def file_name(rank: int) -> str:
    return f"rank-{rank}.pt"


def packed(extra: Mapping[str, bytes]) -> bytes:
    """The contents of this rank's file."""
    name, keys, *rest = np.random.get_state()
    generators = {
        "python": random.getstate(),
        "numpy": (name, np.array(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    }
    if (device := _accelerator()) is not None:
        generators[device.type] = torch.get_device_module(device).get_rng_state(device)
    return frozen("", {"random": generators, "extra": {name: thawed(data) for name, data in extra.items()}})


def read(folder: Path, rank: int) -> dict[str, Any]:
    return thawed((folder / file_name(rank)).read_bytes())


def restore_random(generators: Mapping[str, Any]) -> None:
    random.setstate(generators["python"])
    np.random.set_state(generators["numpy"])
    torch.set_rng_state(generators["cpu"])
    if (device := _accelerator()) is not None and device.type in generators:
        torch.get_device_module(device).set_rng_state(generators[device.type], device)


def _accelerator() -> torch.device | None:
    device = parallel.current.device if parallel.current else default_device()
    return None if device.type == "cpu" else device
