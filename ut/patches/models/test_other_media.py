"""Packed images in families with no hook match one eager process that sees each sample alone, or are refused."""

import copy

import pytest
import torch
import transformers

import mm_fsdp_ops as mm
from ut import models
from ut.training.test_fsdp import assert_matches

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


@pytest.mark.parametrize("name", ["Qwen2VL", "Glm4v"])
def test_images_need_positions_on_several_axes(patched, name):
    model, eager = build(name, "flash_attention_2"), build(name, "eager")
    samples = [models.sample("qwen2_5_vl", 2, (4, 6), 3), models.sample("qwen2_5_vl", 1, (4, 2), 2, seed=1)]
    assert_exact(model, models.collated(samples), eager, samples)
    if name == "Glm4v" and models.VERSION < (5, 0):  # There, the stock model fails on any batch with no mask.
        with pytest.raises(mm.UnsupportedError, match="cannot pack for glm4v"):
            mm.pack_samples(samples, model)
    else:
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
