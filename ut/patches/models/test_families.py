"""Every cell of the table in docs/models.md."""

import contextlib
from pathlib import Path

import pytest
import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.ranks import run_ranks
from ut.training.test_fsdp import assert_matches, step

COLUMNS = "padded", "packed", "generation", "sharded", "lora", "images"
_lines = (Path(__file__).parents[3] / "docs/models.md").read_text(encoding="utf-8").splitlines()
_rows = [[cell.strip(" `") for cell in line.split("|")[2:-1]] for line in _lines if "| yes |" in line]
TABLE = {family: dict(zip(COLUMNS, cells, strict=True)) for family, *cells in _rows}
FAMILIES = models.available(*TABLE)


def outcome(family, column):
    return {"yes": contextlib.nullcontext(), "refused": pytest.raises(mm.UnsupportedError)}[TABLE[family][column]]


def samples_of(family):
    media = [(4, 4), 1, (2, 2, 4)] if TABLE[family]["images"] else []
    samples = [models.sample(family, 2, *media, 6), models.sample(family, 5, seed=1)]
    return samples if media else [{name: x[name] for name in ("input_ids", "labels")} for x in samples]


def packed(family, model):
    if TABLE[family]["images"]:
        return mm.pack_samples(samples_of(family), model.config)
    return models.packed([sample["input_ids"][0] for sample in samples_of(family)])


@pytest.mark.parametrize("column", ["padded", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_training(patched, family, column):
    model, samples = models.build(family), samples_of(family)
    with outcome(family, column):
        loss = model(**mm.shard_batch(packed(family, model) if column == "packed" else models.collated(samples))).loss
        loss.backward()
        assert_matches((loss, models.gradients(model)), models.expected(family, samples))


@pytest.mark.parametrize("family", FAMILIES)
def test_generation(patched, family):
    inputs = models.collated(samples_of(family)[:1])
    del inputs["labels"]
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with outcome(family, "generation"):
        runs = (models.build(family, x).eval().generate(**inputs, **options) for x in ("flash_attention_2", "eager"))
        assert_close(*(torch.stack(run.logits) for run in runs), 2e-5)


def _sharded(column):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ulysses_size=2, ring_size=2, timeout=60)
    prepared = models.with_lora if column == "lora" else lambda model: model
    for family in (x for x in FAMILIES if column == "sharded" or TABLE[x]["sharded"] == "yes"):
        with outcome(family, column):
            model = mm.parallelize_model(prepared(models.build(family)), activation_checkpointing=True)
            expected = models.expected(family, samples_of(family), lora=column == "lora")
            assert_matches(step(model, [packed(family, model)]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("column", ["sharded", "lora"])
def test_sharded(column):
    run_ranks(4, _sharded, column)


@pytest.mark.parametrize("family", [x for x in FAMILIES if TABLE[x]["sharded"] != "yes"])
def test_lora_unsharded(patched, family):
    model, eager = (models.with_lora(models.build(family, x)) for x in ("flash_attention_2", "eager"))
    with outcome(family, "lora"):
        loss = model(**mm.shard_batch(models.collated(samples_of(family)))).loss
        loss.backward()
        assert_matches((loss, models.gradients(model)), models.reference(eager, samples_of(family)))
