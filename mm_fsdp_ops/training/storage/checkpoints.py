"""Checkpoints that are whole or absent, checksummed, and load on any mesh. docs/large-jobs.md has the formats."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.training.storage import background as threads
from mm_fsdp_ops.training.storage import model_state, rank_state
from mm_fsdp_ops.training.storage.folders import PARTIAL, Ranks, checksums, reason_of, written_whole

FORMAT = 2
MANIFEST = "checkpoint.json"
_MOVE_IT = "Move it away to resume from the one before."


def save_checkpoint(
    folder: str | os.PathLike[str],
    step: int,
    model: nn.Module,
    optimizer: Optimizer,
    *,
    extra: Mapping[str, Any] | None = None,
    keep: int | None = None,
    background: bool = False,
) -> threads.Saving:
    """Save the weights, the optimiser and each rank's random state as `folder/step-N`. Every rank calls this.

    It is written under another name and renamed when whole, so a kill leaves the earlier ones as they were.

    Args:
        folder: Every rank must see it.
        step: The number of steps done. It must be higher than that of any checkpoint in the folder.
        model: Sharded or not.
        optimizer: The model's.
        extra: Further objects with `state_dict` and `load_state_dict`, by name, such as a scheduler and a sampler.
        keep: Once this one is whole, delete all but the newest so many. The default deletes none.
        background: Return once the state has been copied to host memory, and write it in a thread.

    Returns:
        A handle whose `wait()` returns when the checkpoint is whole, or raises. The next save or load waits too, and so
        does `destroy_parallel_state`.

    Raises:
        InputError: On every rank, if an argument is wrong, the folder has this step or a later one, or it cannot be
            written. Nothing of the new checkpoint is left, and no other is deleted.
    """
    threads.wait()
    folder, ranks = Path(folder), Ranks.of_job()

    def gather() -> tuple[Any, ...]:
        _check_numbers(step, keep)
        states.update({name: x.state_dict() for name, x in _checked(optimizer, extra).items()})
        own.update({name: rank_state.frozen(name, x) for name, x in states.items()})
        return step, *rank_state.summary(own)

    states: dict[str, Any] = {}
    own: dict[str, bytes] = {}
    steps, replicas, digests = zip(*ranks.each(gather), strict=True)
    if len(set(steps)) > 1:
        raise InputError(f"The ranks pass different steps, {min(steps)} and {max(steps)}. Pass the same on all.")
    if (newest := max(ranks.first(lambda: _steps_in(folder)), default=-1)) >= step:
        raise InputError(
            f"{folder} has a checkpoint of step {newest} already, so one of step {step} would never be resumed. Call "
            "load_checkpoint first, or choose another folder."
        )
    state = model_state.state_of(model, optimizer)
    if not optimizer.state:
        state["optimizer"]["state"] = {}
    state["extra"] = {name: tensors for name, x in states.items() if (tensors := rank_state.sharded_in(x))}
    manifest = {"format": FORMAT, "step": step, "replicas": replicas, "sharded": list(state["extra"])}
    manifest["per_rank"] = [name for name in own if len({x.get(name) for x in digests}) > 1]
    if background:
        state = tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), state)
    work = partial(_write, folder, manifest, state, rank_state.packed(own), keep)
    if not background:
        work(ranks)
    return threads.Saving(work if background else None)


def _write(folder: Path, manifest: dict[str, Any], state: Any, own: bytes, keep: int | None, ranks: Ranks) -> None:
    def write_own() -> None:
        if not scratch.is_dir():
            raise InputError(f"Rank {ranks.rank} does not see {scratch}. Choose a folder that all nodes share.")
        with (scratch / rank_state.file_name(ranks.rank)).open("wb") as file:
            file.write(own)
            file.flush()
            os.fsync(file.fileno())

    ranks.first(lambda: _tidy(folder, None))
    with written_whole(folder / f"step-{manifest['step']}", ranks) as scratch:
        model_state.write(state, scratch, ranks)
        ranks.each(write_own)
        # torch.distributed.checkpoint keeps no checksums, and loads altered bytes in silence.
        files = checksums(scratch, ranks.first(lambda: sorted(x.name for x in scratch.iterdir())), ranks)
        text = json.dumps(manifest | {"files": files}, indent=1)
        ranks.first(lambda: (scratch / MANIFEST).write_text(text, encoding="utf-8"))
    ranks.first(lambda: _tidy(folder, keep))


def _tidy(folder: Path, keep: int | None) -> None:
    """An old checkpoint loses its name before its files, so that half of it is never taken for a whole."""
    for step in sorted(_steps_in(folder))[:-keep] if keep else ():
        if (folder / f"step-{step}" / MANIFEST).is_file():
            (folder / f"step-{step}").rename(folder / f"step-{step}{PARTIAL}")
    for stale in folder.glob(f"step-[0-9]*{PARTIAL}"):
        shutil.rmtree(stale, ignore_errors=True)


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer, *, extra: Mapping[str, Any] | None = None
) -> int:
    """Load the newest whole checkpoint in `folder`, which any number of ranks on any mesh may have saved.

    Every rank calls this. Load only checkpoints that you trust, since torch keeps its index as a pickle.

    Args:
        folder: As for `save_checkpoint`. It need not exist.
        model: Its weights must have the names and shapes of those that were saved.
        optimizer: Of the same kind and groups as the saved one, whose rates and other settings it gets.
        extra: The objects to restore, under the names that they were saved with.

    Returns:
        The checkpoint's step, or 0 if there is none.

    Raises:
        InputError: On every rank, before any weight has changed, if the checkpoint is damaged, is of another model or
            optimiser, lacks one of `extra`, or has a later release's format.
    """
    threads.wait()
    folder, ranks, extra = Path(folder), Ranks.of_job(), _checked(optimizer, extra)
    if not (steps := ranks.first(lambda: _steps_in(folder))):
        if ranks.first((folder / MANIFEST).exists):
            raise InputError(f"{folder} is one checkpoint. Pass the folder that holds it, whose newest is loaded.")
        return 0
    newest = folder / f"step-{max(steps)}"
    manifest = ranks.first(lambda: _manifest_of(newest, max(steps)))
    files = manifest["files"]
    if damaged := [name for name, x in checksums(newest, list(files), ranks).items() if x is None or x != files[name]]:
        raise InputError(f"The checkpoint {newest} is corrupt: {damaged[0]} is missing or altered. {_MOVE_IT}")
    own = _own_state(newest, manifest, extra, ranks)
    if lacking := extra.keys() - own["extra"].keys():
        raise InputError(f"{newest} has no state for extra[{min(lacking)!r}]. Leave that out, or use another folder.")
    restoration = model_state.Restoration(newest, model, optimizer, ranks)
    sharded = {name: rank_state.sharded_in(x.state_dict()) for name, x in extra.items() if name in manifest["sharded"]}
    restoration.read_extra(sharded)
    states = {name: rank_state.with_sharded(own["extra"][name], sharded.get(name, {})) for name in extra}
    ranks.each(partial(_restore, extra, states))  # These may refuse, so they come before the weights.
    restoration.run()
    if own["random"]:
        rank_state.restore_random(own["random"])
    return max(steps)


def _restore(objects: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name, x in objects.items():
        x.load_state_dict(states[name])


def _manifest_of(folder: Path, step: int) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] not in (1, FORMAT):
            raise InputError(f"{folder} has format {manifest['format']}, not {FORMAT}. Use a newer mm_fsdp_ops.")
        needed = ("job",) if manifest["format"] == 1 else ("replicas", "sharded", "per_rank")
        if manifest["step"] != step or ".metadata" not in manifest["files"] or not manifest.keys() >= {*needed}:
            raise ValueError("it is incomplete, or of another step")
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"The checkpoint {folder} is corrupt: cannot read {MANIFEST} ({error}). {_MOVE_IT}") from error
    return {"sharded": []} | manifest


def _own_state(folder: Path, manifest: dict[str, Any], extra: Mapping[str, Any], ranks: Ranks) -> dict[str, Any]:
    """On another mesh, the ranks of a replica all take the state of one saved rank, so that they draw alike."""
    if manifest["format"] == 1:
        return {"random": None, "extra": {"job": manifest["job"]}}
    saved, replicas = manifest["replicas"], ranks.each(lambda: rank_state.summary({})[0])
    if saved == replicas:
        return rank_state.read(folder, ranks.rank)
    if differing := extra.keys() & manifest["per_rank"]:
        raise InputError(
            f"In {folder}, extra[{min(differing)!r}] differs among the ranks, so it needs the same mesh. Leave it out, "
            "or save a state that is the same on all ranks, as a PackingSampler's is."
        )
    return rank_state.read(folder, saved.index(replicas[ranks.rank] % len(set(saved))))


def _steps_in(folder: Path) -> list[int]:
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {reason_of(error)}. Choose another folder for checkpoints.") from error
    return [int(match[1]) for name in names if (match := re.fullmatch(r"step-(0|[1-9][0-9]*)", name))]


def _check_numbers(step: int, keep: int | None) -> None:
    if type(step) is not int or step < 0:
        raise InputError(f"step is {step!r}. Pass the number of steps done, as an int.")
    if keep is not None and (type(keep) is not int or keep < 1):
        raise InputError(f"keep is {keep!r}. Pass None, or a positive number of checkpoints.")


def _checked(optimizer: Optimizer, extra: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer is a {type(optimizer).__name__}. Pass the model's torch.optim.Optimizer.")
    for name, x in (extra or {}).items():
        if not (isinstance(name, str) and hasattr(x, "state_dict") and hasattr(x, "load_state_dict")):
            raise InputError(
                f"extra[{name!r}] is a {type(x).__name__}. Map names to objects with state_dict and load_state_dict."
            )
    return extra or {}
