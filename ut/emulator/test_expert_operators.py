"""The emulated grouped matmul and token permutation keep the vendor's contract, traps included."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from torch import bfloat16, float16, float32, float64, int32, nan

from mm_fsdp_ops.emulator import emulate_torch_ops, npu_grouped_matmul
from mm_fsdp_ops.emulator import npu_moe_token_permute as permute
from mm_fsdp_ops.emulator import npu_moe_token_permute_grad as permute_grad
from mm_fsdp_ops.emulator import npu_moe_token_unpermute as unpermute
from mm_fsdp_ops.emulator import npu_moe_token_unpermute_grad as unpermute_grad

every_dtype = pytest.mark.parametrize("dtype", [float16, bfloat16, float32], ids=str)
ones = torch.ones


def randn(*shape, dtype=float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def widened(*tensors):
    return [x.detach().double().requires_grad_() for x in tensors]


def ints(*values):
    return torch.tensor(values, dtype=int32)


def assert_rounded_once(actual, expected, dtype):
    assert actual.dtype == dtype
    assert actual.is_contiguous()
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)


def refusal(message):
    return pytest.raises(RuntimeError, match=rf"\(emulated\): .*{message}")


def matmul(x, weight, counts, **keywords):
    defaults = {"group_list": torch.tensor(counts), "group_list_type": 1, "group_type": 0, "split_item": 2}
    result = npu_grouped_matmul([x], weight if isinstance(weight, list) else [weight], **defaults | keywords)
    assert isinstance(result, list)
    assert len(result) == 1
    return result[0]


def owners(counts):
    return [group for group, count in enumerate(counts) for _ in range(count)]


def plain_matmul(x, weight, counts):
    return torch.einsum("mk,mkn->mn", x, weight[owners(counts)])


def plain_permute(tokens, indices):
    experts = indices.flatten().tolist()
    order = sorted(range(len(experts)), key=experts.__getitem__)
    picks = len(experts) // len(tokens)
    return tokens[[slot // picks for slot in order]], [order.index(slot) for slot in range(len(order))]


def plain_unpermute(rows, slots, probs):
    is_at = slots.view(*probs.shape, 1) == torch.arange(len(rows))
    return torch.einsum("tk,tkr,rh->th", probs, is_at.double(), rows)


@every_dtype
@pytest.mark.parametrize(
    ("counts", "list_type", "stored_transposed"),
    [([3, 2, 4], 1, False), ([0, 5, 0, 2], 1, True), ([2, 0, 3], 0, False), ([4], 0, True), ([0, 1], 1, False)],
)
def test_three_calls_give_the_product_and_its_gradients(counts, list_type, stored_transposed, dtype):
    x, dy = randn(sum(counts), 5, dtype=dtype), randn(sum(counts), 7, dtype=dtype)
    weight = randn(len(counts), 5, 7, dtype=dtype)
    weight = weight.mT.contiguous().mT if stored_transposed else weight
    call = partial(matmul, counts=counts if list_type else [*accumulate(counts)], group_list_type=list_type)
    ours = call(x, weight), call(dy, weight.mT), call(x.T, dy, group_type=2, split_item=3)
    wide = widened(x, weight)
    y = plain_matmul(*wide, counts)
    for actual, expected in zip(ours, [y, *torch.autograd.grad(y, wide, dy.double())], strict=True):
        assert_rounded_once(actual, expected, dtype)


@every_dtype
@pytest.mark.parametrize("as_list", [lambda x: [x], list], ids=["stacked", "one for each group"])
def test_a_bias_is_added_before_the_rounding(as_list, dtype):
    counts, x, weight = [2, 0, 3], randn(5, 8, dtype=dtype)[:, ::2], randn(3, 4, 6, dtype=dtype)
    bias = randn(3, 6, dtype=float32 if dtype == bfloat16 else dtype)
    expected = plain_matmul(*widened(x, weight), counts) + bias[owners(counts)]
    with torch.autocast("cpu"):
        assert_rounded_once(matmul(x, as_list(weight), counts, bias=as_list(bias)), expected, dtype)


def test_a_group_list_holds_ends_by_default_and_later_rows_are_unwritten():
    x, keywords = ones(5, 2), {"group_list": torch.tensor([1, 3]), "split_item": 2}
    (y,) = npu_grouped_matmul([x], [ones(2, 2, 1)], group_type=0, **keywords)
    torch.testing.assert_close(y.flatten(), torch.tensor([2, 2, 2, nan, nan]), equal_nan=True)
    (dw,) = npu_grouped_matmul([x.T], [y], group_type=2, **keywords)
    assert dw.flatten().tolist() == [2, 2, 4, 4]


def test_without_rows_the_gradient_of_the_weight_is_unwritten():
    assert matmul(ones(0, 3), ones(2, 3, 5), [0, 0]).shape == (0, 5)
    dw = matmul(ones(0, 3).T, ones(0, 5), [0, 0], group_type=2)
    assert dw.shape == (2, 3, 5)
    assert dw.isnan().all()


@pytest.mark.parametrize(
    ("x", "weight", "counts"),
    [
        (ones(1024, 2), ones(1024, 2, 2), [1] * 1024),
        (ones(128, 2), [ones(2, 2)] * 128, [1] * 128),
        (ones(2, 65535), ones(2, 65535, 2), [1, 1]),
        (ones(65536, 2), ones(2, 2, 2), [1, 65535]),
    ],
)
def test_the_limits_themselves_are_allowed(x, weight, counts):
    assert (matmul(x, weight, counts) == x.shape[1]).all()


def test_the_limit_on_the_innermost_size_follows_the_storage():
    assert matmul(ones(65536, 2).T, ones(65536, 2), [1, 65535], group_type=2)[:, 0, 0].tolist() == [1, 65535]
    assert matmul(ones(2, 2), ones(2, 65536, 2).mT, [1, 1]).shape == (2, 65536)


FOR_DW = {"x": ones(4, 3).T, "weight": ones(4, 5), "group_type": 2}
IN_BF16 = {"x": ones(4, 3, dtype=bfloat16), "weight": ones(2, 3, 5, dtype=bfloat16)}
FOR_INFERENCE = """
    scale offset antiquant_scale antiquant_offset per_token_scale activation_input activation_quant_scale act_type
    activation_quant_offset tuning_config output_dtype x_dtype weight_dtype scale_dtype per_token_scale_dtype
"""
MATMUL_REFUSALS = [
    *(({name: 1}, f"{name} is not emulated") for name in FOR_INFERENCE.split()),
    ({"group_type": None}, "group_type must be given"),
    ({"group_type": -1}, "group_type=-1 is not emulated"),
    ({"split_item": 0}, "split_item=0 is not emulated"),
    ({"group_list_type": 2}, "group_list_type=2 is not emulated"),
    ({"group_list": None}, "group_list must be given"),
    ({"group_list": [1, 3]}, "a Python list"),
    ({"group_list": ints(1, 3)}, "must be int64"),
    ({"counts": [[1, 3]]}, "with 1 dimension"),
    ({"counts": [4], "weight": ones(1, 3, 5)}, "at least 2 groups"),
    ({"counts": [0] * 1025, "weight": ones(1025, 3, 5)}, "1 to 1024 groups"),
    ({"counts": [0] * 129, "weight": [ones(3, 5)] * 129}, "1 to 128 tensors"),
    ({"counts": [5, -1]}, "negative size"),
    ({"counts": [3, 1], "group_list_type": 0}, "negative size"),
    ({"counts": [1, 4]}, "covers 5 rows"),
    ({"counts": [0, 1, 4], "group_list_type": 0}, "for 3 groups"),
    ({"x": ones(4, 3, dtype=float64)}, "fp32 matrix"),
    ({"x": ones(1, 4, 3)}, "fp32 matrix"),
    ({"x": ones(4, 3, dtype=bfloat16)}, "dtype of x"),
    ({"x": ones(3, 4).T}, "x must not be transposed"),
    ({"x": ones(4, 65536), "weight": ones(2, 65536, 2)}, "innermost"),
    ({"x": ones(4, 0), "weight": ones(2, 0, 5)}, "empty K or N"),
    ({"weight": ones(2, 3, 65536)}, "innermost"),
    ({"weight": ones(2, 5, 3)}, "weight must be 1 of"),
    ({"weight": ones(3)}, "2 or 3 dimensions"),
    ({"weight": [ones(3, 5), ones(5, 3).T]}, "all weights"),
    ({"bias": ones(2, 5)}, "bias must be a list"),
    ({"bias": [ones(5)]}, "bias must be 1 of"),
    (IN_BF16 | {"bias": [ones(2, 5, dtype=bfloat16)]}, "bias must be torch.float32"),
    (FOR_DW | {"x": ones(3, 4)}, "dense tensor's .T"),
    (FOR_DW | {"x": ones(4, 6)[:, :3].T}, "dense tensor's .T"),
    (FOR_DW | {"weight": ones(5, 4).T}, "weight must not be transposed"),
    (FOR_DW | {"weight": ones(3, 5)}, r"weight is \[M, N\]"),
    (FOR_DW | {"weight": ones(4, 0)}, "empty K or N"),
    (FOR_DW | {"weight": [ones(4, 5)] * 2}, "2 weights"),
    (FOR_DW | {"bias": [ones(2, 5)]}, "no bias"),
]


@pytest.mark.parametrize(("changes", "message"), MATMUL_REFUSALS)
def test_the_matmul_refuses(changes, message):
    with refusal(message):
        matmul(**{"x": ones(4, 3), "weight": ones(2, 3, 5), "counts": [1, 3]} | changes)


@pytest.mark.parametrize(("x", "message"), [(ones(4, 3), "x must be a list"), ([ones(2, 3)] * 2, "2 tensors as x")])
def test_the_matmul_takes_a_list_of_one_x(x, message):
    with refusal(message):
        npu_grouped_matmul(x, [ones(2, 3, 5)], group_list=torch.tensor([2, 4]), split_item=2, group_type=0)


@every_dtype
@pytest.mark.parametrize(
    ("shape", "index_dtype", "num_out_tokens", "kept"),
    [
        ((9, 3), torch.int64, None, 27),
        ((9, 3), int32, 0, 27),
        ((9,), int32, 99, 9),
        ((9, 3), torch.int64, 20, 20),
        ((9, 3), torch.int64, -4, 23),
    ],
)
def test_permute_and_its_gradient(shape, index_dtype, num_out_tokens, kept, dtype):
    tokens, indices = randn(5, 9, dtype=dtype).T, torch.randint(4, shape, dtype=index_dtype)
    rows, slots = permute(tokens, indices, num_out_tokens)
    (wide,), grad = widened(tokens), randn(kept, 5, dtype=dtype)
    expected, inverse = plain_permute(wide, indices)
    assert slots.dtype == int32
    assert slots.tolist() == inverse
    assert_rounded_once(rows, expected[:kept], dtype)
    (dtokens,), (dwide,) = torch.autograd.grad(rows, tokens, grad), torch.autograd.grad(expected[:kept], wide, grad)
    assert_rounded_once(dtokens, dwide, dtype)


@pytest.mark.parametrize(
    ("dtype", "probs_dtype"), [(float16, float16), (bfloat16, bfloat16), (bfloat16, float32), (float32, float32)]
)
@pytest.mark.parametrize(("picks", "kept"), [(3, 12), (3, 7), (1, 4), (None, 4), (None, 3)])
def test_unpermute_and_its_gradients(picks, kept, dtype, probs_dtype):
    rows, dy, slots = randn(kept, 5, dtype=dtype), randn(4, 5, dtype=dtype), torch.randperm(4 * (picks or 1)).int()
    inputs = [rows, randn(4, picks, dtype=probs_dtype)] if picks else [rows]
    y, wide = unpermute(rows, slots, *inputs[1:], restore_shape=[2, 2, 5]), widened(*inputs)
    expected = plain_unpermute(wide[0], slots, wide[1] if picks else ones(4, 1, dtype=float64))
    assert_rounded_once(y, expected, dtype)
    if picks and probs_dtype != dtype:
        with pytest.raises(RuntimeError, match="its gradient is spoilt"):
            y.backward(dy)
        return
    grads = torch.autograd.grad(y, inputs, dy), torch.autograd.grad(expected, wide, dy)
    for x, actual, reference in zip(inputs, *grads, strict=True):
        assert_rounded_once(actual, reference, x.dtype)


def test_a_weight_of_zero_hides_a_nan_in_the_forward_only():
    rows, slots, probs = torch.tensor([[2], [nan], [5]]), ints(0, 1), torch.tensor([[3.0, 0]])
    assert unpermute(rows, slots, probs).tolist() == [[6]]
    drows, dprobs = unpermute_grad(rows, ones(1, 1), slots, probs)
    torch.testing.assert_close(dprobs, torch.tensor([[2, nan]]), equal_nan=True)
    # No slot points at the last row.
    torch.testing.assert_close(drows, torch.tensor([[3], [0], [nan]]), equal_nan=True)


@pytest.mark.parametrize(("rows", "tokens", "width"), [(0, 0, 3), (0, 2, 3), (4, 0, 3), (4, 2, 0)])
def test_only_the_gradient_of_unpermute_refuses_a_zero_size(rows, tokens, width):
    y = unpermute(randn(rows, width), torch.arange(2 * tokens).int(), ones(tokens, 2))
    assert y.shape == (tokens, width)
    assert not y.any()
    with refusal("no input may be empty"):
        y.sum().backward()


ROWS, PICKS, SLOTS = ones(2, 3), ints(1, 0), ints(1, 0)
TOO_MANY = 2**24 - 1
PERMUTE_REFUSALS = [
    (permute, [ROWS, PICKS, None, True], "padded_mode"),
    (permute, [ROWS.double(), PICKS], "fp32 matrix"),
    (permute, [ROWS[..., None], PICKS], "fp32 matrix"),
    (permute, [ROWS, PICKS.float()], "int32 or int64"),
    (permute, [ROWS, ints(0, 1, 2, 3)], r"\[T, k\] or \[T\]"),
    (permute, [ROWS, PICKS.view(2, 1, 1)], r"\[T, k\] or \[T\]"),
    (permute, [ROWS[:0], PICKS[:0]], "no input may be empty"),
    (permute, [ROWS, ints(0).expand(2, 513)], "k is at most 512"),
    (permute, [ones(1).expand(TOO_MANY, 1), ints(0).expand(TOO_MANY)], r"T \* k must be below"),
    (permute, [ROWS, ints(0, -1)], "must not be negative"),
    (permute, [ROWS, ints(0, TOO_MANY)], "indices must be below"),
    (permute_grad, [ROWS, ROWS, PICKS, SLOTS, True], "padded_mode"),
    (permute_grad, [ROWS, ROWS.half(), PICKS, SLOTS], "grad_permuted_tokens must be"),
    (permute_grad, [ROWS, ROWS[:0], PICKS, SLOTS], "must not be empty"),
    (permute_grad, [ROWS, ROWS, PICKS, SLOTS.long()], "must be int32"),
    (unpermute, [ROWS, SLOTS, None, True], "padded_mode"),
    (unpermute, [ROWS.double(), SLOTS], "fp32 matrix"),
    (unpermute, [ROWS, SLOTS.long()], "must be int32"),
    (unpermute, [ROWS, SLOTS.view(2, 1)], r"must be int32 \[2\]"),
    (unpermute, [ROWS, SLOTS, ones(2, 2)], r"must be int32 \[4\]"),
    (unpermute, [ROWS, ints(0, -1)], "must not be negative"),
    (unpermute, [ROWS, ints(0).expand(TOO_MANY)], r"T \* k must be below"),
    (unpermute, [ROWS, SLOTS, ones(2)], r"probs must be \[T, k\]"),
    (unpermute, [ROWS, SLOTS, ones(2, 1, dtype=float64)], "or fp32"),
    (unpermute, [ROWS, ints(0).expand(513), ones(1, 513)], "k is at most 512"),
    (unpermute_grad, [ROWS, ROWS, SLOTS, ones(1, 2)], "grad_unpermuted_tokens must be"),
    (unpermute_grad, [ROWS, ROWS.half(), SLOTS], "grad_unpermuted_tokens must be"),
    (unpermute_grad, [ROWS, ROWS, ints(1, 1)], "a row twice"),
]


@pytest.mark.parametrize(("operator", "arguments", "message"), PERMUTE_REFUSALS)
def test_the_permutations_refuse(operator, arguments, message):
    with refusal(message):
        operator(*arguments)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: matmul(x, ones(2, 3, 5), [1, 1]),
        lambda x: matmul(ROWS.T, x, [1, 1], group_type=2),
        lambda x: permute_grad(ROWS, x, PICKS, SLOTS),
        lambda x: unpermute_grad(ROWS, x, SLOTS)[0],
    ],
)
def test_operators_without_a_derivative(call):
    y = call(randn(2, 3))
    with refusal("no derivative"):
        y.sum().backward()


def test_the_insides_of_the_operators_cost_nothing_but_the_group_list_must_be_on_the_device():
    tokens, probs, weight, counts = randn(2, 3), randn(2, 1), ones(2, 3, 5), torch.tensor([1, 1])
    with emulate_torch_ops() as costs:
        rows, slots = permute(tokens, PICKS)
        matmul(rows, weight, [], group_list=counts)
        unpermute(rows, slots, probs).sum().backward()
        with refusal("on the host"):
            matmul(rows, weight, [1, 1])
    assert costs == []
    torch.testing.assert_close(tokens.grad, probs.expand(2, 3))
