"""A tiny model for any multimodal family, and samples that it takes."""

import contextlib
import copy
import importlib.util
import inspect
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from mm_fsdp_ops.patches.models.trial_media import TOKEN_TYPES, setting_of, trial_samples
from mm_fsdp_ops.patches.transformers.towers import placeholders_of
from ut.models import VOCAB
from ut.sweep import media_by_family, shrink
from ut.sweep.shrink import WIDTH

MOST_PARAMETERS = 30_000_000
WIDTHS = re.compile(
    r"projection_(hidden_)?(dim|size)|(text|out|output|llm|vision|projector|mm|audio)_(hidden|embed)_(size|dim)|"
    r"embed_dim|mm_posemb_size|output_(proj_)?dims?|(vision_output|projector_(in|out)put)_dim|encoder_hidden_size"
)
SIZES = {"mm_tokens_per_image": 4, "max_source_positions": 48, "downsample_hidden_size": 8}
_BLOCKS = {"use_bidirectional_attention": "vision"}
_OMNI = {"vision_start_token_id": VOCAB - 18, "vision_end_token_id": VOCAB - 19}
_BLIP = {"num_query_tokens": 4, "image_token_index": VOCAB - 1}
_CODES = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "latent_channels": 4, "embed_dim": 4}
_GRANITE_SPEECH = {"hidden_dim": WIDTH, "input_dim": 8, "context_size": 8, "max_pos_emb": 8, "num_layers": 2}
_MOLMO = {"image_patch_id": VOCAB - 18, "adapter_config": {"vision_feature_layer": [-1, -2], "num_key_value_heads": 4}}
_MOLMO |= {"vision_config": {"num_key_value_heads": 4, "num_position_embeddings": 16}}
_SAM = {"output_channels": 8, "window_size": 2, "global_attn_indexes": [1], "mlp_dim": 24}
_SAM_TO_WIDTH = _SAM | {"downsample_channels": [8, WIDTH], "image_size": 64}
OVERRIDES = {
    "apertus1p5": {"image_token_offset": 40, "audio_token_offset": 48},
    "apertus1p5_vision_tokenizer": _CODES | {"codebook_size": 8},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "aya_vision": {"vision_feature_select_strategy": "full", "vision_config": {"patch_size": 14}},
    "blip-2": _BLIP,
    "chameleon": {"vocabulary_map": {"<image>": VOCAB - 1, "IMGIMGAZ": 40, "IMGIMGBZ": 41}},
    "chameleon_vqgan": _CODES | {"num_embeddings": 2, "resolution": 4},
    "deepseek_ocr2_sam_vision_model": _SAM_TO_WIDTH,
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "deepseek_vl_hybrid": {"high_res_vision_config": _SAM},
    "diffusion_gemma_text": {"moe_intermediate_size": 16},
    "emu3": {
        "vocabulary_map": {"<image>": VOCAB - 1, "<|extra_200|>": 48}
        | {f"<|visual token {code:06}|>": 40 + code for code in range(8)}
    },
    "emu3_vqgan": _CODES | {"codebook_size": 8, "attn_resolutions": []},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [8, 8],
        "rope_parameters": shrink.ROPE | {"mrope_section": [1, 1, 2]},
    },
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    "fun_asr_nano_encoder": {"num_timestamp_prediction_layers": 1, "num_mel_bins": 4},
    "fuyu": {"patch_size": 2},
    "gemma4_text": shrink.OVERRIDES["gemma4_text"] | _BLOCKS,
    "gemma4_unified_text": shrink.OVERRIDES["gemma4_unified_text"] | _BLOCKS,
    "gemma4_vision": {"num_key_value_heads": 4},
    "glmasr_encoder": {"intermediate_size": 4 * WIDTH},
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1]}
    | {"vision_config": {"hidden_size": 64}},  # Its projector has a head for each 64 channels.
    "granite_docling": {"density_router_hidden_size": 8},
    "granite_speech_encoder": _GRANITE_SPEECH,
    "granite_speech_plus_encoder": _GRANITE_SPEECH,
    "inkling_vision": {"patch_size": 4},
    "instructblip": _BLIP,
    "instructblipvideo": {"num_query_tokens": 2},
    "janus_vqgan": _CODES | {"num_embeddings": 8, "image_token_embed_dim": WIDTH},
    "hy_v4_vl_text": {"qk_rope_head_dim": 8, "rope_parameters": shrink.ROPE},
    "llama4_text": {"attention_chunk_size": 6, "floor_scale": 4, "attn_scale": 0.5},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO | {"point_query_dims": [8, 8, 8], "subpatch_hidden_size": 8, "patch_position_embedding_size": 8},
    "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
    "muse_spark": {"out_hidden_size": 4 * WIDTH},
    "muse_spark_audio": {"patch_sizes": [2] * 4, "hidden_sizes": [8] * 4, "depths": [1] * 4},
    "muse_spark_text": {"moe_hidden_size": 16},
    "nemotron3_5_transcribe_asr_audio": {"num_key_value_heads": 4},
    "nemotron3_5_transcribe_word_timestamp": {"blank_token_id": 0},
    "nemotron3_diarization_audio": {"num_key_value_heads": 4},
    "nemotron3_diarization": {"head_config": {"audio_hidden_size": WIDTH}},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2, "max_img_size": 64}},
    "omniasr_audio": {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4},
    "qwen2_5_omni_thinker": _OMNI,
    "qwen3_omni_moe_thinker": _OMNI,
    "unlimited_ocr_sam_vision_model": _SAM_TO_WIDTH,
    "unlimited_ocr_text": {"num_key_value_heads": 4},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 4, "downsampling_ratios": [2, 2], "depths": [1] * 3}
    | {"vae_std": 0.0},
    "wavtokenizer_encoder": {"num_filters": 4, "upsampling_ratios": [2, 2], "codebook_size": 8, "codebook_dim": WIDTH},
}
"""By the model type of a config or of a config within it. They come after the rules, and add to an inner config's."""
PARTS_LEFT_OUT = {"gemma4": ["vision", "audio"], "gemma4_unified": ["vision", "audio"]}
"""Towers that the default config lacks."""
NEED_AN_IMAGE = "blip-2", "instructblip", "instructblipvideo", "paligemma"
"""Their models or processors take no sample without one."""
FAMILIES = {
    name: model_class
    for mapping in ("SEQ_TO_SEQ_CAUSAL_LM", "MULTIMODAL_LM", "IMAGE_TEXT_TO_TEXT")
    for name, model_class in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES", {}).items()
    if name in transformers.CONFIG_MAPPING and transformers.CONFIG_MAPPING[name].sub_configs
    if name not in ("qwen2_5_omni", "qwen3_omni_moe")  # Their thinkers are listed too.
}


def _adapted(settings, default, tokens):
    """Small images, projectors of the common width, and media tokens inside the vocabulary."""
    given = {name: value for name, value in vars(default).items() if not name.startswith("_")}
    for part in PARTS_LEFT_OUT.get(default.model_type, ()):
        given[f"{part}_config"] = transformers.CONFIG_MAPPING[f"{default.model_type}_{part}"]()
    for name, value in given.items():
        if isinstance(value, transformers.PretrainedConfig):
            part = settings.get(name) or shrink.settings_of(type(value)) | {"model_type": value.model_type}
            settings[name] = _adapted(part, value, tokens)
        elif re.fullmatch(r".*(image|video|audio|vision|boi|eoi|boa|eoa).*_token_(id|index)", name):
            settings[name] = tokens.setdefault(value or name, VOCAB - 1 - len(tokens))
        elif name == "image_size" and value and given.get("patch_size"):
            size = 4 * setting_of(default, "patch_size")
            settings[name] = size if isinstance(value, int) else [size, size]
        elif name == "image_grid_pinpoints":
            settings[name] = [[4 * default.vision_config.patch_size] * 2]
        elif name == "window_size" and "patch_size" in given:
            settings[name] = value
        elif name in ("deepstack_visual_indexes", "vision_feature_layer", "vision_feature_layers") and value:
            settings[name] = -1 if isinstance(value, int) else [0]
        elif name == "rope_parameters" and "text" in default.model_type and _has_rotary_axes(default):
            settings[name] = (
                shrink.ROPE | {"partial_rotary_factor": 1.0} if "rope_theta" in value else settings.get(name)
            )
        elif isinstance(value, int) and (name in SIZES or (name not in settings and WIDTHS.fullmatch(name))):
            settings[name] = SIZES.get(name, WIDTH)
    for name, value in OVERRIDES.get(default.model_type, {}).items():
        settings[name] = settings[name] | value if name.endswith("_config") else value
    return settings


def _has_rotary_axes(config):
    spec = importlib.util.find_spec(type(config).__module__.replace("configuration_", "modeling_"))
    return spec is not None and "mrope_section" in Path(spec.origin).read_text()


def build(family, implementation):
    model_class = getattr(transformers, FAMILIES[family])
    config_class = model_class.config_class
    settings = _adapted(copy.deepcopy(shrink.settings_of(config_class)), config_class(), {})

    def construct():
        config = config_class(**copy.deepcopy(settings))
        return model_class._from_config(config, attn_implementation=implementation, dtype=torch.float32)

    return shrink.with_noise(family, construct, MOST_PARAMETERS)


@torch.no_grad()
def _first_that_runs(model, kind, size):
    host = next((part for part in reversed(list(model.modules())) if hasattr(part, f"get_{kind}_features")), model)
    for sample in trial_samples(host, kind, size):
        ids = sample["input_ids"]
        if model.config.model_type == "paligemma":  # Its types mark the answer.
            sample["token_type_ids"] = (torch.arange(ids.numel()) >= ids.numel() - 2).long()[None]
        with contextlib.suppress(Exception):
            model(**sample, attention_mask=torch.ones_like(ids), use_cache=False)
            return [sample | {"labels": ids.masked_fill(ids == placeholders_of(host.config)[kind], -100)}]
    return []


def _as_its_processor_would(model, size):
    takes_types = "mm_token_type_ids" in inspect.signature(model.forward).parameters
    for token, count, inputs in media_by_family.MEDIA[model.config.model_type](model.config, size):
        ids = torch.randint(3, 40, (1, count + 8 + size))
        ids[0, 3 : 3 + count] = token
        types = {"mm_token_type_ids": (ids == token).long()} if takes_types else {}
        yield {"input_ids": ids, "labels": ids.masked_fill(ids == token, -100)} | types | inputs


def samples_for(model):
    """Two samples of each kind of media that can be made up, with a plain text among them."""
    torch.manual_seed(0)
    if model.config.model_type in media_by_family.MEDIA:
        first, *others = (sample for size in (1, 2) for sample in _as_its_processor_would(model, size))
    else:
        first, *others = (
            sample for kind in TOKEN_TYPES for size in (1, 2) for sample in _first_that_runs(model, kind, size)
        )
    if model.config.model_type in NEED_AN_IMAGE:
        return [first, *others]
    text = torch.randint(3, VOCAB - 20, (1, 9))
    types = {"mm_token_type_ids": torch.zeros_like(text)} if model.config.model_type == "molmo2" else {}
    return [first, {"input_ids": text, "labels": text} | types, *others]
