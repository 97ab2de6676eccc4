"""The part of a checkpoint that holds a model, its optimisers, and the sharded tensors of other objects."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import _get_fqns, get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._pytree import MappingKey, keystr, tree_leaves_with_path, tree_map_only

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.training.storage import rank_state
from mm_fsdp_ops.training.storage.tensor_files import Key, StoredTensors

State = dict[str, Any]
_INCIDENTAL_SETTINGS = {"initial_lr", "param_names", "max_lr", "min_lr", "max_momentum", "base_momentum"}
"""Settings that come from a scheduler or from the script, and say nothing of the kind of an optimiser."""


def optimizer_key(number: int) -> str:
    return f"optimizer-{number}" if number else "optimizer"


def weight_names(model: nn.Module) -> dict[Tensor, str]:
    """Each weight's name in the checkpoint, which leaves out wrappers such as DDP's. torch has no public call."""
    return {weight: min(_get_fqns(model, name)) for name, weight in model.named_parameters()}


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def state_of(model: nn.Module, optimizers: Sequence[Optimizer]) -> State:
    """The state to save, with no copy of any tensor. Raises for anything that a load would not bring back."""
    names = weight_names(model)
    state = {"model": get_model_state_dict(model)}
    state |= {optimizer_key(number): _by_name(optimizer, names) for number, optimizer in enumerate(optimizers)}
    rank_state.serialise("the model or an optimiser", tree_map_only(Tensor, lambda _: None, state))
    return state


def _by_name(optimizer: Optimizer, names: Mapping[Tensor, str]) -> State:
    """An optimiser's state, with the weights' names in place of their numbers."""
    if not all(weight in names for weight in weights_of(optimizer)):
        raise InputError("The optimiser has weights that the model lacks. Make it from the model, after sharding.")
    state = optimizer.state_dict()
    in_order = [names[weight] for weight in weights_of(optimizer)]
    is_flat = all(
        isinstance(number, int)
        and isinstance(moments, dict)
        and not any(isinstance(value, dict | list) for value in moments.values())
        for number, moments in state["state"].items()
    )
    if state.keys() != {"state", "param_groups"} or not is_flat:
        raise UnsupportedError(
            f"{type(optimizer).__name__} keeps more than tensors and numbers for each weight. Put it in extra, and "
            "pass optimizer=[]."
        )
    groups = [group | {"params": [in_order[number] for number in group["params"]]} for group in state["param_groups"]]
    moments_by_name = {in_order[number]: moments for number, moments in state["state"].items()}
    return {"state": moments_by_name, "param_groups": groups}


def require_finite(state: State, model: nn.Module) -> None:
    """Check this rank's shards. A buffer may hold infinities, as a mask does, and so may a module in `extra`."""
    names = (name for name, _ in model.named_buffers(remove_duplicate=False))
    buffers: set[Any] = {(MappingKey("model"), MappingKey(name)) for name in names}
    flags: dict[torch.device, dict[str, Tensor]] = {}
    for path, tensor in tree_leaves_with_path(state):
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            if path in buffers or path[0] == MappingKey("extra"):
                is_bad = local.isnan()
            elif path[0] == MappingKey("model"):
                is_bad = ~local.float().square().isfinite()  # A weight too large to square overflows in any pass.
            else:
                is_bad = ~local.isfinite()
            flags.setdefault(local.device, {})[keystr(path)] = is_bad.any()
    for by_name in flags.values():
        for name, is_bad in zip(by_name, torch.stack(list(by_name.values())).tolist(), strict=True):
            if is_bad:
                raise InputError(
                    f"The state {name} is not finite or about to overflow, so nothing was saved or deleted. Resume "
                    "from the last checkpoint, and skip any step whose clip_grad_norm is not finite."
                )


def unsharded_moments(state: State) -> dict[str, Tensor]:
    """Tensors that an optimiser keeps unsharded for a sharded weight. Only one rank's would be stored."""
    return {
        f"{kind} of {name}": moment
        for key in state.keys() - {"model", "extra"}
        for name, moments in state[key]["state"].items()
        for kind, moment in moments.items()
        if type(moment) is Tensor and moment.dim() and isinstance(state["model"].get(name), DTensor)
    }


class StateLoader:
    """The constructor refuses a checkpoint of another model or optimiser, and changes neither. `load` loads it."""

    def __init__(self, stored: StoredTensors, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._stored, self._model, self._optimizers = stored, model, optimizers
        self._weights = {name: weight for weight, name in weight_names(model).items()}
        self._state = state_of(model, optimizers)
        self._require_same_shapes(self._state["model"], "the model", "model")
        count = len(stored.keys_below() - {"model", "extra"})
        if count != len(optimizers):
            self._refuse(f"it has {count} optimisers, not {len(optimizers)}")
        self.groups = [self._saved_groups(optimizer_key(number)) for number in range(len(optimizers))]
        """Each optimiser's groups as they were saved. `load` gives them to it."""

    def load(self, buffers: Mapping[str, Tensor]) -> None:
        """`buffers` are this rank's own."""
        weights = self._state["model"]
        keys = [optimizer_key(number) for number in range(len(self._optimizers))]
        self._model.zero_grad()
        for optimizer in self._optimizers:
            optimizer.state.clear()  # Otherwise the old moments and the new would be in memory at once.
        self._state.clear()
        moments = {key: {"state": self._empty_moments(key)} for key in keys}
        self._stored.read_into({"model": weights, **moments})
        set_model_state_dict(self._model, weights | buffers)
        for optimizer, key, groups in zip(self._optimizers, keys, self.groups, strict=True):
            # Names serve as torch's numbers. A weight that has had no gradient yet has no moments.
            optimizer.load_state_dict({"state": moments[key]["state"], "param_groups": groups})

    def sharded_extra(self, name: str, owner: Any, saved: Any) -> dict[str, Tensor]:
        """Read the sharded tensors of `extra[name]`. `saved` is the rest of its state."""
        tensors: dict[str, Tensor] = dict(rank_state.sharded_in(owner.state_dict()))
        paths = rank_state.paths_of_none(saved)
        # An optimiser or a moving average makes its tensors in its first step, each like one of the weights.
        for path in self._stored.keys_below("extra", name) - tensors.keys():
            entry = self._stored.entries["extra", name, path]
            if isinstance(owner, Optimizer):
                number = paths[path][1].key  # The path is "state", the weight's number, the moment's name.
                candidates = weights_of(owner)[number : number + 1]
            else:
                candidates = list(self._weights.values())
            like = next((weight for weight in candidates if weight.shape == entry.size), None)
            if like is not None:
                tensors[path] = torch.zeros_like(like, dtype=entry.properties.dtype)
        self._require_same_shapes(tensors, f"extra[{name!r}]", "extra", name)
        # Copies, so that the owner changes only in its load_state_dict.
        tensors = {path: tensor.clone() for path, tensor in tensors.items()}
        self._stored.read_into({"extra": {name: tensors}})
        return tensors

    def _require_same_shapes(self, weights: Mapping[str, Any], owner: str, *key: str) -> None:
        if unshared := self._stored.keys_below(*key) ^ weights.keys():
            self._refuse(
                f"{owner} {'has an unsaved' if min(unshared) in weights else 'lacks the saved'} {min(unshared)}"
            )
        for name, tensor in weights.items():
            if isinstance(tensor, Tensor) and (size := self._stored.entries[(*key, name)].size) != tensor.shape:
                self._refuse(f"its {name} is {tuple(size)}, not {tuple(tensor.shape)}")

    def _saved_groups(self, key: str) -> list[dict[str, Any]]:
        groups = self._state[key]["param_groups"]
        count = len(self._stored.keys_below(key, "param_groups"))
        if count != len(groups):
            self._refuse(f"its optimiser has {count} groups, not {len(groups)}")
        saved: list[dict[str, Any]] = []
        for number in range(count):
            place = key, "param_groups", number
            saved.append({name: self._empty_for((*place, name)) for name in self._stored.keys_below(*place)})
        self._stored.read_into({key: {"param_groups": saved}})
        for group, stored in zip(groups, saved, strict=True):
            if unshared := set(group["params"]) ^ set(stored["params"]):
                self._refuse(f"only one of the two optimisers has {min(unshared)} in that group")
            # Another release of torch, or a scheduler, may add settings. Only another kind also lacks some.
            only_saved = stored.keys() - group.keys() - _INCIDENTAL_SETTINGS
            only_now = group.keys() - stored.keys() - _INCIDENTAL_SETTINGS
            if only_saved and only_now:
                self._refuse(f"its optimiser is of another kind, which has the setting {min(only_saved)}")
            stored["params"] = group["params"]
        return saved

    def _empty_moments(self, key: str) -> dict[str, dict[str, Any]]:
        moments: dict[str, dict[str, Any]] = {}
        for entry in self._stored.entries:
            if entry[:2] == (key, "state") and len(entry) == 4:
                _, _, name, kind = entry
                moments.setdefault(name, {})[kind] = self._empty_for(entry, self._weights[name])
        return moments

    def _empty_for(self, key: Key, weight: Tensor | None = None) -> Tensor | None:
        """A tensor to load into, sharded like its weight if it has that shape. None if the value is no tensor."""
        entry = self._stored.entries[key]
        if not hasattr(entry, "size"):
            return None
        if weight is not None and weight.shape == entry.size and key[-1] != "step":
            return torch.zeros_like(weight, dtype=entry.properties.dtype)
        return torch.zeros(entry.size, dtype=entry.properties.dtype, device="cpu")

    def _refuse(self, cause: str) -> NoReturn:
        raise InputError(
            f"{self._stored.folder} is from another job: {cause}. Build them as that job did, or use another folder."
        )
