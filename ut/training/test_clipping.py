"""`clip_grad_norm` in one process. test_expert_parallel.py takes it across meshes."""

import math

import pytest
import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close


def _with_gradients(dtype=torch.float32):
    model = torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.Linear(3, 3)).to(dtype)
    for weight in model[0].parameters():
        weight.grad = torch.randn_like(weight)
    return model, [x.grad.double() for x in model[0].parameters()]


@pytest.mark.parametrize("limit", [0.1, 1e6, math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_norm_and_the_gradients(limit, dtype):
    model, before = _with_gradients(dtype)
    norm = sum(x.square().sum() for x in before).sqrt()
    assert_close(mm.clip_grad_norm(model, limit), norm, 1e-5)
    for weight, grad in zip(model[0].parameters(), before, strict=True):
        assert_close(weight.grad, grad * min(1, limit / norm), 4 * torch.finfo(dtype).eps + 1e-5)


def test_a_long_gradient_loses_no_precision():
    model = torch.nn.ParameterList([torch.empty(2**24 + 5)])
    model[0].grad = torch.randn_like(model[0])
    assert_close(mm.clip_grad_norm(model, math.inf), model[0].grad.double().norm(), 1e-6)


def test_no_gradients_and_bad_arguments():
    model = torch.nn.Linear(2, 2)
    assert mm.clip_grad_norm(model, 1) == 0
    for limit in 0, -1, math.nan, None:
        with pytest.raises(mm.InputError, match="max_norm"):
            mm.clip_grad_norm(model, limit)
    with pytest.raises(mm.InputError, match="not its parameters"):
        mm.clip_grad_norm(model.parameters(), 1)
