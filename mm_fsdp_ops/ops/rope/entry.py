"""Brings any layout of queries or keys into the kernels' one."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def rotate(
    kernel: Callable[..., Tensor | None], x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Tensor | None:
    """Rotate the first channels of `x`, as many as the tables have. The result is None if the kernel's is.

    The tables broadcast to `x`. The work is in the wider of their dtypes, since Ascend would round the tables to x's.
    """
    width, dtype = cos.shape[-1], torch.promote_types(x.dtype, cos.dtype)
    part, *rest = x.split([width, x.shape[-1] - width], -1) if width < x.shape[-1] else [x]
    part, cos, sin = (each.to(dtype)[(None,) * (x.dim() + 1 - each.dim())] for each in (part, cos, sin))
    # The heads are a dimension over which the tables do not vary. The new one in front serves if there is no other.
    shared = [dim for dim in range(1, x.dim()) if cos.shape[dim] == 1 < part.shape[dim]]
    heads = min(shared, key=part.stride, default=0)
    part, cos, sin = (each.movedim(heads, -2) for each in (part, cos, sin))
    tables = (table.expand(*part.shape[:-2], 1, width).reshape(1, -1, 1, width) for table in (cos, sin))
    y = kernel(part.reshape(1, -1, *part.shape[-2:]), *tables, interleaved)
    if y is None:
        return None
    y = y.reshape(part.shape)
    if rest:  # Joined in this order of dimensions, which is that of memory.
        y = torch.cat([y, rest[0].to(dtype)[None].movedim(heads, -2)], -1)
    return y.movedim(-2, heads).squeeze(0)
