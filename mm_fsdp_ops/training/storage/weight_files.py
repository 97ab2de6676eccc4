"""Reads and writes safetensors files in parts. The safetensors library writes only what is all in memory."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.training.storage.lazy import Lazy, values_of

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
            dtype = DTYPES.get(part.get_dtype())
            if dtype is None:
                raise UnsupportedError(
                    f"{name} in {path} is quantised, as {part.get_dtype()}. Use the model's bf16 checkpoint."
                )
            tensors[name] = _lazy(part, dtype) if part.get_shape() else file.get_tensor(name)
    return tensors


def _lazy(part: Any, dtype: torch.dtype) -> Lazy:
    return Lazy.of(part.get_shape(), dtype, lambda start, stop: part[start:stop])


def split_into_files(tensors: Mapping[str, Tensor], may_split: bool) -> list[dict[str, Tensor]]:
    """Each file's tensors in the order to write them, with at most `FILE_BYTES` in a file that has several."""
    files: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if may_split and files[-1] and size + tensor.nbytes > FILE_BYTES:
            files.append({})
            size = 0
        files[-1][name] = tensor
        size += tensor.nbytes
    return [dict(sorted(file.items(), key=lambda item: _alignment_order(item[1]))) for file in files]


def _alignment_order(tensor: Tensor) -> int:
    """The format has no padding. So that each tensor is aligned, those of odd sizes go last, the widest first."""
    return 0 if tensor.nbytes % 8 == 0 else 8 - tensor.itemsize


def header(tensors: Mapping[str, Tensor]) -> memoryview:
    """The start of a file. Only the shapes and dtypes are used."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        offsets = [start, start + tensor.nbytes]
        entries[name] = {"dtype": _NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        start += tensor.nbytes
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return memoryview(len(text).to_bytes(8, "little") + text)


def contents(tensors: Mapping[str, Tensor]) -> Iterator[memoryview]:
    """The bytes of each tensor, which follow the header."""
    for tensor in tensors.values():
        yield values_of(tensor).detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
