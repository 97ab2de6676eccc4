"""Models with sparse attention, against eager on each document alone."""

import importlib

import peft
import pytest
import torch
import transformers

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.sparse_attention import schedule
from mm_fsdp_ops.ops.verification import assert_close
from mm_fsdp_ops.patches.transformers import sparse_functions
from mm_fsdp_ops.patches.transformers.structure import windows_of
from ut import models
from ut.ranks import run_ranks
from ut.sweep import media
from ut.sweep.shrink import build
from ut.training.test_fsdp import assert_matches, step
from ut.training.test_loop_on_device import on_each_device

pytestmark = pytest.mark.skipif(models.VERSION < (5, 27), reason="older releases have other indexers, or none")
ONE_OF_EACH_FORM = "glm_moe_dsa", "qwen4_moe_text", "deepseek_v4", "minimax_m3_vl_text"
DOCUMENTS = models.documents([41, 3, 12])
OURS = "flash_attention_2"


@pytest.fixture(autouse=True)
def _far_queries_in_short_documents(monkeypatch):
    monkeypatch.setitem(schedule.COPY_IN_HEADS, "cpu", 2)


def assert_exact(model, batch, eager):
    model.zero_grad()
    loss = model(**mm.shard_batch(batch)).loss
    loss.backward()
    assert_matches((loss, models.gradients(model)), models.reference(eager, DOCUMENTS))


@pytest.mark.parametrize("family", ONE_OF_EACH_FORM)
def test_padded_rows_and_generation(patched, family):
    model, eager = build(family, OURS), build(family, "eager")
    with mm.record_routes() as routes:
        assert_exact(model, models.padded(DOCUMENTS, "left"), eager)
    assert "gather" in {route.kernel for route in routes}
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for cache in {}, {"cache_implementation": "static", "disable_compile": True}:
        ours, right = (each.eval().generate(DOCUMENTS[2][None], **options, **cache) for each in (model, eager))
        assert_close(ours.logits[-1], right.logits[-1], 1e-4)
    assert model.config._attn_implementation == OURS

    assert model(DOCUMENTS[2][None]).past_key_values is not None
    with torch.no_grad(), mm.record_routes() as routes:
        model(**models.padded(DOCUMENTS, "left"))
    assert "gather" in {route.kernel for route in routes}  # An evaluation does not take square memory.


def _from_load_model(folders, backend, sizes):
    mm.apply_transformers_attention_patch(backend)
    state = mm.init_parallel_state(*sizes, extra_parallel_sizes=[2], timeout=60)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(schedule.COPY_IN_HEADS, state.device.type, 2)
        for folder in folders:
            eager = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
            options = {"activation_checkpointing": True, "skip_flash_attn_recompute": sizes == (1, 2), "check": False}
            model = mm.load_model(folder, expert_parallel=True, **options)
            mm.fuse_model(model)
            for documents in DOCUMENTS, models.documents([2]):
                model.zero_grad()
                loss = model(**mm.shard_batch(models.packed(documents), windows=windows_of(model.config))).loss
                loss.backward()
                torch.distributed.all_reduce(loss := loss.detach() / (sizes[0] * sizes[1]))
                assert_matches((loss, models.gradients(model)), models.reference(eager, documents))


def on_a_mesh(tmp_path, families, backend, sizes):
    for family in families:
        build(family, "eager").save_pretrained(tmp_path / family)
    run_ranks(sizes[0] * sizes[1], _from_load_model, [str(tmp_path / family) for family in families], backend, sizes)


def test_a_ring_of_two(tmp_path):
    on_a_mesh(tmp_path, ["deepseek_v4"], "torch", (1, 2))


@pytest.mark.slow
def test_each_form_from_load_model_on_two_by_two(tmp_path):
    on_a_mesh(tmp_path, (*ONE_OF_EACH_FORM, "dots3_note_text"), "npu-emulated", (2, 2))


def _with_images(folder):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2, extra_parallel_sizes=[2], timeout=60)
    eager = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    samples, model = media.samples_for(eager), mm.load_model(folder, expert_parallel=True, check=False)
    mm.fuse_model(model)
    assert_matches(step(model, [mm.pack_samples(samples, model.config)]), models.reference(eager, samples))


@on_each_device
def test_a_ring_of_two_devices(tmp_path, device):
    if torch.get_device_module(device).device_count() < 2:
        pytest.skip("needs 2 devices")
    on_a_mesh(tmp_path, ["glm_moe_dsa", "deepseek_v4", "minimax_m3_vl_text"], "auto", (1, 2))
    media.build("qwen4_moe", "eager").save_pretrained(tmp_path / "with images")
    run_ranks(2, _with_images, str(tmp_path / "with images"))


@pytest.mark.parametrize("dropout", [0.0, 1.0])
def test_lora_on_the_projection_that_expands_latent_keys(patched, dropout):
    """With dropout it is no matrix, so the queries cannot take it over."""

    def with_lora(implementation):
        model = build("deepseek_v32", implementation)
        torch.manual_seed(1)
        options = {"r": 2, "init_lora_weights": False, "lora_dropout": dropout}
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["kv_b_proj", "q_b_proj"], **options))

    with mm.record_routes() as routes:
        assert_exact(with_lora(OURS), models.packed(DOCUMENTS), with_lora("eager"))
    assert len(routes) == (4 if dropout else 8)


def test_what_sparse_layers_cannot_take_is_refused(patched):
    model, batch = build("deepseek_v32", OURS), models.packed(DOCUMENTS)
    with pytest.raises(mm.UnsupportedError, match="cannot take a cache"):
        model(**batch, past_key_values=transformers.DynamicCache(config=model.config))
    with pytest.raises(mm.UnsupportedError, match="hides tokens inside"):
        model(DOCUMENTS[1][None], attention_mask=torch.tensor([[1, 0, 1]]))
    model.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(mm.UnsupportedError, match="attention_dropout=0"):
        model(**batch)
    with pytest.raises(mm.UnsupportedError, match="is not causal"):
        build("deepseek_v4", OURS)(**batch, is_causal=False)
    for family in "deepseek_v32", "deepseek_v4":
        with pytest.raises(mm.UnsupportedError, match="mixes tokens outside attention"):
            build(family, "eager")(**mm.shard_batch(batch))


def test_an_indexer_with_another_formula_is_refused(patched, monkeypatch):
    monkeypatch.setattr(sparse_functions, "_has_the_usual_scores", set())
    monkeypatch.setattr(torch.nn.functional, "relu", torch.nn.functional.softplus)
    with pytest.raises(mm.UnsupportedError, match="no weighted sum of ReLUs"):
        build("deepseek_v32", OURS)(**models.packed(DOCUMENTS))


def test_a_model_that_passes_no_indices_never_runs_dense(patched, monkeypatch):
    module = importlib.import_module("transformers.models.kolibri1_1.modeling_kolibri1_1")
    monkeypatch.setattr(module.Kolibri1_1PreTrainedModel, "_supports_flash_attn", True)
    with pytest.raises(mm.UnsupportedError, match="indexer of a form that this package does not know"):
        build("kolibri1_1", OURS)


def _on_stock_attention(folder):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(timeout=60)
    model, eager = (
        mm.load_model(folder),
        transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"),
    )
    assert_matches(step(model, [models.padded(DOCUMENTS[2:])]), models.reference(eager, DOCUMENTS[2:]))
    with pytest.raises(mm.UnsupportedError, match="one document in each row") as refusal:
        model(**mm.shard_batch(models.packed(DOCUMENTS) | {"attention_mask": torch.ones(1, 56)}))
    assert OURS not in str(refusal.value)


@pytest.mark.parametrize("family", ["kolibri1_1", "bloom", "gpt_neo"])
def test_load_model_takes_models_that_only_stock_attention_can_run(tmp_path, family):
    build(family, "eager").save_pretrained(tmp_path)
    run_ranks(2, _on_stock_attention, str(tmp_path))
