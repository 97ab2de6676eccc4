"""`parallelize_model`'s options that trade memory, traffic and precision."""

import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import mm_fsdp_ops as mm
from mm_fsdp_ops.training import fsdp
from ut.ranks import run_ranks


def _sharded_after_forward():
    mm.init_parallel_state(timeout=60)
    sharded = []
    for options in {}, {"reshard_after_forward": False}:
        model = mm.parallelize_model(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), [nn.Linear], **options)
        out = model(torch.ones(2))
        sharded.append([isinstance(layer.weight, DTensor) for layer in model])
        out.sum().backward()
    return sharded


def test_layers_keep_their_gathered_weights_only_when_asked():
    assert run_ranks(2, _sharded_after_forward) == [[[True, True], [False, False]]] * 2


def _mean_gradient(inputs):
    mm.init_parallel_state(timeout=60)
    model = mm.parallelize_model(nn.Linear(1, 2, bias=False), param_dtype=torch.bfloat16)
    model(torch.tensor([[inputs[dist.get_rank()]]])).sum().backward()
    return model.weight.grad.full_tensor().flatten().tolist()


def test_bf16_gradients_are_reduced_in_fp32():
    inputs = 1.0, 2.0**-10  # They are the ranks' gradients too. bf16 holds each, and not their sum.
    assert run_ranks(2, _mean_gradient, inputs) == [[sum(inputs) / 2] * 2] * 2


@pytest.mark.parametrize(
    ("ranks", "torch_release", "nccl", "summed"),
    [
        (1, "2.7.1", (2, 26, 2), True),
        (2, "2.7.1", (2, 26, 2), False),
        (1, "2.11.0", (2, 28, 9), False),
        (1, "2.9.0", (2, 29, 7), False),
    ],
)
def test_nccl_is_not_asked_for_a_mean_that_it_would_leave_unwritten(monkeypatch, ranks, torch_release, nccl, summed):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(torch_release))
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: nccl)
    assert fsdp._nccl_drops_elements(types.SimpleNamespace(device_type="cuda", shape=(4, ranks))) is summed


def _seeded_by_rank():
    mm.init_parallel_state(device_type="cpu")
    layers = []
    for seed in dist.get_rank(), 0:
        torch.manual_seed(seed)
        layers.append(nn.Linear(3, 4))
    assert torch.equal(mm.parallelize_model(layers[0]).weight.full_tensor(), layers[1].weight)
    with pytest.raises(mm.InputError, match="different sizes"):
        mm.parallelize_model(nn.Linear(3, 4 + dist.get_rank()))


def test_ranks_start_from_rank_zeros_weights():
    run_ranks(2, _seeded_by_rank)


def _abandoned_step(switch):
    mm.init_parallel_state(dp_replicate_size=2 if switch == "set_requires_all_reduce" else 1, timeout=60)
    model = nn.Sequential(nn.Linear(1, 2, bias=False))
    model[0].unused = nn.Parameter(torch.ones(2))
    mm.parallelize_model(model, [nn.Linear], param_dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), foreach=True)

    def micro_batch(value, is_last=False):
        getattr(model, switch)(is_last)
        model(torch.tensor([[value]])).sum().backward()

    micro_batch(64.0)
    optimizer.zero_grad()
    micro_batch(1.0)
    micro_batch(2.0)
    micro_batch(4.0, is_last=True)
    assert model[0].weight.grad.full_tensor().tolist() == [[7.0]] * 2
    assert model[0].unused.grad is None

    micro_batch(1.0)
    optimizer.zero_grad(set_to_none=False)
    with pytest.raises(mm.UnsupportedError, match="set_to_none"):
        micro_batch(1.0, is_last=True)


@pytest.mark.parametrize("switch", ["set_requires_gradient_sync", "set_requires_all_reduce"])
def test_zero_grad_reaches_gradients_that_are_not_reduced_yet(switch):
    if switch == "set_requires_all_reduce" and torch.__version__ < "2.8":
        pytest.skip("gloo cannot run HSDP in this release")
    run_ranks(2, _abandoned_step, switch)
