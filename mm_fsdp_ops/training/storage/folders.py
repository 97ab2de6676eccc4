"""Folders that several ranks write, and that are whole or absent."""

from __future__ import annotations

import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from mm_fsdp_ops.core.errors import InputError, MMError
from mm_fsdp_ops.distributed import host_group
from mm_fsdp_ops.distributed import state as parallel

T = TypeVar("T")
PARTIAL = ".partial"


class Ranks:
    """The ranks of a group, or one plain process. If their work fails on one, it raises on all, and none waits."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    @classmethod
    def of_job(cls) -> Ranks:
        """They talk over gloo if it connects them, and else over the devices. Every rank calls this."""
        try:
            return cls(host_group.get())
        except InputError:
            return cls(parallel.current.world_group if parallel.current else None)

    def each(self, work: Callable[[], T]) -> list[T]:
        if self.size == 1:
            return [work()]
        results: list[Any] = [None] * self.size
        try:
            mine: Any = work()
        except Exception as error:  # On a full disk, torch, safetensors and tokenizers each raise a type of their own.
            mine = error if isinstance(error, MMError) else OSError(reason_of(error))
        dist.all_gather_object(results, mine, self.group)
        if failure := next((x for x in results if isinstance(x, Exception)), None):
            raise failure
        return results

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        return self.each(work if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]


def reason_of(error: BaseException) -> str:
    """torch.save hides the system's error behind one of its own."""
    cause = error.__context__ if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError) else error
    return getattr(cause, "strerror", None) or str(cause)


@contextmanager
def written_whole(folder: Path, ranks: Ranks, suffix: str = PARTIAL) -> Iterator[Path]:
    """Yields a new folder that takes the name of `folder` at the end. A failure inside must raise on all ranks."""
    target = Path(os.path.realpath(folder))
    partial = target.with_name(target.name + suffix)

    def start() -> None:
        shutil.rmtree(partial, ignore_errors=True)  # What a kill has left.
        partial.mkdir(parents=True)

    def commit() -> None:
        for path in *partial.rglob("*"), partial:
            sync(path)
        partial.rename(target)
        sync(target.parent)

    try:
        ranks.first(start)
        yield partial
        ranks.first(commit)
    except Exception as error:
        if ranks.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
        if isinstance(error, MMError):
            raise
        remedy = "Make sure that it can be written and has space, or choose another folder."
        raise InputError(f"Cannot write {folder}: {reason_of(error)}. {remedy}") from error


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksums(folder: Path, names: list[str], ranks: Ranks) -> dict[str, int | None]:
    """Each file's CRC-32, or None if it is missing. The ranks share the reading."""

    def crc(path: Path) -> int | None:
        if not path.is_file():
            return None
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(2**24):
                checksum = zlib.crc32(block, checksum)
        return checksum

    parts = ranks.each(lambda: {name: crc(folder / name) for name in names[ranks.rank :: ranks.size]})
    return {name: checksum for part in parts for name, checksum in part.items()}
