"""Refuses a model of which the ranks see different copies. Each would read its own rows from its own."""

import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed.agreement import of_every_rank, on_every_rank
from mm_fsdp_ops.training.storage.changes import as_json
from mm_fsdp_ops.training.storage.folders import file_identity, own_rank

CHUNK_BYTES = 2**25
_ORIGIN_KEYS = "_name_or_path", "_commit_hash", "base_model_name_or_path", "transformers_version"
"""Entries of a config that say where it came from."""


def require_same(name: str, paths: Sequence[str], configs: Mapping[str, Any]) -> None:
    """Every rank calls this. A file that all ranks share is not read. Ranks that share a copy each read a part."""
    _require_equal(name, _flattened(configs) | {Path(path).name: str(os.path.getsize(path)) for path in paths})
    identities_by_rank = of_every_rank([file_identity(path) for path in paths])
    for index, path in enumerate(paths):  # One at a time, since all of them could outlast a collective's timeout.
        holders = [identities_of_rank[index] for identities_of_rank in identities_by_rank]
        if len(set(holders)) > 1:
            _compare_contents(name, Path(path), holders)


def _flattened(value: Any, prefix: str = "") -> dict[str, str]:
    if not isinstance(value, Mapping):
        return {prefix: repr(as_json(value))}
    settings: dict[str, str] = {}
    for key, item in value.items():
        if key not in _ORIGIN_KEYS:
            settings |= _flattened(item, f"{prefix}.{key}" if prefix else str(key))
    return settings


def _require_equal(name: str, own: dict[str, str]) -> None:
    of_ranks = of_every_rank(own)
    first = of_ranks[0]
    for rank, other in enumerate(of_ranks):
        for key in sorted(first.keys() | other.keys()):
            if first.get(key) != other.get(key):
                raise _refusal(name, key, 0, rank)


def _compare_contents(name: str, path: Path, holders: list[tuple[int, ...]]) -> None:
    sharing = [rank for rank, identity in enumerate(holders) if identity == holders[own_rank()]]

    def own_checksums() -> dict[int, int]:
        checksums = {}
        with path.open("rb") as file:
            offsets = range(0, path.stat().st_size, CHUNK_BYTES)
            for offset in offsets[sharing.index(own_rank()) :: len(sharing)]:
                file.seek(offset)
                checksums[offset] = zlib.crc32(file.read(CHUNK_BYTES))
        return checksums

    seen: dict[int, tuple[int, int]] = {}
    for rank, checksums in enumerate(on_every_rank(own_checksums)):
        for offset, checksum in checksums.items():
            first_rank, first_checksum = seen.setdefault(offset, (rank, checksum))
            if checksum != first_checksum:
                raise _refusal(name, path.name, first_rank, rank)


def _refusal(name: str, what: str, rank: int, other: int) -> InputError:
    return InputError(
        f"Ranks {rank} and {other} see different copies of {name}: they differ in {what}. Copy one folder to every "
        "node or load from a shared one, and give all ranks the same revision and arguments."
    )
