"""Checkpoints through torch.distributed.checkpoint. They load on any world size, and on any U x R.

A checkpoint is written under a temporary name and renamed when it is whole, so a kill leaves the last one as it was.
Every rank must see the folder.
"""

import json
import os
import re
import shutil
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from outputs import on_every_rank, on_first_rank, reason_of, removed_on_failure, writing
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from mm_fsdp_ops import InputError

FORMAT = 1
MANIFEST = "checkpoint.json"


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any) -> Any:
        """An error loses its cause on the way to the other ranks, so name that here."""
        try:
            return super().write_data(*args)
        except RuntimeError as error:
            raise OSError(reason_of(error)) from error


def save(folder: Path, step: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer, job: dict) -> None:
    """`job` has the settings that a resumed run must share."""
    partial, final, state = folder / f"step-{step}.partial", folder / f"step-{step}", _state(model, optimizer)
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch 2.7 warns about its own writer.

    def commit() -> None:
        with (partial / MANIFEST).open("w", encoding="utf-8") as file:
            json.dump({"format": FORMAT, "step": step, "job": job, "files": files}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(final)

    with writing(final, "--checkpoints"), removed_on_failure(partial):
        on_first_rank(lambda: [shutil.rmtree(stale) for stale in folder.glob("step-*.partial")])
        try:
            dcp.save(state, checkpoint_id=partial, storage_writer=_Writer(partial))
        except dcp.CheckpointException as error:  # Every rank gets it.
            cause, _ = next(iter(error.failures.values()))
            raise OSError(reason_of(cause)) from error
        files = _checksums(partial, on_first_rank(lambda: sorted(path.name for path in partial.iterdir())))
        on_first_rank(commit)


def resume(folder: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer, job: dict) -> int:
    """Load the newest checkpoint, and return the number of steps done. With none, return 0."""
    newest = on_first_rank(lambda: _newest(folder))
    if newest is None:
        return 0
    remedy = "Move it away to resume from the one before."
    try:
        manifest = json.loads((newest / MANIFEST).read_bytes())
        version, step, saved, files = manifest["format"], manifest["step"], manifest["job"], manifest["files"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"The checkpoint {newest} is corrupt: cannot read {MANIFEST} ({error}). {remedy}") from error
    if version != FORMAT:
        raise InputError(f"The checkpoint {newest} has format {version}, not {FORMAT}. Use a newer mm_fsdp_ops.")
    if changed := [f"{name}={saved[name]}" for name in saved if saved[name] != job.get(name)]:
        raise InputError(f"{newest} belongs to a run with {changed[0]}. Use its settings and data, or another folder.")
    if damaged := [name for name, checksum in _checksums(newest, list(files)).items() if checksum != files[name]]:
        raise InputError(f"The checkpoint {newest} is corrupt: {damaged[0]} is missing or altered. {remedy}")
    state = _state(model, optimizer)
    dcp.load({"model": state["model"]}, checkpoint_id=newest)
    # A weight that has had no gradient yet, such as an unused tower's, has no saved moments. It starts afresh.
    for moments in state["optimizer"]["state"].values():
        moments["step"].zero_()
    partly = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"optimizer": state["optimizer"]}, checkpoint_id=newest, planner=partly)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return step


def _newest(folder: Path) -> Path | None:
    with writing(folder, "--checkpoints"):
        folder.mkdir(parents=True, exist_ok=True)
    steps = {int(match[1]): path for path in folder.iterdir() if (match := re.fullmatch(r"step-(\d+)", path.name))}
    return steps[max(steps)] if steps else None


def _state(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def _checksums(folder: Path, names: list[str]) -> dict[str, int | None]:
    """torch.distributed.checkpoint keeps none, and loads altered bytes in silence. The ranks share the reading."""

    def crc(path: Path) -> int | None:
        if not path.is_file():
            return None
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(2**24):
                checksum = zlib.crc32(block, checksum)
        return checksum

    mine = names[dist.get_rank() :: dist.get_world_size()]
    parts = on_every_rank(lambda: {name: crc(folder / name) for name in mine})
    return {name: checksum for part in parts for name, checksum in part.items()}
