"""What each rank keeps for itself in a checkpoint: its random state, the state of `extra`, its own buffers."""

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
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only, tree_map_with_path

from mm_fsdp_ops.core.devices import default_device
from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.agreement import on_every_rank
from mm_fsdp_ops.training.storage.folders import own_rank


def sharded_in(state: Any) -> dict[str, DTensor]:
    """The DTensors in `state`, by path. They are saved with the weights, and leave None in a rank's file."""
    return {keystr(path): leaf for path, leaf in tree_leaves_with_path(state) if isinstance(leaf, DTensor)}


def paths_of_none(state: Any) -> dict[str, Any]:
    """The paths at which a saved state may lack a sharded tensor, each as text and as keys."""
    return {keystr(path): path for path, leaf in tree_leaves_with_path(state) if leaf is None}


def with_sharded(state: Any, sharded: Mapping[str, Tensor]) -> Any:
    return tree_map_with_path(lambda path, leaf: sharded.get(keystr(path), leaf), state) if sharded else state


def serialise(what: str, state: Any) -> bytes:
    """The bytes are loaded again at once, so that a checkpoint which could not be resumed is not written."""
    try:
        unsharded = tree_map_only(Tensor, lambda tensor: None if isinstance(tensor, DTensor) else tensor.cpu(), state)
        buffer = io.BytesIO()
        torch.save(unsharded, buffer)
        deserialise(buffer.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise InputError(
            f"The state of {what} holds an object that torch.load(weights_only=True) does not load. Make its "
            "state_dict return tensors, numbers, strings, lists and dictionaries."
        ) from error
    return buffer.getvalue()


def deserialise(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)


def replica() -> int:
    return parallel.current.dp_rank if parallel.current else own_rank()


def digest(data: bytes | Tensor) -> str:
    if isinstance(data, Tensor):
        data = data.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return hashlib.sha256(data).hexdigest()


def differing_names(values: Mapping[str, bytes | Tensor]) -> list[str]:
    """The names under which some ranks have other values than others."""
    digests = on_every_rank(lambda: {name: digest(value) for name, value in values.items()})
    names = {name for of_rank in digests for name in of_rank}
    return sorted(name for name in names if len({of_rank.get(name) for of_rank in digests}) > 1)


def file_name(rank: int) -> str:
    return f"rank-{rank}.pt"


def file_contents(extra: Mapping[str, bytes], buffers: Mapping[str, Tensor]) -> bytes:
    """The contents of this rank's file."""
    name, keys, *rest = np.random.get_state()
    generators = {
        "python": random.getstate(),
        "numpy": (name, np.array(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    }
    device = _accelerator()
    if device is not None:
        generators[device.type] = torch.get_device_module(device).get_rng_state(device)
    states = {name: deserialise(data) for name, data in extra.items()}
    return serialise("this rank", {"random": generators, "extra": states, "buffers": dict(buffers)})


def read(folder: Path, rank: int) -> dict[str, Any]:
    return deserialise((folder / file_name(rank)).read_bytes())


def restore_random(generators: Mapping[str, Any]) -> None:
    random.setstate(generators["python"])
    np.random.set_state(generators["numpy"])
    torch.set_rng_state(generators["cpu"])
    device = _accelerator()
    if device is not None and device.type in generators:
        torch.get_device_module(device).set_rng_state(generators[device.type], device)


def _accelerator() -> torch.device | None:
    device = parallel.current.device if parallel.current else default_device()
    return None if device.type == "cpu" else device
