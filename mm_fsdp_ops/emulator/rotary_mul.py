"""The fused rotary embedding and its backward, after op-plugin 517f2e7d and CANN's ops-transformer ef151814.

In a layout, B is the batch, N the heads, S the sequence, T packed tokens and D the size of a head.
"""

import math
from functools import partial

import torch
from torch import Tensor

from mm_fsdp_ops.emulator.kernel import FLOATS, describe, launch, require, rounded

TABLE_LAYOUTS: dict[str, dict[str, tuple[str, ...]]] = {
    "half": {
        "BNSD": ("11SD", "B1SD", "BNSD"),
        "BSND": ("1S1D", "BS1D", "BSND"),
        "SBND": ("S11D", "SB1D", "SBND"),
        "TND": ("T1D", "TND"),
    },
    "interleave": {"BNSD": ("11SD",), "BSND": ("1S1D",), "SBND": ("S11D",), "TND": ("T1D",)},
}
"""For each mode and each layout of the input, the documented layouts of cos and sin."""
VECTOR_CORES = 48
"""Some chips have 40. The rule that depends on the count refuses more shapes with 48."""


def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """`torch_npu.npu_rotary_mul` on CPU tensors: `input * r1 + turned(input) * r2`, computed in fp32 and rounded once.

    Args:
        input: BNSD, BSND, SBND or TND, with any strides; fp16, bf16 or fp32. D is even and below 896. B and N are below
            1000, and for "interleave" so is their product. It may be empty, but the backward operator refuses that.
        r1, r2: cos and sin, of one shape, which spans all of D. They are first rounded to the dtype of `input`, with no
            warning. They have size 1 along B and N. For "half" they may instead span B, or both B and N.
        rotary_mode: "half" turns the halves `(a, b)` of a head into `(-b, a)`. "interleave" does so to adjacent pairs.
        rotate: A `[D, D]` matrix of the dtype of `input`, which makes `turned(input)` equal to `input @ rotate`. The
            derivative ignores it, so the gradients are wrong. torch_npu 2.7.1 lacks this argument.

    Returns:
        A tensor like `input`, differentiable towards `input`, `r1` and `r2`.

    Raises:
        RuntimeError: For "half", BNSD with 11SD tables if the sequence is short for its B * N.
    """
    _check(input, r1, r2, rotary_mode)
    is_slow = rotary_mode == "half" and _is_slow_bnsd(input, r1)
    require(not is_slow, f"the sequence is too short for B * N in BNSD, got {describe(input)}. Rotate in BSND")
    if rotate is not None:
        is_square = (rotate.dtype, rotate.shape) == (input.dtype, input.shape[-1:] * 2)
        require(is_square, f"rotate must be [D, D] for {describe(input)}, of its dtype, got {describe(rotate)}")

    def kernel(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        turned = _turned(x, rotary_mode) if rotate is None else x @ rotate.float()
        return rounded(x * cos.to(input.dtype) + turned * sin.to(input.dtype), input.dtype)

    return launch(kernel, input, r1, r2, backward=partial(npu_rotary_mul_backward, rotary_mode=rotary_mode))


def npu_rotary_mul_backward(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, Tensor, Tensor]:
    """`torch_npu.npu_rotary_mul_backward` on CPU tensors. It has no derivative.

    Args:
        grad: The gradient of the forward operator's result, and not empty. It is first rounded to the dtype of `input`.
        input: The forward operator's input. Only its dtype is read, unless `r1` or `r2` requires a gradient.
        r1, r2, rotary_mode: As for `npu_rotary_mul`. If a table requires a gradient, B * N is at most 1024.

    Returns:
        `(dx, dr1, dr2)`, shaped like `grad`, `r1` and `r2`, in the dtype of `input`. Unless a table requires a
        gradient, the device leaves `dr1` and `dr2` unwritten, and here they are NaN.

    Raises:
        RuntimeError: For "half", BNSD with B1SD tables unless B < S, though the forward operator takes that.
    """
    dtype = input.dtype
    trains_tables = r1.requires_grad or r2.requires_grad
    grad = grad.to(dtype)
    _check(grad, r1, r2, rotary_mode, trains_tables)
    require(grad.numel(), f"grad must not be empty, got {describe(grad)}. Skip the call if it has no tokens")
    require(not _is_short_b1sd(grad, r1), f"B1SD tables need B < S, got {describe(grad)}. Rotate in BSND")
    has_input = not trains_tables or input.shape == grad.shape
    require(has_input, f"input must be shaped like grad, got {describe(input)} and {describe(grad)}")

    def kernel(dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        dx = dy * cos - _turned(dy * sin, rotary_mode)
        if trains_tables:
            dtables = [(dy * factor).sum_to_size(cos.shape) for factor in (x, _turned(x, rotary_mode))]
        else:
            dtables = [torch.full_like(table, torch.nan) for table in (cos, sin)]
        return tuple(rounded(result, dtype) for result in (dx, *dtables))

    return launch(kernel, grad, input, r1.to(dtype), r2.to(dtype))


def _check(x: Tensor, cos: Tensor, sin: Tensor, mode: str, trains_tables: bool = False) -> None:
    """The documents also confine the tables to [-1, 1], but the kernels only multiply and add them."""
    require(mode in TABLE_LAYOUTS, f"rotary_mode must be 'half' or 'interleave', got {mode!r}")
    require(x.dtype in FLOATS, f"input must be fp16, bf16 or fp32, got {x.dtype}")
    require(cos.shape == sin.shape, f"r1 and r2 must have one shape, got {describe(cos)} and {describe(sin)}")
    given = f"got {list(x.shape)} with tables {list(cos.shape)}"
    readings = _batch_and_heads(x, cos, mode)
    require(readings, f"the layout must be one of {TABLE_LAYOUTS[mode]}, {given}")
    require(x.shape[-1] % 2 == 0 and x.shape[-1] < 896, f"D must be even and below 896, {given}")
    products = [batch * heads for batch, heads in readings if max(batch, heads) < 1000]
    require(products, f"B and N must be below 1000, {given}")
    require(mode == "half" or min(products) < 1000, f"B * N must be below 1000 to interleave, {given}")
    require(not trains_tables or min(products) <= 1024, f"B * N must be at most 1024 to train tables, {given}")


def _batch_and_heads(x: Tensor, table: Tensor, mode: str) -> list[tuple[int, int]]:
    """B and N in each layout that fits the shapes. The operator is not told the layout, and several may fit."""
    readings = []
    for layout, table_layouts in TABLE_LAYOUTS[mode].items():
        if len(layout) == x.dim():
            sizes = {"1": 1, "B": 1, **dict(zip(layout, x.shape, strict=True))}
            if any(table.shape == tuple(sizes[axis] for axis in axes) for axes in table_layouts):
                readings.append((sizes["B"], sizes["N"]))
    return readings


def _is_slow_bnsd(x: Tensor, table: Tensor) -> bool:
    """The forward's tiling refuses these shapes as slower than plain operators. No document says so."""
    if x.dim() != 4 or not x.numel():
        return False
    batch, heads, length, size = x.shape
    if table.shape[:3] != (1, 1, length) or 1 in (batch, heads, length):
        return False
    if size // 2 * x.itemsize % 32 == 0:
        return batch * heads > 8 * length
    return size < 80 and 2 * batch * heads > math.ceil(length / VECTOR_CORES)


def _is_short_b1sd(x: Tensor, table: Tensor) -> bool:
    """The backward's tiling recognises B1SD tables only if B < S. No document says so."""
    if x.dim() != 4:
        return False
    batch, heads, length, _ = x.shape
    return table.shape[:3] == (batch, 1, length) and heads > 1 and batch >= length > 1


def _turned(x: Tensor, mode: str) -> Tensor:
    if mode == "interleave":
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    first, second = x.tensor_split(2, -1)
    return torch.cat([-second, first], -1)
