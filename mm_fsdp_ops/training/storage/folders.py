"""Folders that several ranks write, and that are whole or absent."""

import errno
import fcntl
import hashlib
import heapq
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mm_fsdp_ops.core.errors import InputError, MMError
from mm_fsdp_ops.distributed.agreement import on_every_rank

Group = dist.ProcessGroup | None
"""A background thread passes a group of its own. The default serves the main thread."""
PARTIAL = ".partial"


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def on_first_rank(work: Callable[[], Any], group: Group = None) -> Any:
    """Rank 0 does the work, and all get its result or its error."""
    return on_every_rank(work if own_rank() == 0 else lambda: None, group)[0]


def reason_of(error: BaseException) -> str:
    """torch.save hides the system's error behind one of its own."""
    if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError):
        error = error.__context__
    return getattr(error, "strerror", None) or str(error)


@contextmanager
def written_whole(folder: Path, group: Group = None, suffix: str = PARTIAL) -> Iterator[Path]:
    """Yields a new folder that takes the name of `folder` at the end. A failure inside must raise on all ranks.

    Each call has a folder of its own. So if two jobs write to one name, one gets it whole, and the other raises.
    """
    target = Path(os.path.realpath(folder))
    scratch = target.with_name(on_first_rank(lambda: _scratch_name(target.name, suffix), group))
    descriptors: list[int] = []

    def start() -> None:
        remove_abandoned(target.parent, re.escape(target.name), suffix)
        scratch.mkdir(parents=True)
        descriptors.append(os.open(scratch, os.O_RDONLY))
        _try_lock(descriptors[0])

    def commit() -> None:
        # Where locks do not reach other nodes, a job there may have removed the folder, and a rank made it anew.
        if not os.path.samestat(os.fstat(descriptors[0]), scratch.stat()):
            raise OSError(errno.ENOTEMPTY, "")
        for path in *scratch.rglob("*"), scratch:
            sync(path)
        scratch.rename(target)
        sync(target.parent)

    try:
        on_first_rank(start, group)
        yield scratch
        on_first_rank(commit, group)
    except Exception as error:
        if own_rank() == 0:
            shutil.rmtree(scratch, ignore_errors=True)
        if isinstance(error, MMError):
            raise
        if getattr(error, "errno", None) in (errno.ENOTEMPTY, errno.EEXIST) and os.path.isdir(target.parent):
            raise InputError(f"Another job has written {folder} meanwhile. Give each job its own folder.") from error
        remedy = "Make sure that it can be written, has space and is this job's alone, or choose another folder."
        raise InputError(f"Cannot write {folder}: {reason_of(error)}. {remedy}") from error
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _scratch_name(name: str, suffix: str) -> str:
    return f"{name}.{uuid.uuid4().hex}{suffix}"


def _try_lock(descriptor: int) -> bool:
    """False if a live process holds the lock. A lock ends with its process."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some file systems have no locks.
    return True


def remove_abandoned(parent: Path, name_pattern: str, suffix: str = PARTIAL) -> None:
    """Remove what a killed `written_whole` or `remove` has left. No name that a user would choose is like theirs."""
    pattern = re.compile(rf"({name_pattern})\.[0-9a-f]{{32}}{re.escape(suffix)}")
    if not parent.is_dir():
        return
    for path in list(parent.iterdir()):
        if match := pattern.fullmatch(path.name):
            with suppress(FileNotFoundError), ExitStack() as stack:
                descriptor = os.open(path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                if _try_lock(descriptor):
                    remove(path, match[1], suffix)


def remove(folder: Path, name: str, suffix: str = PARTIAL) -> None:
    """The folder is renamed first, so that a half-deleted one is never taken for complete."""
    shutil.rmtree(folder.rename(folder.with_name(_scratch_name(name, suffix))), ignore_errors=True)


def require_shared(folder: Path) -> None:
    """Raise unless every rank sees what rank 0 writes in `folder`."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    mark = folder / on_first_rank(lambda: _scratch_name("shared", ""))
    try:
        on_first_rank(lambda: mark.mkdir(parents=True))
        seen = on_every_rank(mark.is_dir)
        on_first_rank(mark.rmdir)
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {reason_of(error)}. Choose another folder.") from error
    if not all(seen):
        raise InputError(
            f"Rank {seen.index(False)} does not see what rank 0 writes in {folder}, so a checkpoint there could not be "
            "loaded. Choose a folder on a disk that all nodes share, by a path that is the same for all ranks."
        )


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_identity(path: str | Path) -> tuple[int, ...]:
    """The same for one file on every node that mounts it, which its device number is not. No copy keeps the ctime."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def checksums(folder: Path, names: list[str], group: Group = None) -> list[tuple[str, int | None]]:
    """Each file's CRC-32, or None if it is missing. If ranks see different copies of a file, each copy is listed.

    The ranks that see the same files share the reading.
    """

    def look() -> str:
        paths = [folder / name for name in names]
        sizes.extend(path.stat().st_size if path.is_file() else 0 for path in paths)
        identities = [file_identity(path) if path.is_file() else None for path in paths]
        return hashlib.sha256(repr(identities).encode()).hexdigest()

    sizes: list[int] = []
    views = on_every_rank(look, group)
    loads = [(0, rank) for rank, view in enumerate(views) if view == views[own_rank()]]
    mine = []
    for size, name in sorted(zip(sizes, names, strict=True), reverse=True):  # The largest goes to the least busy.
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + size, rank))
        if rank == own_rank():
            mine.append(name)
    of_ranks = on_every_rank(lambda: [(name, _crc(folder / name)) for name in mine], group)
    return [pair for pairs in of_ranks for pair in pairs]


def _crc(path: Path) -> int | None:
    if not path.is_file():
        return None
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum
