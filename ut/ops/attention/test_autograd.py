"""Second derivatives and torch.func, which fused attention refuses."""

import pytest
import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.ranks import run_ranks


def attend(x):
    return mm.flash_attention_forward(None, x, x, x, None)[0].sum() + x.pow(3).sum()


@pytest.mark.parametrize("function", [attend, torch.compile(attend, backend="eager")], ids=["eager", "compiled"])
def test_a_second_derivative_raises_and_the_first_is_unchanged(function):
    x = torch.randn(1, 2, 5, 4, requires_grad=True)
    (grad,) = torch.autograd.grad(function(x), x, create_graph=True)
    assert_close(grad, torch.autograd.grad(attend(x), x)[0], 1e-6)
    with pytest.raises(mm.UnsupportedError, match="second derivative"):
        torch.autograd.grad(grad.square().sum(), x)


def _under_ulysses():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ulysses_size=2)
    attention = models.build("llama").model.layers[0].self_attn
    local = mm.shard_batch(models.packed(models.documents([8])))
    x = attention.q_proj(torch.randn(1, 4, 72)).view(1, 9, 4, 8)
    out = mm.flash_attention_forward(None, x, x, x, None, batch_record=local["batch_record"])[0]
    (grad,) = torch.autograd.grad(out.sum() + x.pow(3).sum(), x, create_graph=True)
    with pytest.raises(mm.UnsupportedError, match="second derivative"):
        torch.autograd.grad(grad.sum(), attention.q_proj.weight)


def test_a_second_derivative_raises_where_the_inputs_are_not_saved():
    run_ranks(2, _under_ulysses)


@pytest.mark.parametrize("transform", [torch.func.grad, lambda f: lambda x: torch.func.vmap(f)(x[None])])
def test_function_transforms_are_refused(transform):
    with pytest.raises(mm.UnsupportedError, match=r"torch\.func"):
        transform(attend)(torch.randn(1, 2, 5, 4))
