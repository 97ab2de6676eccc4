"""A tiny model for any multimodal family, and samples that it takes."""

import contextlib
import copy
import importlib.util
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from mm_fsdp_ops.patches.models.trial_media import TOKEN_TYPES, setting_of, trial_samples
from mm_fsdp_ops.patches.transformers.towers import placeholders_of
from ut.models import VOCAB
from ut.sweep import shrink
from ut.sweep.shrink import WIDTH

MOST_PARAMETERS = 30_000_000
WIDTHS = re.compile(
    r"projection_(hidden_)?(dim|size)|(text|out|output|llm|vision|projector|mm|audio)_(hidden|embed)_(size|dim)|"
    r"embed_dim|mm_posemb_size|output_(proj_)?dims?|(vision_output|projector_(in|out)put)_dim|encoder_hidden_size"
)
SIZES = {"mm_tokens_per_image": 4, "max_source_positions": 48, "downsample_hidden_size": 8}
_BLOCKS = {"use_bidirectional_attention": "vision"}
_OMNI = {"vision_start_token_id": VOCAB - 18, "vision_end_token_id": VOCAB - 19}
OVERRIDES = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "aya_vision": {"vision_feature_select_strategy": "full"},
    "fun_asr_nano_adaptor": {"intermediate_size": WIDTH // 4},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [8, 8],
        "rope_parameters": shrink.ROPE | {"mrope_section": [1, 1, 2]},
    },
    "gemma4_text": shrink.OVERRIDES["gemma4_text"] | _BLOCKS,
    "gemma4_unified_text": shrink.OVERRIDES["gemma4_unified_text"] | _BLOCKS,
    "gemma4_vision": {"num_key_value_heads": 4},
    "glmasr_encoder": {"intermediate_size": 4 * WIDTH},
    "llama4_text": {"attention_chunk_size": 6, "floor_scale": 4, "attn_scale": 0.5},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
    "qwen2_5_omni_thinker": _OMNI,
    "qwen3_omni_moe_thinker": _OMNI,
    "unlimited_ocr_text": {"num_key_value_heads": 4},
}
"""By the model type of a config or of a config within it. They come after the rules."""
PARTS_LEFT_OUT = {"gemma4": ["vision", "audio"], "gemma4_unified": ["vision", "audio"]}
"""Towers that the default config lacks."""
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
    return settings | OVERRIDES.get(default.model_type, {})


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


def samples_for(model):
    """Two samples of each kind of media that can be made up, with a plain text among them."""
    torch.manual_seed(0)
    first, *others = (
        sample for kind in TOKEN_TYPES for size in (1, 2) for sample in _first_that_runs(model, kind, size)
    )
    if model.config.model_type == "paligemma":  # Its processor makes no sample without an image.
        return [first, *others]
    text = torch.randint(3, VOCAB - 20, (1, 9))
    return [first, {"input_ids": text, "labels": text}, *others]
