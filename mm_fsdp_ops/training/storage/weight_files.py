"""Reads and writes safetensors files, a few rows of a weight at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.training.storage.lazy import Lazy

FILE_BYTES = 5 * 10**9
DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def read(paths: Iterable[str]) -> dict[str, Tensor]:
    """Every tensor in these files, of which only the headers have been read."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            file = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read {path}: {error}. Copy or download it again.") from error
        for name in file.keys():  # noqa: SIM118
            part = file.get_slice(name)
            if (dtype := DTYPES.get(part.get_dtype())) is None:
                raise UnsupportedError(
                    f"{name} in {path} is quantised, as {part.get_dtype()}. Use the model's bf16 checkpoint."
                )
            tensors[name] = _lazy(part, dtype) if part.get_shape() else file.get_tensor(name)
    return tensors


def _lazy(part: Any, dtype: torch.dtype) -> Lazy:
    return Lazy.of(part.get_shape(), dtype, lambda start, stop: part[start:stop])


def into_files(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """In order, with at most `FILE_BYTES` in a file that has several."""
    files: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, x in tensors.items():
        if files[-1] and size + x.nbytes > FILE_BYTES:
            files.append({})
            size = 0
        files[-1][name], size = x, size + x.nbytes
    return files


def contents(tensors: Mapping[str, Tensor]) -> Iterator[memoryview]:
    """The bytes of one file. The safetensors library would need all of its tensors in memory at once."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # So each one is aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, x in ordered:
        header[name] = {"dtype": _NAMES[x.dtype], "shape": list(x.shape), "data_offsets": [end, end := end + x.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(len(text).to_bytes(8, "little") + text)
    for _, x in ordered:
        for _, block in x.blocks() if isinstance(x, Lazy) else [(0, x)]:
            yield block.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
