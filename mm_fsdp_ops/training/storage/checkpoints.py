"""Checkpoints that are whole or absent, checksummed, and load on any mesh."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.distributed import fsdp_state
from mm_fsdp_ops.distributed.agreement import of_every_rank, on_every_rank
from mm_fsdp_ops.training.storage import background as threads
from mm_fsdp_ops.training.storage import changes, folders, model_state, rank_state, steps, tensor_files
from mm_fsdp_ops.training.storage.folders import Group, on_first_rank, own_rank


def save_checkpoint(
    folder: str | os.PathLike[str],
    step: int,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    extra: Mapping[str, Any] | None = None,
    keep: int | None = None,
    background: bool = False,
) -> threads.Saving:
    """Save the weights, the optimiser and each rank's random state as `folder/step-N`. Every rank calls this.

    The checkpoint is written under a temporary name and renamed when complete, so a crash leaves earlier ones intact.

    Args:
        folder: The run's folder, on a disk that all ranks share.
        step: The number of steps done. It must be higher than that of any checkpoint in the folder.
        model: The model, sharded or not.
        optimizer: The model's optimiser, or a list of optimisers, such as Muon and AdamW.
        extra: Further objects with `state_dict` and `load_state_dict`, by name, such as a scheduler and a sampler.
        keep: How many of the newest checkpoints to keep once this one is complete. The default keeps all.
        background: Return once the state has been copied to host memory, and write it in a thread.

    Returns:
        A handle whose `wait()` returns when the checkpoint is complete, or raises the write's error. The next save or
        load waits too, and so does `destroy_parallel_state`.

    Raises:
        InputError: On every rank, if an argument is wrong, a weight or the optimiser's state is not finite, or the
            folder is not shared, cannot be written, or has this step or a later one. Nothing is saved or deleted.
        UnsupportedError: On every rank, if an optimiser has state that a load would not restore.
    """
    threads.wait()
    fsdp_state.reshard(model)
    run, objects = Path(folder), extra or {}
    state: dict[str, Any] = {}
    own: dict[str, bytes] = {}

    def collect() -> tuple[int, int]:
        if type(step) is not int or step < 0:
            raise InputError(f"step is {step!r}. Pass the number of steps done, as an int.")
        if keep is not None and (type(keep) is not int or keep < 1):
            raise InputError(f"keep is {keep!r}. Pass None, or a positive number of checkpoints.")
        state.update(model_state.state_of(model, _checked_optimizers(optimizer, objects)))
        state["extra"], trained = {}, {}
        for name, owner in objects.items():
            owner_state = owner.state_dict()
            own[name] = rank_state.serialise(f"extra[{name!r}]", owner_state)
            if sharded := rank_state.sharded_in(owner_state):
                state["extra"][name] = sharded
            if isinstance(owner, nn.Module | Optimizer):
                trained[name] = owner_state
        model_state.require_finite(state | {"extra": state["extra"] | trained}, model)
        return step, rank_state.replica()

    all_steps, replicas = zip(*on_every_rank(collect), strict=True)
    if len(set(all_steps)) > 1:
        raise InputError(
            f"The ranks pass different steps, {min(all_steps)} and {max(all_steps)}. Pass the same on all."
        )
    if moments := rank_state.differing_names(model_state.unsharded_moments(state)):
        raise UnsupportedError(
            f"The optimiser's {moments[0]} is no DTensor and differs among the ranks, so only one rank's would be "
            "saved. Put that optimiser in extra, which keeps a state for each rank."
        )
    on_first_rank(partial(_require_free, run, step))
    folders.require_shared(run)

    # Each rank keeps a buffer that is its own, such as running statistics. Of the others, one copy is stored.
    buffers = {
        name: buffer for name, buffer in model.named_buffers() if name in state["model"] and type(buffer) is Tensor
    }
    own_buffers = {name: buffers[name] for name in rank_state.differing_names(buffers)}
    named = _named_optimizers(_checked_optimizers(optimizer, objects), objects)
    manifest = {
        "format": steps.FORMAT,
        "step": step,
        "replicas": replicas,
        "sharded": list(state["extra"]),
        "per_rank": rank_state.differing_names(own),
        "settings": changes.settings_of(model, named, objects),
    }
    if background:
        state = tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), state)
    work = partial(_write, run, manifest, state, rank_state.file_contents(own, own_buffers), keep)
    if background:
        return threads.Saving(work)
    work(None)
    return threads.Saving()


def _require_free(run: Path, step: int) -> None:
    newest = max(steps.steps_in(run), default=-1)
    if newest >= step:
        raise InputError(
            f"{run} has a checkpoint of step {newest} already, so one of step {step} would never be resumed. Call "
            "load_checkpoint first, save only after a new step, or choose another folder."
        )
    taken = steps.folder_of(run, step)
    if taken.exists():
        raise InputError(f"{taken} exists and is no checkpoint. Move it away, or make it after the save.")


def _write(run: Path, manifest: dict[str, Any], state: Any, own: bytes, keep: int | None, group: Group) -> None:
    def write_own() -> None:
        with (scratch / rank_state.file_name(own_rank())).open("wb") as file:
            file.write(own)
            file.flush()
            os.fsync(file.fileno())

    on_first_rank(lambda: folders.remove_abandoned(run, steps.NAME), group)
    with folders.written_whole(steps.folder_of(run, manifest["step"]), group) as scratch:
        tensor_files.write(state, scratch, group)
        on_every_rank(write_own, group)
        # torch.distributed.checkpoint keeps no checksums, and loads altered bytes in silence.
        names = on_first_rank(lambda: os.listdir(scratch), group)
        files = dict(sorted(folders.checksums(scratch, names, group), key=str))
        if missing := [name for name, checksum in files.items() if checksum is None]:
            raise OSError(f"a rank does not see {missing[0]}")
        text = json.dumps(manifest | {"files": files}, indent=1)
        on_first_rank(lambda: (scratch / steps.MANIFEST).write_text(text, encoding="utf-8"), group)
    if keep is not None:
        on_first_rank(lambda: steps.delete_all_but(keep, run, manifest["step"]), group)


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    extra: Mapping[str, Any] | None = None,
    accept_changes: bool = False,
) -> int:
    """Load the newest whole checkpoint in `folder`, which any number of ranks on any mesh may have saved.

    Every rank calls this, after making the optimiser and any scheduler. No code in the checkpoint is run.

    Args:
        folder: The folder that was passed to `save_checkpoint`. It need not exist.
        model: The model. Its weights must have the saved names and shapes.
        optimizer: An optimiser or a list of them, with the saved classes and parameter groups.
        extra: The objects to restore, under the names that they were saved with.
        accept_changes: Keep the script's settings where they differ from the checkpoint's: those of the optimiser, the
            scheduler, the model's config and its adapters. A changed schedule is advanced to the checkpoint's step.

    Returns:
        The checkpoint's step, or 0 if there is none.

    Raises:
        InputError: On every rank, before any weight has changed, if the checkpoint is damaged, is of another model or
            optimiser, has other settings, lacks one of `extra` or has a later release's format, or if the ranks see
            different checkpoints.
    """
    threads.wait()
    fsdp_state.reshard(model)
    run, objects = Path(folder), extra or {}
    optimizers = _checked_optimizers(optimizer, objects)
    named = _named_optimizers(optimizers, objects)
    changes.remember_initial_groups(list(named.values()))
    manifest = _newest_manifest(run)
    if manifest is None:
        return 0
    newest = steps.folder_of(run, manifest["step"])
    for name, checksum in folders.checksums(newest, list(manifest["files"])):
        if checksum is None or checksum != manifest["files"][name]:
            raise InputError(f"The checkpoint {newest} is corrupt: {name} is missing or altered. {steps.MOVE_IT}")

    own = _own_state(newest, manifest, objects)
    lacking = objects.keys() - own["extra"].keys()
    if accept_changes:
        lacking -= _schedulers(objects).keys()
    if lacking:
        raise InputError(f"{newest} has no state for extra[{min(lacking)!r}]. Leave that out, or use another folder.")
    if left_out := own["extra"].keys() - objects.keys():
        warn_once(f"The checkpoint has extra[{min(left_out)!r}]. It was not asked for, so it is not restored.")
    loader = model_state.StateLoader(tensor_files.StoredTensors(newest), model, optimizers)
    states = {name: own["extra"][name] for name in objects if name in own["extra"]}
    for name in states:
        if name in manifest["sharded"]:
            tensors = loader.sharded_extra(name, objects[name], states[name])
            states[name] = rank_state.with_sharded(states[name], tensors)

    comparison = changes.Comparison(manifest["settings"], changes.settings_of(model, named, objects), model)
    in_extra = [states[name]["param_groups"] for name, owner in objects.items() if isinstance(owner, Optimizer)]
    saved_groups = dict(zip(named.values(), [*loader.groups, *in_extra], strict=True))
    for name, each in named.items():
        comparison.merge_groups(name, each, saved_groups[each], objects)
    new_schedules = {
        name: scheduler
        for name, scheduler in _schedulers(objects).items()
        if name not in states or not comparison.is_same_schedule(name, scheduler, states[name])
    }
    if not accept_changes:
        on_every_rank(partial(_require_unchanged, newest, comparison.changes))

    for name, scheduler in new_schedules.items():
        taken = changes.steps_taken(states.pop(name)) if name in states else None
        changes.advance(scheduler, manifest["step"] if taken is None else taken)
        groups = saved_groups.get(scheduler.optimizer, ())
        for saved, group in zip(groups, scheduler.optimizer.param_groups, strict=False):
            saved["lr"] = group["lr"]
    on_every_rank(partial(_load_extra, objects, states))  # These may refuse, so they come before the weights.
    loader.load(own.get("buffers", {}))
    if own["random"]:
        rank_state.restore_random(own["random"])
    return manifest["step"]


def _newest_manifest(run: Path) -> dict[str, Any] | None:
    """Every rank looks for itself, since one that saw another disk would resume from another state."""

    def look() -> str | None:
        if found := steps.steps_in(run):
            manifest.update(steps.manifest_of(run, found[-1]))
            return f"step {found[-1]} ({rank_state.digest(json.dumps(manifest).encode())[:8]})"
        if (run / steps.MANIFEST).exists():
            raise InputError(f"{run} is one checkpoint. Pass the folder that holds it, whose newest is loaded.")
        return None

    manifest: dict[str, Any] = {}
    of_every_rank(None)  # Until it comes here, a rank may still be fetching the checkpoint.
    views = on_every_rank(look)
    for rank, view in enumerate(views):
        if view != views[0]:
            raise InputError(
                f"The newest checkpoint in {run} is {views[0] or 'none'} on rank 0, but {view or 'none'} on rank "
                f"{rank}. Choose a folder that all nodes share, or copy the checkpoint to every node."
            )
    return manifest or None


def _require_unchanged(folder: Path, found: list[str]) -> None:
    if found:
        raise InputError(
            f"The script differs from the one that saved {folder}: {'; '.join(list(dict.fromkeys(found))[:5])}. Change "
            "it back, or pass accept_changes=True to go on with the script's settings."
        )


def _load_extra(objects: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        objects[name].load_state_dict(state)


def _own_state(folder: Path, manifest: dict[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """On another mesh, the ranks of a replica all take the state of one saved rank, so that they draw alike."""
    if manifest["format"] == 1:
        return {"random": None, "extra": {"job": manifest["job"]}}
    saved, replicas = manifest["replicas"], on_every_rank(rank_state.replica)
    if saved == replicas:
        return rank_state.read(folder, own_rank())
    if differing := extra.keys() & manifest["per_rank"]:
        raise InputError(
            f"In {folder}, extra[{min(differing)!r}] differs among the ranks, so it needs the same mesh. Leave it out, "
            "or save a state that is the same on all ranks, as a PackingSampler's is."
        )
    saved_replica = replicas[own_rank()] % len(set(saved))
    return rank_state.read(folder, saved.index(saved_replica))


def _checked_optimizers(optimizer: Optimizer | Sequence[Optimizer], extra: Mapping[str, Any]) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise InputError(f"optimizer is a {type(each).__name__}. Pass a torch.optim.Optimizer, or a list of them.")
    for name, owner in extra.items():
        if not (isinstance(name, str) and hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")):
            raise InputError(
                f"extra[{name!r}] is a {type(owner).__name__}. Pass objects with state_dict and load_state_dict."
            )
    return optimizers  # type: ignore[return-value]


def _named_optimizers(optimizers: Sequence[Optimizer], extra: Mapping[str, Any]) -> dict[str, Optimizer]:
    """All the job's optimisers, those in `extra` last, as a message names them."""
    named = {
        f"optimizer[{number}]" if number else "the optimiser": optimizer for number, optimizer in enumerate(optimizers)
    }
    return named | {f"extra[{name!r}]": owner for name, owner in extra.items() if isinstance(owner, Optimizer)}


def _schedulers(extra: Mapping[str, Any]) -> dict[str, LRScheduler]:
    return {name: owner for name, owner in extra.items() if isinstance(owner, LRScheduler)}
