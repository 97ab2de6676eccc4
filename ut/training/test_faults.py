"""Bad sizes, bad batches and dead ranks: an error on every rank, and no hang."""

import os

import pytest
import torch
import torch.distributed as dist

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.ranks import KILLED_ON_PURPOSE, run_ranks


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"ring_size": 2}, "does not divide the world size, 1"),
        ({"ulysses_size": 0}, "ulysses_size has 0"),
        ({"dp_replicate_size": 1.0}, "dp_replicate_size has 1.0"),
        ({"extra_parallel_sizes": (2,)}, "add none"),
        ({"ring_engine": "megatron"}, "ring_engine"),
    ],
)
def test_sizes_that_do_not_fit(sizes, message):
    with pytest.raises(mm.InputError, match=message):
        mm.init_parallel_state(**sizes)


def test_one_plain_process_can_start_and_end_twice():
    for _ in range(2):
        with pytest.raises(mm.InputError, match="Call init_parallel_state"):
            mm.parallelize_model(torch.nn.Linear(2, 2))
        state = mm.init_parallel_state(device_type="cpu")
        try:
            assert (state.dp_rank, state.dp_size) == (0, 1)
            with pytest.raises(mm.InputError, match="already exists"):
                mm.init_parallel_state()
            with pytest.raises(mm.InputError, match="Block"):
                mm.parallelize_model(torch.nn.Linear(2, 2), ["Block"])
        finally:
            mm.destroy_parallel_state()


IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([IDS], "dictionary"),
        ({"labels": IDS}, "input_ids is NoneType"),
        ({"input_ids": IDS[0]}, r"input_ids is \(4,\)"),
        ({"input_ids": IDS[:, :0]}, "non-empty"),
        ({"input_ids": IDS, "labels": IDS[:, 1:]}, r"labels is \(1, 3\)"),
        ({"input_ids": IDS, "position_ids": IDS[0]}, r"position_ids is \(4,\)"),
        ({"input_ids": IDS, "cu_seq_lens_q": [0, 5]}, "ends at 5"),
        ({"input_ids": IDS, "labels": IDS, "num_items_in_batch": -1}, "count of targets"),
    ],
)
def test_bad_batches(batch, message):
    with pytest.raises(mm.InputError, match=message):
        mm.shard_batch(batch)


@pytest.mark.parametrize(("lengths", "targets"), [([8], 7), ([3, 5], 6)])
def test_no_target_crosses_a_boundary_and_the_batch_is_left_alone(lengths, targets):
    batch = models.packed(models.documents(lengths))
    before = {name: x.clone() for name, x in batch.items()}
    local = mm.shard_batch(batch)
    assert (local["shift_labels"] != -100).sum() == local["num_items_in_batch"] == mm.count_targets([batch]) == targets
    assert all(torch.equal(batch[name], before[name]) for name in batch.keys() | before.keys())


def _refusals():
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(ring_size=2, timeout=30)
    stray = int(dist.get_rank() == 3)  # The first group is sound, and must not be left waiting.
    good = models.packed(models.documents([3, 5]))
    for other in models.documents([4, 4]), models.documents([3, 5], seed=1):
        with pytest.raises(mm.InputError, match="Ranks 2 and 3 share a sequence"):
            mm.shard_batch(models.packed(other) if stray else good)
    with pytest.raises(mm.InputError, match=r"labels is \(1, 4\)"):
        mm.shard_batch(good | {"labels": IDS} if stray else good)
    with pytest.raises(mm.UnsupportedError, match="4-D"):
        mm.shard_batch(good | {"attention_mask": torch.ones(1, 1, 8, 8)})
    with pytest.raises(mm.InputError, match="sharded already"):
        mm.shard_batch(mm.shard_batch(good), check=False)
    with pytest.raises(mm.UnsupportedError, match=r"layers\.0\.self_attn"):
        mm.parallelize_model(models.build("minimax"))

    local = mm.shard_batch(good)
    dynamic = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    for model, message in [
        (models.build("minimax"), "mixes tokens"),
        (models.build("llama", "sdpa"), "runs sdpa attention"),
        (models.build("bart"), "derives positions"),
        (models.build("llama", max_position_embeddings=4, **dynamic), "dynamic RoPE"),
    ]:
        with pytest.raises(mm.UnsupportedError, match=message):
            model(**local)
    with pytest.raises(mm.UnsupportedError, match="cross attention"):
        models.build("gpt2", add_cross_attention=True)(**local, encoder_hidden_states=torch.ones(1, 4, 48))
    model = models.build("llama", **dynamic)  # Below its limit the scaling does nothing, so it is exact.
    assert_close(mm.gather_sequence(model(**local).logits, local), model(**good).logits, 1e-5)
    with pytest.raises(mm.InputError, match="shard is 1 x 4"):
        mm.gather_sequence(torch.ones(1, 8), local)
    with pytest.raises(mm.UnsupportedError, match="sliding window"):
        models.build("mistral")(**mm.shard_batch(good | {"attention_mask": torch.tensor([[1, 1, 1, 1, 0, 1, 1, 1]])}))
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None, "batch_record": None}), with_kwargs=True
    )
    with pytest.raises(mm.UnsupportedError, match="LlamaModel hands neither"):
        model(**local)
    mm.destroy_parallel_state()
    return state.dp_rank, dist.is_initialized()


def test_gather_sequence_zeroes_padding_without_context_parallelism_too():
    local = mm.shard_batch({"input_ids": IDS, "attention_mask": torch.tensor([[1, 1, 0, 0]])})
    assert mm.gather_sequence(IDS[..., None], local).flatten().tolist() == [5, 6, 0, 0]


def test_every_rank_refuses():
    assert run_ranks(4, _refusals) == [(0, False), (0, False), (1, False), (1, False)]


def _one_rank_stops(sizes, how):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(**sizes, timeout=3)
    model, local = models.build("llama"), mm.shard_batch(models.packed(models.documents([12])))
    if dist.get_rank() == 1:
        return os._exit(KILLED_ON_PURPOSE) if how == "dies" else None
    with pytest.raises(RuntimeError):
        model(**local).loss.backward()
    return "raised"


@pytest.mark.parametrize("how", ["dies", "stalls"])
@pytest.mark.parametrize("sizes", [{"ring_size": 3}, {"ulysses_size": 3}])
def test_the_others_end_when_one_rank_stops(sizes, how):
    assert run_ranks(3, _one_rank_stops, sizes, how, timeout=60, fresh=True) == ["raised", None, "raised"]
