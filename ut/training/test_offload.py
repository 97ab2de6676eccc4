"""Offloading changes no result, and leaves on the device only what the next layers need.

On a CPU the host's tensors are copies in the same memory, so this tests the order of events and not the streams.
"""

import functools
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mm_fsdp_ops as mm
from mm_fsdp_ops.core.devices import default_device
from mm_fsdp_ops.training import offload
from ut import models
from ut.ranks import run_ranks

DOCS = models.documents([25, 7, 6])
BOTH = {"activation_checkpointing": True, "offload_activations": True}


def _same_gradients(sizes, backend, options):
    mm.apply_transformers_attention_patch(backend)
    mm.init_parallel_state(**sizes)
    model = mm.parallelize_model(models.build("llama").train(), check=False, **BOTH | options)
    with mm.record_routes() as routes:
        losses = [model(**mm.shard_batch(models.packed(DOCS))).loss / 2 for _ in range(2)]
        for loss in losses:
            loss.backward()
    assert len(routes) == (4 if options.get("skip_flash_attn_recompute") else 8)
    mm.clip_grad_norm(model, torch.inf)
    grads = {name: x.grad.to(default_device()).full_tensor().cpu() for name, x in model.named_parameters()}
    models.assert_same_gradients(grads, models.expected("llama", DOCS)[1])


KEEP = {"skip_flash_attn_recompute": True}


@pytest.mark.parametrize(
    ("sizes", "backend", "options"),
    [
        ({"ring_size": 2}, "npu-emulated", KEEP),
        ({"ulysses_size": 2}, "torch", KEEP),
        ({}, "torch", {"offload_weights": True}),
    ],
)
def test_gradients(sizes, backend, options):
    run_ranks(2, _same_gradients, sizes, backend, options)


@pytest.mark.parametrize("device", [pytest.param(x, marks=getattr(pytest.mark, x)) for x in ("cuda", "npu")])
def test_gradients_on_an_accelerator(device):
    run_ranks(1, _same_gradients, {}, "auto", KEEP | {"offload_weights": True})


def _lifetimes():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(device_type="cpu")
    with pytest.raises(mm.InputError, match="activation_checkpointing=True"):
        mm.parallelize_model(models.build("llama"), offload_activations=True)
    model = mm.parallelize_model(models.build("llama", num_hidden_layers=4).train(), **BOTH | KEEP)
    storages, blocks, on_device = [], weakref.WeakSet(), []
    for layer in model.model.layers:
        layer.self_attn.o_proj.register_forward_pre_hook(
            lambda _, x: storages.append(weakref.ref(x[0].untyped_storage()))
        )
        layer.register_forward_hook(lambda _, x, y: storages.append(weakref.ref(x[0].untyped_storage())))
        layer.input_layernorm.register_forward_hook(
            lambda *_: on_device.append(sum(x._on_device is not None for x in blocks))
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            offload._Block, "__init__", lambda x, *a, init=offload._Block.__init__: init(x, *a) or blocks.add(x)
        )
        gc.disable()
        try:
            loss = model(**mm.shard_batch(models.packed(DOCS))).loss
            assert [x() is not None for x in storages] == [False] * 6 + [True] * 2
            each = len(blocks) // 4
            loss.backward()
            # A layer's input has been lent out by then. Its attention results and all of the next layer's are ready.
            assert on_device[4:] == [2 * each - 1] * 3 + [each - 1]
            assert not blocks
        finally:
            gc.enable()


def test_tensors_leave_the_device_and_come_back_a_layer_early():
    run_ranks(1, _lifetimes)


@pytest.mark.parametrize("later_layers", [0, 2])
def test_an_input_that_is_changed_in_place_is_refused(later_layers):
    run = functools.partial(offload.Offloader(torch.device("cpu")).checkpoint, checkpoint, use_reentrant=False)
    x = run(lambda x: x.add_(1).sin(), torch.randn(5, requires_grad=True) * 2)
    for _ in range(later_layers):
        x = run(torch.sin, x)
    with pytest.raises(mm.UnsupportedError, match="in place"):
        x.sum().backward()
