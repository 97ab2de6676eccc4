"""The folders `step-N` of a run: which of them are checkpoints, what their manifests say, and deleting old ones."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.training.storage import folders, rank_state, tensor_files

FORMAT = 3
MANIFEST = "checkpoint.json"
MOVE_IT = "Move it away to resume from the one before."
NAME = r"step-(?:0|[1-9][0-9]*)"
_FIELDS = {1: {"job"}, 2: {"replicas", "sharded", "per_rank"}, 3: {"replicas", "sharded", "per_rank", "settings"}}
"""What a manifest of each format has, beside `format`, `step` and `files`."""


def folder_of(run: Path, step: int) -> Path:
    return run / f"step-{step}"


def steps_in(run: Path) -> list[int]:
    """The saved steps, in order. A damaged checkpoint counts, so that it is reported. A user's folder does not."""
    try:
        names = os.listdir(run)
    except FileNotFoundError:
        return []
    except OSError as error:
        reason = folders.reason_of(error)
        raise InputError(f"Cannot read {run}: {reason}. Choose another folder for checkpoints.") from error
    markers = MANIFEST, tensor_files.INDEX, rank_state.file_name(0)
    return sorted(
        int(name.removeprefix("step-"))
        for name in names
        if re.fullmatch(NAME, name) and any((run / name / marker).exists() for marker in markers)
    )


def manifest_of(run: Path, step: int) -> dict[str, Any]:
    folder = folder_of(run, step)
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        fields = _FIELDS.get(manifest["format"])
        if fields is None:
            raise InputError(f"{folder} has format {manifest['format']}, not {FORMAT}. Use a newer mm_fsdp_ops.")
        if manifest["step"] != step or tensor_files.INDEX not in manifest["files"] or not manifest.keys() >= fields:
            raise ValueError("it is incomplete, or of another step")
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"The checkpoint {folder} is corrupt: cannot read {MANIFEST} ({error}). {MOVE_IT}") from error
    return {"sharded": [], "settings": None} | manifest


def delete_all_but(keep: int, run: Path, newest: int) -> None:
    """Only checkpoints up to `newest` with a sound manifest count, and only the files that it lists are deleted."""
    files_of = {}
    for step in steps_in(run):
        with suppress(InputError):
            if step <= newest and not folder_of(run, step).is_symlink():
                files_of[folder_of(run, step)] = manifest_of(run, step)["files"]
    for folder in list(files_of)[:-keep]:
        names = set(os.listdir(folder)) - {MANIFEST}
        if names <= files_of[folder].keys():
            folders.remove(folder, folder.name)
        else:  # The user has put something there, such as an export. After a kill, the manifest still lists the rest.
            for name in *(names & files_of[folder].keys()), MANIFEST:
                (folder / name).unlink()
