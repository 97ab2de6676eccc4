"""Finds the settings that a script has changed since a checkpoint was saved.

An optimiser's and a scheduler's saved state holds their settings too. Loading it would undo the script's change in
silence, or mix the two. So a change is refused, unless the caller accepts it, and then the script's value holds.
"""

import copy
import json
import math
import types
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.patches.transformers import settings as model_settings
from mm_fsdp_ops.training.storage.rank_state import digest

Group = dict[str, Any]
_RUNTIME_SETTINGS = "fused", "foreach", "capturable", "param_names"
"""An optimiser's settings that go with the device and the code. The script's always hold."""
_PROGRESS_KEYS = "last_epoch", "best", "num_bad_epochs", "cooldown_counter", "_last_lr", "_step_count"
"""What changes in a scheduler that follows a metric."""
_BUFFERS = "computed buffers"

_initial_groups: weakref.WeakKeyDictionary[Optimizer, list[Group]] = weakref.WeakKeyDictionary()
"""A loop may change a group, as when it sets the learning rate itself. So its first values are remembered."""


def remember_initial_groups(optimizers: Sequence[Optimizer]) -> None:
    """Call this before the first step, as a script calls `load_checkpoint`."""
    for optimizer in optimizers:
        _initial_groups.setdefault(optimizer, [as_json(group | {"params": None}) for group in optimizer.param_groups])


def settings_of(model: nn.Module, optimizers: Mapping[str, Optimizer], extra: Mapping[str, Any]) -> dict[str, Any]:
    """For the manifest. `optimizers` has those in `extra` too, each under the name that a message gives it."""
    found = model_settings.settings_of(model)
    found[_BUFFERS] = digest("".join(map(digest, model_settings.computed_buffers(model).values())).encode())
    schedulers = {f"extra[{name!r}]": value for name, value in extra.items() if isinstance(value, LRScheduler)}
    found |= {f"the class of {name}": type(value).__name__ for name, value in {**optimizers, **schedulers}.items()}
    for name, optimizer in optimizers.items():
        groups = _initial_groups.get(optimizer) or [optimizer.defaults] * len(optimizer.param_groups)
        for number, group in enumerate(groups):
            found[f"{name} as made, group {number}"] = group
    return as_json(found)


class Comparison:
    """Compares what a script has made with a checkpoint's `settings`. The formats before 3 have none."""

    def __init__(self, saved: Mapping[str, Any] | None, now: Mapping[str, Any], model: nn.Module) -> None:
        self._saved = saved or {}
        self.changes: list[str] = []
        # Another release of transformers or PEFT may add settings, so only those that both have count.
        for name in now:
            if name in self._saved and " as made, " not in name and name != _BUFFERS:
                self._report_if_changed(name, self._saved[name], now[name])
        if self._saved.get(_BUFFERS) != now[_BUFFERS] and (buffer := model_settings.first_wrong_buffer(model)):
            self.changes.append(
                f"the buffer {buffer} is not what the config gives. No checkpoint holds it, so to_empty has left it "
                "unfilled unless you set it yourself. load_model fills everything"
            )

    def _report_if_changed(self, name: str, saved: Any, now: Any) -> bool:
        is_changed = not _are_close(as_json(saved), as_json(now))
        if is_changed:
            self.changes.append(f"{name} was {saved!r}, and is {now!r} now")
        return is_changed

    def merge_groups(
        self, name: str, optimizer: Optimizer, saved_groups: Sequence[Group], extra: Mapping[str, Any]
    ) -> None:
        """Put the script's values into the saved groups, wherever they override the checkpoint's."""
        has_scheduler = any(getattr(value, "optimizer", None) is optimizer for value in extra.values())
        for number, (saved, group) in enumerate(zip(saved_groups, optimizer.param_groups, strict=False)):
            initial_saved = self._saved.get(f"{name} as made, group {number}")
            had_scheduler = "initial_lr" in saved
            if had_scheduler != ("initial_lr" in group) or (had_scheduler and not has_scheduler):
                was = "a scheduler" if had_scheduler else "no scheduler"
                now = "a scheduler" if has_scheduler else "no scheduler"
                self.changes.append(f"{name} had {was}, and has {now} in extra now")
                saved.pop("initial_lr", None)
                saved["lr"] = group["lr"]
            initial_now = _initial_groups[optimizer][number] if number < len(_initial_groups[optimizer]) else {}
            for key in group:
                if key == "params":
                    continue
                if key in _RUNTIME_SETTINGS or key not in saved:
                    saved[key] = group[key]
                    continue
                value = initial_now.get(key, as_json(group[key]))
                is_scheduled = key == "lr" and "initial_lr" in group
                if is_scheduled or _are_close(as_json(saved[key]), value):
                    continue
                if initial_saved is None and key == "lr":  # The loop may have set it, or the script may have changed.
                    warn_once(f"The checkpoint's learning rate is {saved[key]}. The script's, {value}, holds.")
                    saved[key] = group[key]
                elif self._report_if_changed(f"{key} of {name}", (initial_saved or {}).get(key, saved[key]), value):
                    saved[key] = group[key]

    def is_same_schedule(self, name: str, scheduler: LRScheduler, saved: Mapping[str, Any]) -> bool:
        """A schedule may be any function, so the script's is run up to the checkpoint's step, on a copy."""
        steps = steps_taken(saved)
        if steps is not None:
            scheduler = advance(_copy_with_dummy_optimizer(scheduler), steps)
        now = scheduler.state_dict()
        unshared = {key for key in saved.keys() ^ now.keys() if key != "verbose" and not key.startswith("_")}
        if unshared:
            self.changes.append(f"extra[{name!r}] is of another kind: only one of the two has {min(unshared)}")
            return False
        can_replay = steps is not None and steps_taken(now) == steps
        keys = [key for key in now if key in saved and not key.startswith("_")]
        if not can_replay:
            keys = [key for key in keys if key not in _PROGRESS_KEYS]
        changed = [self._report_if_changed(f"{key} of extra[{name!r}]", saved[key], now[key]) for key in keys]
        if can_replay and "_last_lr" in saved:
            rate = f"the learning rate that extra[{name!r}] gives at its step {steps}"
            changed.append(self._report_if_changed(rate, saved["_last_lr"], now["_last_lr"]))
        return not any(changed)


def steps_taken(state: Mapping[str, Any]) -> int | None:
    """None if the scheduler cannot be replayed, because it follows a metric or steps by fractions of an epoch."""
    steps = state.get("last_epoch", state.get("_schedulers", [{}])[0].get("last_epoch"))
    return steps if isinstance(steps, int) and "num_bad_epochs" not in state else None


def advance(scheduler: LRScheduler, steps: int) -> LRScheduler:
    """Step a scheduler until it has taken `steps` steps, if it can be replayed."""
    taken = steps_taken(scheduler.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that the optimiser has not stepped.
        for _ in range(steps if taken is None else taken, steps):
            scheduler.step()
    return scheduler


def _copy_with_dummy_optimizer(scheduler: LRScheduler) -> LRScheduler:
    optimizer = scheduler.optimizer
    groups = [copy.deepcopy(group | {"params": None}) for group in optimizer.param_groups]
    stand_in = types.SimpleNamespace(param_groups=groups, defaults=optimizer.defaults, step=None)
    return copy.deepcopy(scheduler, {id(optimizer): stand_in})


def as_json(value: Any) -> Any:
    """An object gives the name of its class, since its repr may hold an address."""

    def convert(item: Any) -> Any:
        if isinstance(item, set):
            return sorted(item, key=str)
        return item.tolist() if isinstance(item, Tensor) else type(item).__name__

    return json.loads(json.dumps(value, default=convert, skipkeys=True))


def _are_close(a: Any, b: Any) -> bool:
    """For JSON values. A replayed schedule may round differently on another machine."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_are_close, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-6) or (math.isnan(a) and math.isnan(b))
    return a == b
