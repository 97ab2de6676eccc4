"""A model's and an optimiser's part of a checkpoint, through torch.distributed.checkpoint."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
)
from torch.optim import Optimizer

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.training.storage import shards
from mm_fsdp_ops.training.storage.folders import Ranks, reason_of

State = dict[str, Any]
_OF_THIS_RUN = "params", "fused", "foreach", "capturable"
"""An optimiser's settings that go with the device and the code, and that a checkpoint does not replace."""


def state_of(model: nn.Module, optimizer: Optimizer) -> State:
    """It shares memory with the two."""
    shards.reshard(model)
    known = set(model.parameters())
    if not all(x in known for group in optimizer.param_groups for x in group["params"]):
        raise InputError("The optimiser has weights that the model lacks. Make it from the model, after sharding.")
    is_new = not optimizer.state
    state: State = {"model": get_model_state_dict(model), "optimizer": get_optimizer_state_dict(model, optimizer)}
    if is_new:  # torch has taken a step to make moments, and Adam would count it.
        optimizer.state.clear()
    return state


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any) -> Any:
        """An error loses its cause on the way to the other ranks, so name that here."""
        try:
            return super().write_data(*args)
        except RuntimeError as error:
            raise OSError(reason_of(error)) from error


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Every rank gets torch's exception, which holds each rank's traceback."""
    for noise in "TypedStorage is deprecated", "torch.distributed is .* assuming the intent":
        warnings.filterwarnings("ignore", noise)
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise OSError(reason_of(cause)) from error


def write(state: State, folder: Path, ranks: Ranks) -> None:
    with _plain_errors():
        # Copying ahead takes a stream of the thread's device, which in a new thread is device 0 on every rank.
        dcp.save(state, storage_writer=_Writer(folder, per_thread_copy_ahead=0), process_group=ranks.group)


def read(state: State, folder: Path, ranks: Ranks) -> None:
    with _plain_errors():
        dcp.load(state, checkpoint_id=folder, process_group=ranks.group)


class Restoration:
    """Making it refuses a checkpoint of another model or optimiser, and changes neither. `run` loads it."""

    def __init__(self, folder: Path, model: nn.Module, optimizer: Optimizer, ranks: Ranks) -> None:
        self._folder, self._model, self._optimizer, self._ranks = folder, model, optimizer, ranks
        metadata = dcp.FileSystemReader(folder).read_metadata()
        self._stored: dict[tuple[Any, ...], Any] = {
            tuple(metadata.planner_data[key]): x for key, x in metadata.state_dict_metadata.items()
        }
        model.zero_grad()  # With gradients, torch makes no moments to load into.
        optimizer.state, earlier = defaultdict(dict), optimizer.state
        try:
            self._state = state_of(model, optimizer)
            self._require_same(self._state["model"], "the model", "model")
            self._read_groups(self._state["optimizer"]["param_groups"])
            self._moments = self._stored_moments(self._state["optimizer"]["state"])
        finally:
            optimizer.state = earlier

    def run(self) -> None:
        weights, optimizer = self._state["model"], self._state["optimizer"]
        read({"model": weights, "optimizer": {"state": self._moments}}, self._folder, self._ranks)
        set_model_state_dict(self._model, weights)
        # Names serve as torch's indices. A weight that has had no gradient yet, as in an unused tower, has no moments.
        self._optimizer.load_state_dict({"state": self._moments, "param_groups": optimizer["param_groups"]})

    def read_extra(self, sharded: Mapping[str, Mapping[str, Tensor]]) -> None:
        """torch would fill the tensors that it is given, and pass over any others."""
        for name, tensors in sharded.items():
            self._require_same(tensors, f"extra[{name!r}]", "extra", name)
        if sharded:
            read({"extra": sharded}, self._folder, self._ranks)

    def _below(self, *path: Any) -> set[Any]:
        return {key[len(path)] for key in self._stored if key[: len(path)] == path and len(key) > len(path)}

    def _require_same(self, weights: Mapping[str, Any], owner: str, *path: str) -> None:
        if odd := self._below(*path) ^ weights.keys():
            self._refuse(f"{owner} {'has an unsaved' if min(odd) in weights else 'lacks the saved'} {min(odd)}")
        for name, x in weights.items():
            if isinstance(x, Tensor) and (size := self._stored[(*path, name)].size) != x.shape:
                self._refuse(f"its {name} is {tuple(size)}, not {tuple(x.shape)}")

    def _read_groups(self, groups: list[dict[str, Any]]) -> None:
        if (count := len(self._below("optimizer", "param_groups"))) != len(groups):
            self._refuse(f"its optimiser has {count} groups, not {len(groups)}")
        saved: list[dict[str, Any]] = [
            {name: group.get(name) for name in self._below("optimizer", "param_groups", number)}
            for number, group in enumerate(groups)
        ]
        read({"optimizer": {"param_groups": saved}}, self._folder, self._ranks)
        for group, stored in zip(groups, saved, strict=True):
            if odd := set(group["params"]) ^ set(stored["params"]):
                self._refuse(f"only one of the two optimisers has {min(odd)} in that group")
            group.update({name: x for name, x in stored.items() if name not in _OF_THIS_RUN})

    def _stored_moments(self, moments: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        kinds: dict[str, set[str]] = {}
        for key in (x for x in self._stored if x[:2] == ("optimizer", "state") and len(x) > 3):
            kinds.setdefault(key[2], set()).add(key[3])
        for name in (x for x in kinds if x in moments or not moments):
            if kinds[name] != (ours := set(moments.get(name, ()))):
                self._refuse(f"its optimiser keeps {sorted(kinds[name])} for a weight, and this one {sorted(ours)}")
        return {name: moments[name] for name in kinds if name in moments}

    def _refuse(self, cause: str) -> None:
        raise InputError(
            f"{self._folder} is from another job: {cause}. Build them as that job did, or use another folder."
        )
