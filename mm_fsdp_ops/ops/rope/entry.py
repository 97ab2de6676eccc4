"""Brings any layout of queries or keys into the kernels' one."""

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
    part, rest = x, None
    if width < x.shape[-1]:
        part, rest = x.split([width, x.shape[-1] - width], -1)
    # The heads are the innermost dimension over which the tables do not vary. A new one in front serves if none does.
    part = part.to(dtype)[None]
    cos = cos.to(dtype)[(None,) * (part.dim() - cos.dim())]
    sin = sin.to(dtype)[(None,) * (part.dim() - sin.dim())]
    heads = 0
    for dim in range(1, x.dim()):
        if cos.shape[dim] == 1 < part.shape[dim] and (not heads or part.stride(dim) < part.stride(heads)):
            heads = dim
    part = part.movedim(heads, -2)
    table_shape = *part.shape[:-2], 1, width
    cos = cos.movedim(heads, -2).expand(table_shape).reshape(1, -1, 1, width)
    sin = sin.movedim(heads, -2).expand(table_shape).reshape(1, -1, 1, width)
    y = kernel(part.reshape(1, -1, *part.shape[-2:]), cos, sin, interleaved)
    if y is None:
        return None
    y = y.reshape(part.shape)
    if rest is not None:  # Joined in this order of dimensions, which is that of memory.
        y = torch.cat([y, rest.to(dtype)[None].movedim(heads, -2)], -1)
    return y.movedim(-2, heads).squeeze(0)
