"""The balancing loss under `shard_batch`, against the stock model on the whole batch in one process."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import transformers

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from ut import models, moe
from ut.ranks import run_ranks


def _expected(samples):
    eager = moe.build("qwen3_moe", "eager")
    output = moe.stock_step(eager, samples)
    return output.loss, output.aux_loss, models.gradients(eager)


def _assert_same(model, batches, expected, **keywords):
    model.zero_grad()
    count, total = mm.count_targets(batches), torch.zeros(())
    for batch in batches:
        output = model(**mm.shard_batch(batch, num_items_in_batch=count), **keywords)
        output[0].backward()
        total += output[0].detach()
        assert_close(output[1], expected[1], 1e-5, "balancing loss")
    if dist.is_initialized():
        dist.all_reduce(total := total / dist.get_world_size())
    assert_close(total, expected[0], 1e-5, "loss")
    models.assert_same_gradients(models.gradients(model), expected[2])


def _padded(samples, pads):
    return {name: torch.nn.functional.pad(x, (0, pads)) for name, x in models.collated(samples).items()}


@pytest.mark.parametrize("return_dict", [True, False])
def test_it_does_not_grow_with_accumulation(patched, return_dict):
    samples, model = moe.samples("qwen3_moe", [7, 3]), moe.build("qwen3_moe")
    batch = mm.pack_samples(samples, model.config)
    _assert_same(model, [batch] * 4, _expected(samples), return_dict=return_dict)


def test_micro_batches_weigh_by_their_targets(patched):
    parts, model = [moe.samples("qwen3_moe", [length]) for length in (2, 6)], moe.build("qwen3_moe")
    batches = [mm.pack_samples(x, model.config) for x in parts]
    loss = sum(model(**mm.shard_batch(x, num_items_in_batch=mm.count_targets(batches))).loss for x in batches)
    assert_close(loss, (_expected(parts[0])[0] + 5 * _expected(parts[1])[0]) / 6, 1e-5)


def _padding(ring):
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(ring_size=ring)
    model, samples = mm.parallelize_model(moe.build("qwen3_moe"), check=False), moe.samples("qwen3_moe", [5])
    expected = _expected(samples)
    for pads in 0, 3:  # The second replica has nothing: first as an empty pack, and then as a row of padding.
        nothing = {name: x * 0 for name, x in _padded(samples, 0).items()} if pads else mm.pack_samples([], model)
        _assert_same(model, [nothing if state.dp_rank else _padded(samples, pads)], expected)


@pytest.mark.parametrize(("world", "ring"), [(1, 1), (2, 1), (2, 2), pytest.param(4, 2, marks=pytest.mark.slow)])
def test_padding_and_fillers_are_left_out(world, ring):
    run_ranks(world, _padding, ring)


def _foreign_losses():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2)
    model = moe.build("qwen3_moe")
    local = mm.shard_batch(models.packed(models.documents([5, 8])))
    output = model(**local)
    with pytest.raises(mm.UnsupportedError, match="its own tokens alone"):
        output.router_logits[0].logsumexp(-1).square().mean().backward()
    with pytest.raises(mm.UnsupportedError, match="return_dict=True"):
        model.model(**local, return_dict=False)
    family = transformers.models.qwen3_moe.modeling_qwen3_moe
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(family, "load_balancing_loss_func", lambda logits, *_: logits[0].var())
        with pytest.raises(mm.UnsupportedError, match="its own tokens alone"):
            model(**local)


def test_another_loss_on_a_shards_router_logits_is_refused():
    run_ranks(2, _foreign_losses)


def test_another_balancing_loss_is_kept_only_for_a_whole_step(monkeypatch):
    family = transformers.models.qwen3_moe.modeling_qwen3_moe
    monkeypatch.setattr(family, "load_balancing_loss_func", lambda logits, *_: logits[0].var())
    samples = moe.samples("qwen3_moe", [6])
    expected = _expected(samples)
    with mm.apply_transformers_attention_patch():
        model = moe.build("qwen3_moe")
        _assert_same(model, [models.collated(samples)], expected)
        with pytest.raises(mm.UnsupportedError, match="no sum over tokens"):
            _assert_same(model, [models.collated(samples)] * 2, expected)


@pytest.mark.parametrize("weight", [0.0, 0.001])
def test_a_subclass_may_keep_the_balancing_loss_but_not_add_to_it(patched, weight):
    class Own(transformers.Qwen3MoeForCausalLM):
        @classmethod
        def _can_set_experts_implementation(cls):  # transformers 5.5 would look for the experts in this file.
            return True

        def forward(self, **keywords):
            output = super().forward(**keywords)
            if output.router_logits is not None:
                output.loss = output.loss + weight * torch.cat(output.router_logits).logsumexp(-1).mean()
            return output

    stock, samples = moe.build("qwen3_moe"), moe.samples("qwen3_moe", [6])
    (model := Own(stock.config)).load_state_dict(stock.state_dict())
    with pytest.raises(mm.UnsupportedError, match="no sum over tokens") if weight else contextlib.nullcontext():
        _assert_same(model, [models.collated(samples)] * 2, _expected(samples))


def test_reentrant_checkpointing_trains_the_router_or_is_refused(patched):
    model, samples = moe.build("qwen3_moe"), moe.samples("qwen3_moe", [6])
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(mm.UnsupportedError, match="use_reentrant"):
        model(**mm.shard_batch(models.collated(samples)))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    _assert_same(model, [models.collated(samples)], _expected(samples))
