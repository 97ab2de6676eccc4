"""Finds the settings that a script has changed since a checkpoint was saved.

An optimiser's and a scheduler's saved state holds their settings too. Loading it would undo the script's change in
silence, or mix the two. So a change is refused, unless the caller accepts it, and then the script's value holds.
"""

from __future__ import annotations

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
_OF_THIS_RUN = "fused", "foreach", "capturable", "param_names"
"""An optimiser's settings that go with the device and the code. The script's always hold."""
_PROGRESS = "last_epoch", "best", "num_bad_epochs", "cooldown_counter", "_last_lr", "_step_count"
"""What changes in a scheduler that follows a metric."""
_BUFFERS = "computed buffers"

_as_made: weakref.WeakKeyDictionary[Optimizer, list[Group]] = weakref.WeakKeyDictionary()
"""A loop may change a group, as when it sets the learning rate itself. So its first values are remembered."""


def remember(optimizers: Sequence[Optimizer]) -> None:
    """Call this before the first step, as a script calls `load_checkpoint`."""
    for optimizer in optimizers:
        _as_made.setdefault(optimizer, [_plain(group | {"params": None}) for group in optimizer.param_groups])


def settings_of(model: nn.Module, optimizers: Mapping[str, Optimizer], extra: Mapping[str, Any]) -> dict[str, Any]:
    """For the manifest. `optimizers` has those in `extra` too, each under the name that a message gives it."""
    found = model_settings.settings_of(model)
    found[_BUFFERS] = digest("".join(map(digest, model_settings.computed_buffers(model).values())).encode())
    schedulers = {f"extra[{name!r}]": x for name, x in extra.items() if isinstance(x, LRScheduler)}
    found |= {f"the class of {name}": type(x).__name__ for name, x in {**optimizers, **schedulers}.items()}
    for name, optimizer in optimizers.items():
        for number, group in enumerate(_as_made.get(optimizer) or [optimizer.defaults] * len(optimizer.param_groups)):
            found[f"{name} as made, group {number}"] = group
    return _plain(found)


class Changes:
    """Compares what a script has made with a checkpoint's `settings`. The formats before 3 have none."""

    def __init__(self, saved: Mapping[str, Any] | None, now: Mapping[str, Any], model: nn.Module) -> None:
        self._saved = saved or {}
        self.found: list[str] = []
        # Another release of transformers or PEFT may add settings, so only those that both have count.
        for name in (name for name in now if name in self._saved and " as made, " not in name and name != _BUFFERS):
            self._compare(name, self._saved[name], now[name])
        if self._saved.get(_BUFFERS) != now[_BUFFERS] and (buffer := model_settings.first_wrong_buffer(model)):
            self.found.append(
                f"the buffer {buffer} is not what the config gives. No checkpoint holds it, so to_empty has left it "
                "unfilled unless you set it yourself. load_model fills everything"
            )

    def _compare(self, name: str, saved: Any, now: Any) -> bool:
        if is_changed := not _same(_plain(saved), _plain(now)):
            self.found.append(f"{name} was {saved!r}, and is {now!r} now")
        return is_changed

    def merge_groups(
        self, name: str, optimizer: Optimizer, saved_groups: Sequence[Group], extra: Mapping[str, Any]
    ) -> None:
        """Put the script's values into the saved groups, wherever they are to hold."""
        has_scheduler = any(getattr(x, "optimizer", None) is optimizer for x in extra.values())
        for number, (saved, group) in enumerate(zip(saved_groups, optimizer.param_groups, strict=False)):
            as_made = self._saved.get(f"{name} as made, group {number}")
            if ("initial_lr" in saved) != ("initial_lr" in group) or ("initial_lr" in saved and not has_scheduler):
                was, now = ("a scheduler" if x else "no scheduler" for x in ("initial_lr" in saved, has_scheduler))
                self.found.append(f"{name} had {was}, and has {now} in extra now")
                saved.pop("initial_lr", None)
                saved["lr"] = group["lr"]
            now_as_made = _as_made[optimizer][number] if number < len(_as_made[optimizer]) else {}
            for key in (key for key in group if key != "params"):
                if key in _OF_THIS_RUN or key not in saved:
                    saved[key] = group[key]
                elif key == "lr" and "initial_lr" in group:
                    continue  # The scheduler decides it.
                elif not _same(_plain(saved[key]), value := now_as_made.get(key, _plain(group[key]))):
                    if as_made is None and key == "lr":  # The loop may have set it, or the script may have changed.
                        warn_once(f"The checkpoint's learning rate is {saved[key]}. The script's, {value}, holds.")
                        saved[key] = group[key]
                    elif self._compare(f"{key} of {name}", (as_made or {}).get(key, saved[key]), value):
                        saved[key] = group[key]

    def is_same_schedule(self, name: str, scheduler: LRScheduler, saved: Mapping[str, Any]) -> bool:
        """A schedule may be any function, so the script's is run up to the checkpoint's step, on a copy."""
        steps = steps_of(saved)
        now = advanced(_detached(scheduler), steps).state_dict() if steps is not None else scheduler.state_dict()
        if odd := (saved.keys() ^ now.keys()) - {"verbose"} - {key for key in {*saved, *now} if key.startswith("_")}:
            self.found.append(f"extra[{name!r}] is of another kind: only one of the two has {min(odd)}")
            return False
        can_replay = steps is not None and steps_of(now) == steps
        keys = [key for key in now if key in saved and not key.startswith("_") and (can_replay or key not in _PROGRESS)]
        changed = [self._compare(f"{key} of extra[{name!r}]", saved[key], now[key]) for key in keys]
        if can_replay and "_last_lr" in saved:
            rate = f"the learning rate that extra[{name!r}] gives at its step {steps}"
            changed.append(self._compare(rate, saved["_last_lr"], now["_last_lr"]))
        return not any(changed)


def steps_of(state: Mapping[str, Any]) -> int | None:
    """How often a scheduler has stepped. None if it cannot be run again, because it follows a metric or fractions."""
    steps = state.get("last_epoch", state.get("_schedulers", [{}])[0].get("last_epoch"))
    return steps if isinstance(steps, int) and "num_bad_epochs" not in state else None


def advanced(scheduler: LRScheduler, steps: int) -> LRScheduler:
    """Step a scheduler until it has stepped so often, if it can be run again."""
    taken = steps_of(scheduler.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that the optimiser has not stepped.
        for _ in range(steps if taken is None else taken, steps):
            scheduler.step()
    return scheduler


def _detached(scheduler: LRScheduler) -> LRScheduler:
    """A copy that sets the learning rates of a stand-in."""
    optimizer = scheduler.optimizer
    groups = [copy.deepcopy(group | {"params": None}) for group in optimizer.param_groups]
    stand_in = types.SimpleNamespace(param_groups=groups, defaults=optimizer.defaults, step=None)
    return copy.deepcopy(scheduler, {id(optimizer): stand_in})


def _plain(value: Any) -> Any:
    """As it comes back from JSON."""

    def convert(x: Any) -> Any:
        if isinstance(x, set):
            return sorted(x, key=str)
        return x.tolist() if isinstance(x, Tensor) else type(x).__name__

    return json.loads(json.dumps(value, default=convert, skipkeys=True))


def _same(a: Any, b: Any) -> bool:
    """For plain values. A schedule that is run again may round otherwise on another machine."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-6) or (math.isnan(a) and math.isnan(b))
    return a == b
