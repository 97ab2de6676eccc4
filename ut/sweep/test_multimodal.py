"""Every multimodal family matches eager attention on each sample alone, packed and on a ring, or is refused."""

import csv
import pickle
from pathlib import Path

import pytest
import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.ranks import run_ranks
from ut.sweep import media
from ut.sweep.outcomes import MATCHES, RECORDED_ON, REFUSED
from ut.training.test_fsdp import assert_matches, step

pytestmark = pytest.mark.slow
UNTRIED = "untried"
"""The stock model does not run when shrunk, or takes no made-up image or sound."""


def recorded():
    with Path(__file__).with_name("multimodal.csv").open(encoding="utf-8") as lines:
        return dict(list(csv.reader(lines))[1:])


def _on_a_ring(family, pickled):
    samples, expected = pickle.loads(pickled)
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2, timeout=60)
    model = mm.parallelize_model(media.build(family, "flash_attention_2"), check=False)
    assert_matches(step(model, [mm.pack_samples(samples, model.config)]), expected)


def outcome_of(family):
    try:
        eager = media.build(family, "eager")
        samples = media.samples_for(eager)
        expected = models.reference(eager, samples)
    except Exception:
        return UNTRIED
    with mm.apply_transformers_attention_patch():
        try:
            model = media.build(family, "flash_attention_2")
            loss = model(**mm.shard_batch(mm.pack_samples(samples, model.config))).loss
        except mm.UnsupportedError:
            return REFUSED
        loss.backward()
        assert_matches((loss, models.gradients(model)), expected)
        mm.check_model(model)
        first = {name: value for name, value in samples[0].items() if name != "labels"}
        alone = first | {"attention_mask": torch.ones_like(first["input_ids"]), "use_cache": False}
        for batch in alone, mm.shard_batch(mm.pack_samples([first], model.config)):
            assert_close(model(**batch).logits, eager(**alone).logits, 1e-4)
    run_ranks(2, _on_a_ring, family, pickle.dumps((samples, expected)))
    return MATCHES


@pytest.mark.parametrize("family", media.FAMILIES)
def test_family(family):
    outcome = outcome_of(family)
    if models.VERSION == RECORDED_ON:
        assert outcome == recorded()[family], "If this change is meant, edit multimodal.csv."
