"""What a model makes of shard_batch's result, whole or in part."""

import importlib
import math
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.ranks import run_ranks

DOCS = models.documents([19, 7, 12])


def on_a_ring(function):
    run_ranks(2, _on_a_ring, function)


def _on_a_ring(function):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2, timeout=60)
    function()


def _parts():
    model = models.build("llama")
    for docs in DOCS, models.documents([30, 4]):
        local = mm.shard_batch(models.packed(docs))
        some = {name: local[name] for name in ("input_ids", "position_ids", "labels")}
        for part in some, {name: x.clone() for name, x in some.items()}, {"input_ids": local["input_ids"]}:
            with pytest.raises(mm.InputError, match="Pass the whole result"):
                model(**part)
    for name in "shift_labels", "num_items_in_batch":
        with pytest.raises(mm.InputError, match=f"but no {name}"):
            model(**{key: x for key, x in local.items() if key != name})
    for kept in 3, torch.tensor([0, 1]):
        with pytest.raises(mm.UnsupportedError, match="logits_to_keep"):
            model(**local, logits_to_keep=kept)
    alone = model(DOCS[0][None], position_ids=torch.arange(19)[None]).logits  # One rank's shard was just this.
    assert_close(alone, models.build("llama", "eager")(DOCS[0][None]).logits, 2e-5)


def test_a_part_of_the_result_is_refused():
    on_a_ring(_parts)


def test_a_packed_result_is_refused_without_its_positions_or_a_second_time(patched):
    local = mm.shard_batch(models.packed(DOCS))
    with pytest.raises(mm.InputError, match="Pass the whole result"):
        models.build("llama")(**local | {"position_ids": None})
    with pytest.raises(mm.InputError, match="Call shard_batch once"):
        mm.shard_batch(local)


def _left_padded():
    for family in "opt", "gpt2":
        local = mm.shard_batch(models.padded(DOCS, "left"))
        loss = models.build(family)(**local).loss
        dist.all_reduce(mean := loss.detach() / 2)
        assert_close(mean, models.expected(family, DOCS)[0], 1e-5)
    with pytest.raises(mm.UnsupportedError, match="skips padding inside"):
        models.build("opt")(
            **mm.shard_batch({"input_ids": DOCS[1][None], "attention_mask": (torch.arange(7) != 3)[None]})
        )


def test_positions_start_at_the_first_real_token():
    on_a_ring(_left_padded)


def test_offsets_alone_restart_learned_positions(patched):
    batch = {name: x for name, x in models.with_offsets(DOCS).items() if name not in ("position_ids", "labels")}
    eager = models.build("gpt2", "eager")
    assert_close(models.build("gpt2")(**batch).logits[0], torch.cat([eager(x[None]).logits[0] for x in DOCS]), 2e-5)


def _noise():
    model, seen = models.build("llama", hidden_size=32, num_attention_heads=4, num_key_value_heads=2), []
    embeddings = model.get_input_embeddings()
    embeddings.neftune_noise_alpha = 5
    home = importlib.import_module(
        f"transformers.{'trainer_utils' if models.VERSION < (5, 0) else 'integrations.neftune'}"
    )
    handle = embeddings.register_forward_hook(home.neftune_post_forward_hook)
    embeddings.register_forward_hook(lambda _, inputs, output: seen.append(output - embeddings.weight[inputs[0]]))
    local = mm.shard_batch(models.packed(models.documents([64])))
    model(**local)
    assert 0.99 < seen[0].abs().max() / (5 / math.sqrt(64 * 32)) < 1.001
    dist.all_gather_object(both := [None, None], seen[0].detach().flatten())
    assert torch.corrcoef(torch.stack(both))[0, 1].abs() < 0.15
    handle.remove()
    model(**local)
    assert not seen[1].any()


def test_neftune_has_the_noise_of_the_whole_row():
    on_a_ring(_noise)


def _in_a_worker():
    multiprocessing.current_process().daemon = False  # Or this rank could start no worker.
    loader = DataLoader(
        [0], collate_fn=lambda _: mm.shard_batch(models.packed(DOCS)), num_workers=1, multiprocessing_context="fork"
    )
    with pytest.raises(mm.UnsupportedError, match="in the training loop"):
        next(iter(loader))


def test_a_loaders_worker_is_refused():
    run_ranks(2, _on_a_ring, _in_a_worker, fresh=True)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_stock_attention_takes_a_packed_batch_only_where_it_finds_the_documents(patched, implementation):
    model, batch = models.build("llama", implementation), models.packed(DOCS)
    assert_close(model(**mm.shard_batch(batch)).loss, models.expected("llama", DOCS)[0], 1e-5)
    masked = batch | {"attention_mask": torch.ones_like(batch["input_ids"])}
    for unsound in masked, {name: x for name, x in masked.items() if name != "labels"}:
        with pytest.raises(mm.UnsupportedError, match="did not keep the packed documents apart"):
            model(**mm.shard_batch(unsound))
    with pytest.raises(mm.UnsupportedError, match="mixes tokens"):
        models.build("minimax", implementation)(**mm.shard_batch(batch))


def test_without_the_patch_a_mask_of_ones_is_dropped():
    batch = models.packed(DOCS) | {"attention_mask": torch.ones(1, 38)}
    assert_close(models.build("llama", "sdpa")(**mm.shard_batch(batch)).loss, models.expected("llama", DOCS)[0], 1e-5)
