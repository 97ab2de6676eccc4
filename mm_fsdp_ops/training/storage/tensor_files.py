"""Writes and reads a checkpoint's sharded tensors, through torch.distributed.checkpoint."""

import io
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed import host_group
from mm_fsdp_ops.training.storage.folders import Group, reason_of

INDEX = ".metadata"
Key = tuple[Any, ...]
"""The keys that lead to a value in a nested state."""

_INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
}


class _IndexUnpickler(pickle.Unpickler):
    """torch keeps its index as a pickle, and would run any code that the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":  # Where it was saved. Nothing opens it.
            return PurePosixPath
        if name not in _INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of an index")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return _IndexUnpickler(io.BytesIO(Path(self.path, INDEX).read_bytes())).load()
        except pickle.UnpicklingError as error:
            raise InputError(f"The checkpoint {self.path} has been altered: {error}. Use another one.") from error


class _Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        """A value that is no tensor is a pickle too."""
        torch.load(value, weights_only=True)
        value.seek(0)
        super().load_bytes(read_item, value)


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any) -> Any:
        """An error loses its cause on the way to the other ranks, so name that here."""
        try:
            return super().write_data(*args)
        except RuntimeError as error:
            raise OSError(reason_of(error)) from error


@contextmanager
def _unwrapping_errors() -> Iterator[None]:
    """torch raises one exception that holds every rank's traceback. Raise its first cause instead."""
    for noise in "TypedStorage is deprecated", "torch.distributed is .* assuming the intent":
        warnings.filterwarnings("ignore", noise)
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if isinstance(cause, pickle.UnpicklingError):
            raise InputError("The checkpoint holds an object that is not safe to unpickle. Use another one.") from error
        raise OSError(reason_of(cause)) from error


def write(state: dict[str, Any], folder: Path, group: Group = None) -> None:
    with _unwrapping_errors():
        # Copying ahead takes a stream of the thread's device, which in a new thread is device 0 on every rank.
        group = group or host_group.for_main_thread()
        dcp.save(state, storage_writer=_Writer(folder, per_thread_copy_ahead=0), process_group=group)


class StoredTensors:
    """What one checkpoint holds."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = _Reader(folder).read_metadata()
        self.entries: dict[Key, Any] = {
            tuple(index.planner_data[name]): entry for name, entry in index.state_dict_metadata.items()
        }
        """A tensor's entry has `size` and `properties`."""

    def keys_below(self, *key: Any) -> set[Any]:
        return {entry[len(key)] for entry in self.entries if entry[: len(key)] == key and len(entry) > len(key)}

    def read_into(self, state: dict[str, Any]) -> None:
        """Fills the tensors of `state`, and replaces its other values. Entries that `state` lacks are not read."""
        with _unwrapping_errors():
            dcp.load(
                state,
                storage_reader=_Reader(self.folder),
                planner=_Planner(),
                process_group=host_group.for_main_thread(),
            )
