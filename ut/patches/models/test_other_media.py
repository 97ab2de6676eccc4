"""Media in families that have no code of their own here match eager on each sample alone, or are refused."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard

import mm_fsdp_ops as mm
from ut import models
from ut.ranks import run_ranks
from ut.sweep import media
from ut.training.test_fsdp import assert_matches, step

GLM_TOKENS = {"image_start_token_id": models.VISION_START, "image_end_token_id": models.VISION_END}
GLM_TOKENS |= {"video_start_token_id": models.VOCAB - 6, "video_end_token_id": models.VOCAB - 5}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP |= {"model_type": "siglip_vision_model", "image_size": 4, "patch_size": 2}
WITH_SIGLIP = {"vision_config": SIGLIP, "image_token_index": models.IMAGE}
LLAVA = {"text_config": models.GQA, "vision_feature_layer": -1, "vision_feature_select_strategy": "full"}
SETTINGS = {
    "Qwen2VL": models.vision_language("", models.GQA, models.TOWER | {"embed_dim": 16, "hidden_size": 48})[1],
    "Glm4v": models.vision_language("", models.GQA, models.TOWER | {"image_size": 8})[1] | GLM_TOKENS,
    "Gemma3": WITH_SIGLIP | {"text_config": models.GQA | models.MIXED_LAYERS, "mm_tokens_per_image": 4},
    "Llava": WITH_SIGLIP | LLAVA,
}


def build(name, implementation):
    model_class, settings = getattr(transformers, f"{name}ForConditionalGeneration"), copy.deepcopy(SETTINGS[name])
    torch.manual_seed(0)
    model = model_class._from_config(model_class.config_class(**settings), attn_implementation=implementation)
    if name == "Gemma3":  # It starts at zero, which would hide the images.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


def assert_exact(model, batch, eager, samples):
    model.zero_grad()
    loss = model(**mm.shard_batch(batch)).loss
    loss.backward()
    assert_matches((loss, models.gradients(model)), models.reference(eager, samples))


@pytest.mark.skipif(models.VERSION < (5, 0), reason="there, the stock model fails on any batch with no mask")
def test_images_need_positions_on_several_axes(patched):
    model, eager = build("Glm4v", "flash_attention_2"), build("Glm4v", "eager")
    samples = [models.sample("qwen2_5_vl", 2, (4, 6), 3), models.sample("qwen2_5_vl", 1, (4, 2), 2, seed=1)]
    assert_exact(model, models.collated(samples), eager, samples)
    assert_exact(model, mm.pack_samples(samples, model), eager, samples)
    docs = models.documents([5, 4])
    assert_exact(model, models.packed(docs), eager, docs)

    batch = mm.pack_samples(samples, transformers.Qwen2VLConfig(**copy.deepcopy(SETTINGS["Qwen2VL"])))
    positions = batch.pop("position_ids")
    packed = [batch | {"position_ids": positions[0]}, batch | mm.prepare_flash_attention_kwargs(positions)]
    alone = samples[0] | {"position_ids": torch.arange(samples[0]["input_ids"].numel())[None]}
    for wrong in *packed, *map(mm.shard_batch, [*packed, alone]):
        with pytest.raises(mm.UnsupportedError, match="rotary positions for images"):
            model(**wrong)


@pytest.mark.parametrize("with_images", [False, True])
@pytest.mark.parametrize("name", ["Gemma3", "Llava"])
def test_stock_attention(patched, name, with_images):
    docs, pixels = models.documents([7, 9]), torch.randn(2, 3, 4, 4)
    if with_images:
        docs[0][1:5] = docs[1][3:7] = models.IMAGE
    samples, batch = [{"input_ids": doc[None]} for doc in docs], models.packed(docs)
    for inputs, images in zip([*samples, batch], [*pixels[:, None], pixels], strict=True):
        if with_images:
            inputs["pixel_values"] = images
        if name == "Gemma3":
            inputs["token_type_ids"] = (inputs["input_ids"] == models.IMAGE).long()
    model = build(name, "sdpa")
    if with_images and name == "Gemma3" and hasattr(transformers.masking_utils, "remap_positions_for_packed_sequence"):
        with pytest.raises(mm.UnsupportedError, match="image blocks"):
            model(**mm.shard_batch(batch))
    else:
        assert_exact(model, batch, build(name, "eager"), samples)


needs_the_sweeps_release = pytest.mark.skipif(
    models.VERSION < (5, 27), reason="the sweep shrinks that release's models"
)


def _replicas_that_differ(folder, sizes, pickled):
    """The first replica has every sample but the text, so the second one's ranks encode some of them."""
    samples, expected = pickle.loads(pickled)
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(*sizes, timeout=60)
    model = mm.load_model(folder, activation_checkpointing=True)
    mm.fuse_model(model)
    own = [sample for sample in samples if state.dp_size == 1 or (len(sample) == 2) == state.dp_rank]
    assert_matches(step(model, [mm.pack_samples(own, model.config)]), expected)
    with torch.no_grad():
        assert model(**mm.shard_batch(mm.pack_samples(own, model.config))).loss.isfinite()


@pytest.mark.slow
@needs_the_sweeps_release
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        *((family, (1, 2)) for family in ("gemma4", "internvl", "mistral3", "kimi_k25", "qwen3_omni_moe_thinker")),
        ("gemma3", (2, 2)),
        *((family, (2, 1)) for family in ("glm4v", "llama4")),
    ],
    ids=str,
)
def test_from_load_model_on_four_ranks(tmp_path, family, sizes):
    media.build(family, "eager").save_pretrained(tmp_path)
    eager = getattr(transformers, media.FAMILIES[family]).from_pretrained(tmp_path, attn_implementation="eager")
    samples = media.samples_for(eager)
    run_ranks(4, _replicas_that_differ, str(tmp_path), sizes, pickle.dumps((samples, models.reference(eager, samples))))


def gemma3_samples():
    """One ends with an image and the next starts with one. The window is shorter than an image."""
    docs = models.documents([7, 9, 5])
    docs[0][3:] = docs[1][:4] = models.IMAGE
    samples = [{"input_ids": doc[None], "token_type_ids": (doc[None] == models.IMAGE).long()} for doc in docs]
    for sample in samples[:2]:
        sample["pixel_values"] = torch.randn(1, 3, 4, 4)
    return [sample | {"labels": sample["input_ids"]} for sample in samples]


def padded_by_a_processor(samples):
    batch = models.padded([sample["input_ids"][0] for sample in samples])
    pixels = torch.cat([sample["pixel_values"] for sample in samples[:2]])
    return batch | {"pixel_values": pixels, "token_type_ids": (batch["input_ids"] == models.IMAGE).long()}


def _image_blocks(sizes):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(*sizes, timeout=30)
    samples = gemma3_samples()
    expected = models.reference(build("Gemma3", "eager"), samples)
    model = mm.parallelize_model(build("Gemma3", "flash_attention_2"), check=False)
    for batch in mm.pack_samples(samples, model), padded_by_a_processor(samples):
        with mm.record_routes() as routes:
            assert_matches(step(model, [batch]), expected)
        assert not any("4-D" in route.reason for route in routes)
    mm.check_model(model)

    samples[1]["pixel_values"] = torch.randn(2, 3, 4, 4)
    with pytest.raises(mm.InputError, match=r"Sample 1: .* cannot merge its media"):
        model(**mm.shard_batch(mm.pack_samples(samples, model)))
    samples[1]["pixel_values"] = samples[0]["pixel_values"]
    samples[0]["input_features"] = torch.randn(1, 8, 8)
    with pytest.raises(mm.InputError, match=r"Sample 0 has input_features, which .* does not take"):
        model(**mm.shard_batch(mm.pack_samples(samples, model)))


@pytest.mark.skipif(not hasattr(transformers.masking_utils, "blockwise_overlay"), reason="it has no image blocks")
@pytest.mark.parametrize("sizes", [(1, 1), (1, 2)], ids=["two replicas", "a ring"])
def test_image_blocks_run_on_the_fused_kernels_and_a_bad_sample_is_named(sizes):
    run_ranks(2, _image_blocks, sizes)


def llava_samples():
    return [{name: sample[name] for name in sample if name != "token_type_ids"} for sample in gemma3_samples()]


def _towers_that_are_gathered():
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(timeout=30)
    model = build("Llava", "flash_attention_2")
    fully_shard(model.model.vision_tower, mesh=state.fsdp_mesh)
    fully_shard(model, mesh=state.fsdp_mesh)
    with pytest.raises(mm.UnsupportedError, match="gathers parts of them"):
        model(**mm.shard_batch(mm.pack_samples(llava_samples(), model)))


def test_towers_that_the_user_has_sharded_are_refused_and_do_not_hang():
    run_ranks(2, _towers_that_are_gathered)


def _a_dense_mask_beside_text():
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(timeout=30)
    batch = llava_samples()[[0, 2][state.dp_rank]]
    mask = torch.ones(1, 1, *[batch["input_ids"].numel()] * 2, dtype=torch.bool).tril()
    with pytest.raises(mm.UnsupportedError, match="no inputs_embeds or 4-D mask"):
        build("Llava", "flash_attention_2").train()(**batch, attention_mask=mask)


def test_media_that_cannot_be_shared_out_are_not_dropped():
    run_ranks(2, _a_dense_mask_beside_text)


def test_the_models_own_keywords_reach_its_tower(patched):
    samples, keywords = llava_samples(), {"vision_feature_layer": [0]}
    model, eager = build("Llava", "flash_attention_2"), build("Llava", "eager")
    assert_exact(model, mm.pack_samples(samples, model) | keywords, eager, [sample | keywords for sample in samples])


@needs_the_sweeps_release
def test_an_input_under_a_name_that_a_decorator_takes(patched):
    eager = media.build("video_llava", "eager")
    samples = media.samples_for(eager)
    samples[0]["pixel_values_images"] = samples[0].pop("pixel_values")
    model = media.build("video_llava", "flash_attention_2")
    assert_exact(model, mm.pack_samples(samples, model), eager, samples)


@needs_the_sweeps_release
def test_a_truncated_sound_is_named_although_the_model_does_not_check(patched):
    sound = media.samples_for(media.build("qwen2_5_omni_thinker", "eager"))[-1]
    model = media.build("qwen2_5_omni_thinker", "flash_attention_2")
    sound |= {name: sound[name][:, :10] for name in ("input_ids", "labels")}
    with pytest.raises(mm.InputError, match=r"Sample 0: .* 6 placeholders for 24 features"):
        model(**mm.shard_batch(mm.pack_samples([sound], model)))


@needs_the_sweeps_release
def test_a_pattern_that_stock_flash_attention_would_drop_is_kept(patched):
    """Unlimited-OCR's window holds only for the tokens that it generates."""
    ours, eager = (media.build("unlimited_ocr", name) for name in ("flash_attention_2", "eager"))
    ids = models.documents([20])[0][None] % 50
    torch.testing.assert_close(ours(input_ids=ids).logits, eager(input_ids=ids).logits, rtol=1e-4, atol=1e-4)


def _trainer_step_that_ends_on_text(folder, is_reentrant):
    mm.apply_transformers_attention_patch()
    model, eager, samples = build("Llava", "flash_attention_2"), build("Llava", "eager"), llava_samples()[1:]
    options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "save_strategy": "no"}
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    options |= {"remove_unused_columns": False, "train_sampling_strategy": "sequential"}
    options |= {"ddp_find_unused_parameters": False, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    if is_reentrant:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to="none", disable_tqdm=True, **options)
    trainer = transformers.Trainer(model, arguments, lambda rows: mm.pack_samples(rows, model.config), samples)
    mm.parallelize_trainer(trainer, ring_size=2)
    if is_reentrant:
        with pytest.raises(mm.UnsupportedError, match="DDP has not averaged"):
            trainer.train()
        return
    trainer.train()
    models.reference(eager, samples)
    torch.optim.SGD(eager.parameters(), 1.0).step()
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=1e-5)


@needs_the_sweeps_release
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_trainers_step_that_ends_on_text_alone_is_exact_or_refused(tmp_path, is_reentrant):
    run_ranks(2, _trainer_step_that_ends_on_text, str(tmp_path), is_reentrant, fresh=True)


def test_packed_media_are_never_dropped_without_the_patch():
    model = build("Llava", "eager")
    with pytest.raises(AttributeError, match="apply_transformers_attention_patch"):
        model(**mm.pack_samples(llava_samples(), model))


def test_check_model_finds_a_fault_that_only_images_show(patched):
    def add_mean_pixel(model, args, kwargs, output):
        if isinstance(kwargs.get("pixel_values"), torch.Tensor):
            output.last_hidden_state += kwargs["pixel_values"].mean()

    model = build("Llava", "flash_attention_2")
    mm.check_model(model)
    assert_exact(model, mm.pack_samples(samples := llava_samples(), model), build("Llava", "eager"), samples)
    model.model.register_forward_hook(add_mean_pixel, with_kwargs=True)
    with pytest.raises(mm.UnsupportedError, match="not exact on packed or sharded images"):
        mm.check_model(model)
