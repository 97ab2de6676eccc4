"""An input that a model reads only together with its media is served or refused, and never skipped."""

import pytest
import torch

import mm_fsdp_ops as mm
from ut import models
from ut.ranks import run_ranks
from ut.sweep import media
from ut.training.test_fsdp import assert_matches

pytestmark = pytest.mark.skipif(models.VERSION < (5, 27), reason="the sweep shrinks that release's models")


def model_and_samples(family):
    model = media.build(family, "flash_attention_2")
    return model, media.samples_for(model)


@pytest.mark.parametrize("count", [1, 3])
def test_router_labels_beside_a_pack_are_refused(patched, count):
    model, samples = model_and_samples("granite_docling")
    batch = mm.pack_samples(samples[:count], model) | {"router_labels": torch.ones(count)}
    for given in batch, mm.shard_batch(batch):
        with pytest.raises(mm.UnsupportedError, match="Leave out router_labels"):
            model(**given)


@pytest.mark.parametrize("label", [1, 1.0, torch.ones(1)], ids=repr)
def test_router_labels_in_a_sample_are_refused(patched, label):
    model, samples = model_and_samples("granite_docling")
    samples[0]["router_labels"] = label
    with pytest.raises(mm.UnsupportedError, match="Leave out router_labels"):
        model(**mm.shard_batch(mm.pack_samples(samples, model)))


def test_router_labels_are_served_on_plain_rows(patched):
    model, samples = model_and_samples("granite_docling")
    batch = samples[0] | {"router_labels": torch.ones(1)}
    torch.testing.assert_close(model(**batch).loss, media.build("granite_docling", "eager")(**batch).loss)


def _router_labels_beside_a_replica_with_text():
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(timeout=30)
    model, samples = model_and_samples("granite_docling")
    with pytest.raises(mm.UnsupportedError, match="Leave out router_labels"):
        model(**samples[state.dp_rank], router_labels=torch.ones(1))


def test_router_labels_are_refused_where_replicas_may_share_media():
    run_ranks(2, _router_labels_beside_a_replica_with_text)


def _grounding_indices():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2, timeout=30)
    model, samples = model_and_samples("molmo3")
    for batch in mm.pack_samples(samples, model), samples[0]:
        indices = torch.zeros(*batch["input_ids"].shape, 3, dtype=torch.long)
        with pytest.raises(mm.UnsupportedError, match="Leave out grounding_indices"):
            model(**mm.shard_batch(batch | {"grounding_indices": indices}))


def test_an_input_that_copies_features_to_text_tokens_is_refused():
    run_ranks(2, _grounding_indices)


def test_a_switch_beside_a_pack_reaches_the_tower(patched):
    """On its fine route, Granite-Docling gives a tile 4 features in the place of 1."""
    model, samples = model_and_samples("granite_docling")
    ids = torch.tensor([[3, *[model.config.image_token_id] * 8, 4, 5]])
    sample = samples[0] | {"input_ids": ids, "labels": ids}
    loss = model(**mm.shard_batch(mm.pack_samples([sample, samples[1]], model) | {"fine_route": True})).loss
    loss.backward()
    expected = models.reference(media.build("granite_docling", "eager"), [sample | {"fine_route": True}, samples[1]])
    assert_matches((loss, models.gradients(model)), expected)


def test_two_images_that_see_each_other_across_text_are_refused(patched):
    model, samples = model_and_samples("molmo2")
    token = model.config.image_token_id
    ids = torch.tensor([[3, *[token] * 4, 4, 5, *[token] * 4, 6, 7]])
    twice = {name: torch.cat([value, value]) for name, value in samples[0].items()}
    samples[0] = twice | {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == token).long()}
    with pytest.raises(mm.UnsupportedError, match="a pattern of its own"):
        model(**mm.shard_batch(mm.pack_samples(samples, model)))
