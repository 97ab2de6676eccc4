"""Calls into the stand-in for CANN, which torch_npu has loaded, and tells it where in the source a thread is."""

import atexit
import ctypes
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch_npu
from torch import Tensor

from ut.rig import findings

_cann = ctypes.CDLL("librig.so")
_cann.rig_access.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool, ctypes.c_char_p
_cann.rig_begin_operator.argtypes = ctypes.c_char_p, ctypes.c_bool
_pinned_bytes = ctypes.c_size_t.in_dll(_cann, "rig_pinned_bytes")

_PASSED_OVER = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, torch_npu.__file__))
_TELLING = "/fsdp/", "/optim/", "/checkpoint/"
"""Parts of torch that queue work by themselves, so that a place in them says more than their caller does."""
_OURS = {str(Path(__file__).with_name(name)) for name in ("library.py", "values.py")}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_WORKING_FOLDER = os.environ[findings.WORKING_FOLDER] + os.sep


def pinned_bytes() -> int:
    """All the host memory that torch_npu holds pinned, in use or cached."""
    return _pinned_bytes.value


def report(kind: str, text: str) -> None:
    _cann.rig_report(kind.encode(), text.encode(errors="replace"))


def access(x: Tensor, writes: bool, what: str) -> None:
    """The current stream uses a device tensor next, or the host a CPU tensor. Gaps between its elements count too."""
    if not x.numel():
        return
    stream = None if x.is_cpu else torch_npu._C._npu_getCurrentRawStream(x.device.index)
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    _cann.rig_access(stream, x.data_ptr(), span * x.itemsize, writes, what.encode(errors="replace"))


@contextmanager
def operator(what: str, values_follow: bool) -> Iterator[None]:
    """If `values_follow`, torch_npu writes nothing to device memory inside."""
    _cann.rig_begin_operator(what.encode(errors="replace"), values_follow)
    try:
        yield
    finally:
        _cann.rig_end_operator()


def place() -> str:
    """The innermost line of Python that is not plumbing, or else the step of the backward pass."""
    frame = sys._getframe(1)
    while frame is not None:
        if name := _short_name(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    node = torch._C._current_autograd_node()
    return node.name() if node else "a thread of torch's"


@functools.cache
def _short_name(file: str) -> str | None:
    if file.startswith(_PASSED_OVER) and not any(part in file for part in _TELLING):
        return None
    if file in _OURS or (file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file):
        return None
    if "/site-packages/" in file:
        return "site-packages/" + file.rpartition("/site-packages/")[2]
    return os.path.normpath(file).removeprefix(_WORKING_FOLDER)


@ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_char), ctypes.c_size_t)
def _write_place(buffer: ctypes.Array[ctypes.c_char], size: int) -> None:
    text = place().encode(errors="replace")[: size - 1] + b"\0"
    ctypes.memmove(buffer, text, len(text))


_cann.rig_set_place_finder(_write_place)
atexit.register(_cann.rig_set_place_finder, None)  # torch_npu still calls in when Python has ended.
