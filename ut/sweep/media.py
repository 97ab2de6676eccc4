"""A tiny model for any multimodal family, and samples that it takes. A family's layout is found by trying a few."""

import copy
import importlib.util
import inspect
import itertools
import re
from pathlib import Path

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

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
    "aya_vision": {"alignment_intermediate_size": 16},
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
            size = 4 * _setting(default, "patch_size")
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


def _setting(config, *names, default=None):
    value = next((getattr(config, name) for name in names if getattr(config, name, None)), default)
    return value[0] if isinstance(value, list | tuple) else value


def _images(config, takes, scale):
    tower = getattr(config, "vision_config", config)
    patch = _setting(tower, "patch_size", default=16)
    merge = _setting(tower, "spatial_merge_size", "merge_kernel_size", "merge_size", "pooling_kernel_size", default=2)
    height, width = 2 * merge, scale * merge
    count, sides = height * width, torch.tensor([[height, width]])
    if "image_grid_thw" in takes:
        frames = _setting(tower, "temporal_patch_size", "patch_temporal", default=1)
        extra = {"image_grid_thw": torch.tensor([[1, height, width]]), "image_merge_sizes": torch.tensor([merge])}
        for shape in (3 * frames * patch**2,), (3 * patch**2,), (3, patch, patch), (patch, patch, 3):
            yield extra | {"pixel_values": torch.randn(count, *shape)}
    places = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)[None]
    extra = {"image_position_ids": places, "spatial_shapes": sides, "pixel_attention_mask": torch.ones(1, count).long()}
    if not {"image_position_ids", "spatial_shapes"}.isdisjoint(takes):
        for values in 3 * patch**2, 3 * (merge * patch) ** 2:
            yield extra | {"pixel_values": torch.rand(1, count, values)}
    if "target_sizes" in takes:
        yield {"pixel_values": torch.randn(1, 3, patch, 64 * patch), "target_sizes": torch.tensor([[8, 8]])}
    size = _setting(tower, "image_size", default=4 * patch)
    for tiles in (scale,), (1, scale), (1, 2):
        sizes = torch.tensor([[size, size]] * tiles[0])
        pixels = {"pixel_values": torch.randn(*tiles, 3, size, size)}
        yield pixels
        yield pixels | {"image_sizes": sizes, "pixel_attention_mask": torch.ones(*tiles, size, size, dtype=torch.bool)}


def _sounds(config, takes, scale):
    tower = _setting(config, "audio_config", "encoder_config", default=config)
    bins = _setting(tower, "num_mel_bins", "input_feat_size", "input_dim", default=128)
    for length in 96 // scale, 96:
        for shape, dtype in ((bins, length), torch.long), ((length, bins), torch.bool):
            masks = dict.fromkeys(["feature_attention_mask", "input_features_mask"], torch.ones(1, length, dtype=dtype))
            yield masks | {"input_features": torch.randn(1, *shape)}
    yield {"input_values": torch.randn(1, 3200 * scale), "padding_mask": torch.ones(1, 3200 * scale, dtype=torch.long)}


def _counts(host, kind, media):
    """How many placeholders the features may need."""
    method = getattr(host, f"get_{kind}_features")
    known = inspect.signature(method).parameters
    (main,) = (value for value in media.values() if value.is_floating_point())
    output = method(main, **{name: value for name, value in media.items() if name in known and value is not main})
    width = host.config.get_text_config().hidden_size
    for features in (
        [output.get("pooler_output"), output.get("last_hidden_state")] if isinstance(output, dict) else [output]
    ):
        if features is not None:
            yield sum(tensor.numel() for tensor in tree_leaves(features)) // width


def _with_tokens(config, takes, kind, count, media):
    def token(*names):
        return [getattr(config, name) for name in names if getattr(config, name, None) is not None][:1]

    start = token(f"{kind}_start_token_id", "vision_start_token_id")
    placeholder = token(f"{kind}_token_id", f"{kind}_token_index")
    before, after = torch.randint(3, VOCAB - 20, (2, 3)).tolist()
    ids = torch.tensor([before + start + placeholder * count + token(f"{kind}_end_token_id") + after])
    is_media = ids == placeholder[0]
    types = {name: is_media * (1 if kind == "image" else 3) for name in takes if name.endswith("token_type_ids")}
    if config.model_type == "paligemma":  # Its types mark the answer.
        types["token_type_ids"] = (torch.arange(ids.numel()) >= ids.numel() - 2).long()[None]
    return {"input_ids": ids, "labels": ids.masked_fill(is_media, -100)} | types | media


@torch.no_grad()
def sample_for(model, kind, scale=1):
    """An `image` or `audio` sample that the stock model takes, or the errors of all tries."""
    host = next((part for part in reversed(list(model.modules())) if hasattr(part, f"get_{kind}_features")), None)
    if host is None:
        return []
    takes, errors = inspect.signature(host.forward).parameters, []
    for candidate in (_images if kind == "image" else _sounds)(model.config, takes, scale):
        media = {name: value for name, value in candidate.items() if name in takes}
        try:
            counts = list(_counts(host, kind, media))
        except Exception as error:
            errors.append(error)
            continue
        for count in counts:
            try:
                sample = _with_tokens(model.config, takes, kind, count, media)
                inputs = {name: value for name, value in sample.items() if name != "labels"}
                model(**inputs, attention_mask=torch.ones_like(sample["input_ids"]), use_cache=False)
                return sample
            except Exception as error:
                errors.append(error)
    return errors


def samples_for(model):
    """Two samples of each kind of media that was found, with a plain text among them."""
    torch.manual_seed(0)
    tries = [sample_for(model, *case) for case in itertools.product(["image", "audio"], [1, 2])]
    samples = [sample for sample in tries if isinstance(sample, dict)]
    if not samples:
        raise LookupError(
            [repr(error)[:150] for errors in tries[::2] for error in errors if "NoneType" not in repr(error)]
        )
    if model.config.model_type == "paligemma":  # Its processor makes no sample without an image.
        return samples
    text = torch.randint(3, VOCAB - 20, (1, 9))
    return [samples[0], {"input_ids": text, "labels": text}, *samples[1:]]
