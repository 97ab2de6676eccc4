"""The grouped matmul, after op-plugin 517f2e7d and CANN's ops-transformer c29bc106.

`x` is `[M, K]`, the weight is `[E, K, N]`, and E is the number of groups.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from mm_fsdp_ops.emulator.kernel import FLOATS, describe, launch, require, rounded
from mm_fsdp_ops.emulator.torch_ops.host import HOST

_TRAINING_ARGUMENTS = "x", "weight", "bias", "group_list", "split_item", "group_type", "group_list_type", "act_type"
_SPLIT_ROWS, _SPLIT_CONTRACTION = 0, 2
_ENDS, _COUNTS = 0, 1
_MAX_GROUPS, _MAX_WEIGHTS, _MAX_INNERMOST = 1024, 128, 65535


def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    scale: Sequence[Tensor] | None = None,
    offset: Sequence[Tensor] | None = None,
    antiquant_scale: Sequence[Tensor] | None = None,
    antiquant_offset: Sequence[Tensor] | None = None,
    per_token_scale: Sequence[Tensor] | None = None,
    group_list: Tensor | None = None,
    activation_input: Sequence[Tensor] | None = None,
    activation_quant_scale: Sequence[Tensor] | None = None,
    activation_quant_offset: Sequence[Tensor] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: int | None = None,
    x_dtype: int | None = None,
    weight_dtype: int | None = None,
    scale_dtype: int | None = None,
    per_token_scale_dtype: int | None = None,
) -> list[Tensor]:
    """`torch_npu.npu_grouped_matmul` on CPU tensors: one matmul for each group, computed in fp32 and rounded once.

    It has no derivative. An operand counts as transposed only if it is exactly the transposed view of a dense tensor.
    The innermost stored dimension of each operand is at most 65535.

    Args:
        x: A list of one fp16, bf16 or fp32 matrix. With `group_type=0` it is `[M, K]` and must not be transposed. With
            `group_type=2` it is `[K, M]` and must be transposed.
        weight: A list of tensors with the dtype of `x`. With `group_type=0` it holds one `[E, K, N]` of at most 1024
            groups, or up to 128 of `[K, N]`. With `group_type=2` it holds one `[M, N]`, which must not be transposed.
        bias: For `group_type=0` only: one `[E, N]`, or one `[N]` for each weight. It is fp32 beside bf16, and otherwise
            has the dtype of `x`.
        group_list: An int64 `[E]` on the device, which divides the M rows. It may cover fewer than M.
        split_item: 2 or 3, which both ask for one result.
        group_type: 0 to group the rows of the result, or 2 to group the contracted axis, as a weight's gradient does.
        group_list_type: 0 if `group_list` holds each group's end, or 1 if it holds counts, of at least two groups.
        scale, offset, antiquant_scale, antiquant_offset, per_token_scale, activation_input, activation_quant_scale,
            activation_quant_offset, act_type, tuning_config, output_dtype, x_dtype, weight_dtype, scale_dtype,
            per_token_scale_dtype: They serve quantised inference, and are not emulated.

    Returns:
        A list of one tensor with the dtype of `x`. With `group_type=0` it is `[M, N]`, and NaN in rows past the last
        group. With `group_type=2` it is `[E, K, N]`: zero for an empty group, but all NaN if M is 0.
    """
    for argument, value in dict(locals()).items():
        if argument not in _TRAINING_ARGUMENTS:
            require(value is None, f"{argument} is not emulated")
    require(not act_type, "act_type is not emulated")
    require(group_type is not None, "group_type must be given: 0 groups the rows, and 2 the contracted axis")
    require(group_type in (_SPLIT_ROWS, _SPLIT_CONTRACTION), f"group_type={group_type} is not emulated")
    require(split_item in (2, 3), f"split_item={split_item} is not emulated. Pass 2 or 3 for one result")
    bias = [] if bias is None else bias
    _check_operands(x, weight, bias)
    if group_type == _SPLIT_ROWS:
        return [_split_rows(x[0], weight, bias, _groups(group_list, group_list_type, x[0].shape[0]))]
    require(len(weight) == 1, f"group_type=2 with {len(weight)} weights is not emulated")
    require(not bias, "group_type=2 takes no bias")
    return [_split_contraction(x[0], weight[0], _groups(group_list, group_list_type, x[0].shape[1]))]


def _check_operands(x: Sequence[Tensor], weight: Sequence[Tensor], bias: Sequence[Tensor]) -> None:
    for argument, value in ("x", x), ("weight", weight), ("bias", bias):
        require(isinstance(value, (list, tuple)), f"{argument} must be a list, got {type(value).__name__}")
    require(len(x) == 1, f"a list of {len(x)} tensors as x is not emulated")
    require(1 <= len(weight) <= _MAX_WEIGHTS, f"weight must hold 1 to {_MAX_WEIGHTS} tensors, got {len(weight)}")
    dtype = x[0].dtype
    require(dtype in FLOATS and x[0].dim() == 2, f"x must be an fp16, bf16 or fp32 matrix, got {describe(x[0])}")
    for operand in *x, *weight:
        given = f"got {describe(operand)}"
        require(operand.dtype == dtype, f"weight must have the dtype of x, {dtype}, {given}")
        require(operand.dim() in (2, 3), f"weight must have 2 or 3 dimensions, {given}")
        innermost = operand.shape[-2 if _is_transposed(operand) else -1]
        require(innermost <= _MAX_INNERMOST, f"the innermost stored size is at most {_MAX_INNERMOST}, {given}")
    bias_dtype = torch.float32 if dtype == torch.bfloat16 else dtype
    for addend in bias:
        require(addend.dtype == bias_dtype, f"bias must be {bias_dtype} beside {dtype}, got {addend.dtype}")


def _is_transposed(x: Tensor) -> bool:
    """CANN compares the strides of dimensions of size 1 too, which `is_contiguous` would pass over."""
    rows, columns = x.shape[-2:]
    return x.stride() == (rows * columns, 1, rows)[-x.dim() :]


def _groups(group_list: Tensor | None, kind: int | None, rows: int) -> list[slice]:
    """The rows of each group. The device trusts these values, and a wrong one takes it outside its tensors."""
    require(group_list is not None, "group_list must be given")
    require(isinstance(group_list, Tensor), "a Python list as group_list is not emulated. Pass an int64 tensor")
    assert group_list is not None
    is_vector = group_list.dtype == torch.int64 and group_list.dim() == 1
    require(kind in (None, _ENDS, _COUNTS), f"group_list_type={kind} is not emulated")
    require(is_vector, f"group_list must be int64 with 1 dimension, got {describe(group_list)}")
    require(group_list.device is not HOST, "group_list must be on the device, but is on the host")
    values = group_list.tolist()
    require(1 <= len(values) <= _MAX_GROUPS, f"there must be 1 to {_MAX_GROUPS} groups, got {len(values)}")
    # The documents forbid it, though the check in CANN's source lets it through.
    require(kind != _COUNTS or len(values) > 1, "counts need at least 2 groups. Pass group_list_type=0 for one")
    ends = accumulate(values) if kind == _COUNTS else values
    groups = [slice(start, end) for start, end in pairwise([0, *ends])]
    reading = f"group_list, read as {'counts' if kind == _COUNTS else 'cumulative ends'},"
    require(all(group.start <= group.stop for group in groups), f"{reading} has a negative size: {values}")
    require(groups[-1].stop <= rows, f"{reading} covers {groups[-1].stop} rows, but there are {rows}")
    return groups


def _split_rows(x: Tensor, weight: Sequence[Tensor], bias: Sequence[Tensor], groups: list[slice]) -> Tensor:
    require(not _is_transposed(x), "with group_type=0, x must not be transposed. Make it contiguous")
    depth, width = x.shape[1], weight[0].shape[-1]
    require(depth and width, f"an empty K or N is not emulated, got {describe(x)} and {describe(weight[0])}")
    is_stacked = len(weight) == 1
    _check_one_for_each_group("weight", weight, [depth, width], len(groups), is_stacked)
    require(len(set(map(_is_transposed, weight))) == 1, "either all weights must be transposed, or none")
    if bias:
        _check_one_for_each_group("bias", bias, [width], len(groups), is_stacked)

    def kernel(wide: Tensor, *rest: Tensor) -> Tensor:
        matrices_then_biases = [part for stack in rest for part in stack] if is_stacked else rest
        y = wide.new_full((len(wide), width), torch.nan)
        for index, rows in enumerate(groups):
            y[rows] = wide[rows] @ matrices_then_biases[index]
            if bias:
                y[rows] += matrices_then_biases[len(groups) + index]
        return rounded(y, x.dtype)

    return launch(kernel, x, *weight, *bias)


def _check_one_for_each_group(
    argument: str, tensors: Sequence[Tensor], shape: list[int], groups: int, is_stacked: bool
) -> None:
    count, shape = (1, [groups, *shape]) if is_stacked else (groups, shape)
    shapes = [list(x.shape) for x in tensors]
    require(shapes == [shape] * count, f"for {groups} groups, {argument} must be {count} of {shape}, got {shapes}")


def _split_contraction(x: Tensor, weight: Tensor, groups: list[slice]) -> Tensor:
    given = f"got {describe(x)} and {describe(weight)}"
    require(weight.shape[:-1] == x.shape[1:], f"with group_type=2, x is [K, M] and weight is [M, N], {given}")
    require(x.shape[0] and weight.shape[1], f"an empty K or N is not emulated, {given}")
    require(_is_transposed(x), f"with group_type=2, x must be a dense tensor's .T, got strides {x.stride()}")
    require(not _is_transposed(weight), "with group_type=2, weight must not be transposed. Make it contiguous")

    def kernel(left: Tensor, right: Tensor) -> Tensor:
        y = torch.stack([left[:, rows] @ right[rows] for rows in groups])
        # With no rows at all nothing is launched, so not even the empty groups are cleared.
        return rounded(y if len(right) else y.fill_(torch.nan), x.dtype)

    return launch(kernel, x, weight)
