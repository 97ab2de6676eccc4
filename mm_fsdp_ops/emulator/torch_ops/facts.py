"""Where torch's operators on an Atlas A2 or A3 differ from the CPU's, each with the source that says so.

A source is a repository and a file in it, read at these commits: Ascend/pytorch (torch_npu) 9e73e708, Ascend/op-plugin
517f2e7d, and CANN's ops-nn e5c3fa93 and ops-math c4193324. Where releases differ, the worst supported one counts.
A name stands for all of an operator's overloads. In `AI_CORE` and `WAITS` it stands for the in-place form too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    source: str
    applies: Callable[..., bool] = lambda *args, **kwargs: True
    """Takes the operator's arguments."""


class Dtypes(NamedTuple):
    source: str
    dtypes: frozenset[torch.dtype]


def _has_empty_index(tensor: Tensor, dim: int, index: Tensor, *rest: Any, **kwargs: Any) -> bool:
    return not index.numel()


def _has_mask(tensor: Tensor, indices: list[Tensor | None], *rest: Any, **kwargs: Any) -> bool:
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _lacks_size(*args: Any, output_size: int | None = None, **kwargs: Any) -> bool:
    return output_size is None


def _narrows(*args: Any, out: Tensor | None = None, **kwargs: Any) -> bool:
    return out is not None and any(isinstance(x, Tensor) and x.itemsize > out.itemsize for x in args)


REFUSED = {"addcmul": Rule("op-plugin AddcmulKernelNpuOpApi.cpp: out must have the promoted dtype", _narrows)}
"""The call raises."""

_FACTORIES = Rule("torch_npu TensorFactories.cpp")

UNWRITTEN = {
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), _FACTORIES),
    # CANN returns at once, and op-plugin has only allocated the result. index_add, index_fill, index_put and scatter
    # all copy their input first.
    "index_copy": Rule("ops-nn aclnn_index_copy.cpp; op-plugin op_plugin_functions.yaml", _has_empty_index),
}
"""The result holds whatever was in its memory before."""

CONTIGUOUS = {"empty_like": Rule("torch_npu TensorFactories.cpp, before release 26.1.0")}
"""The result does not keep its input's strides."""

WAITS = {
    "_local_scalar_dense": Rule("torch_npu LocalScalarDenseNpu.cpp"),
    "bincount": Rule("op-plugin BincountKernelNpuOpApi.cpp"),
    "equal": Rule("op-plugin EqualKernelNpuOpApi.cpp"),
    "index": Rule("op-plugin AdvancedIndex.cpp", _has_mask),
    "index_put": Rule("op-plugin AdvancedIndex.cpp", _has_mask),
    # It waits once for each element of the index, if CANN lacks aclnnIndexFill. It is also the backward of index_copy,
    # towards the tensor that is copied into.
    "index_fill": Rule("op-plugin IndexFillKernelNpuOpApi.cpp"),
    "masked_select": Rule("op-plugin MaskedSelectKernelNpuOpApi.cpp"),
    "nonzero": Rule("op-plugin NonzeroKernelNpuOpApi.cpp"),
    "repeat_interleave": Rule("op-plugin KernelNpuOutputSize.cpp", _lacks_size),
    "_unique2": Rule("op-plugin Unique2KernelNpuOpApi.cpp"),
    "unique_consecutive": Rule("op-plugin UniqueConsecutiveKernelNpuOpApi.cpp"),
}
"""The host waits until the device has done all its work."""

COPY = Rule("torch_npu CopyKernelOpApi.cpp", lambda *args, non_blocking=False, **kwargs: not non_blocking)
"""So it does for a copy between the two, in either direction."""

_FLOATS = frozenset({torch.float32, torch.float16, torch.bfloat16})
_INT32, _INT64, _BYTES, _BOOL = {torch.int32}, {torch.int64}, {torch.int8, torch.uint8}, {torch.bool}
_USUAL = _FLOATS | _INT32 | _INT64 | _BYTES | _BOOL

AI_CORE = {
    "add": Dtypes("ops-math add.cpp", _USUAL | {torch.complex64}),
    "arange": Dtypes("ops-math arange.cpp", _FLOATS | _INT32 | _INT64),
    "constant_pad_nd": Dtypes("ops-math padv3.cpp, aclnn_constant_pad_nd.cpp", _FLOATS | _INT32 | _BOOL | {torch.int8}),
    "cumsum": Dtypes("ops-math cumsum.cpp", _FLOATS | _INT32),
    "exp": Dtypes("ops-math exp.cpp", _FLOATS),
    "floor_divide": Dtypes("ops-math floordiv.cpp", _FLOATS | _INT32 | _INT64 | _BYTES),
    "index": Dtypes("ops-nn aclnn_index.cpp", _USUAL),
    "index_add": Dtypes("ops-nn aclnn_index_add.cpp", _FLOATS | _INT32 | {torch.int16}),
    "index_copy": Dtypes("ops-nn scatter_update.cpp", _FLOATS | _INT32 | _INT64),
    "index_select": Dtypes("ops-nn gather_v3.cpp", _USUAL | {torch.int16, torch.uint16, torch.uint32, torch.uint64}),
    "log": Dtypes("ops-math log.cpp", _FLOATS),
    "masked_fill": Dtypes("ops-math masked_fill.cpp", _FLOATS | _INT32 | _BOOL | {torch.int8}),
    "mul": Dtypes("ops-math mul.cpp", _USUAL | {torch.complex64}),
    "neg": Dtypes("ops-math neg.cpp", _FLOATS | _INT32 | _INT64 | {torch.int8}),
    "ones_like": Dtypes("ops-math ones_like.cpp", _FLOATS | _INT32 | _BYTES | _BOOL),
    "scatter": Dtypes("ops-nn scatter_elements.cpp", _FLOATS | _INT32 | _BYTES),
    "sort": Dtypes("ops-math sort.cpp", _FLOATS),
    "sub": Dtypes("ops-math sub.cpp", _USUAL | {torch.complex64}),
    "sum": Dtypes("ops-math reduce_sum_op.cpp", _FLOATS | _INT32 | _INT64),
    "where": Dtypes("ops-math select.cpp, aclnn_s_where.cpp", _USUAL),
}
"""The dtypes of a result that the AI Core computes. Any other goes to the much slower AI CPU.

Some operators also go there for certain shapes, which this table leaves out.
"""
