"""Media as a family's processor makes them, for the shrunken models that take none of `trial_media.py`'s.

Each function gets the config and a size of 1 or 2. It yields a placeholder token, its count, and the model's inputs.
"""

import torch


def _mask(*shape):
    return torch.ones(shape, dtype=torch.long)


def _pixels(tower, *leading):
    return torch.randn(*leading, 3, tower.image_size, tower.image_size)


def _apertus(config, size):
    image = {"pixel_values": torch.randn(1, 3, 4, 4 * size), "image_sizes": torch.tensor([[4, 4 * size]])}
    yield config.image_token_id, 4 * size, image
    sound = {"input_values": torch.randn(1, 1, 32 * size), "padding_mask": _mask(1, 32 * size)}
    yield config.audio_token_id, 8 * size, sound


def _blip2(config, size):
    inputs = {"pixel_values": _pixels(config.vision_config, 1)}
    yield config.image_token_index, config.num_query_tokens, inputs


def _instructblip(config, size):
    inputs = {"pixel_values": _pixels(config.vision_config, 1), "qformer_input_ids": _mask(1, 3)}
    yield config.image_token_index, config.num_query_tokens, inputs


def _instructblip_video(config, size):
    inputs = {"pixel_values": _pixels(config.vision_config, 1, 4), "qformer_input_ids": _mask(1, 3)}
    yield config.video_token_index, 4 * config.num_query_tokens, inputs


def _chameleon(config, size):
    yield config.vocabulary_map["<image>"], 4 * size, {"pixel_values": torch.randn(size, 3, 4, 4)}


def _deepseek_vl_hybrid(config, size):
    inputs = {"pixel_values": _pixels(config.vision_config, size)}
    yield (
        config.image_token_id,
        16 * size,
        inputs | {"high_res_pixel_values": _pixels(config.high_res_vision_config, size)},
    )


def _emu3(config, size):
    """Each row of codes ends with a token of its own."""
    inputs = {"pixel_values": torch.randn(1, 3, 4 * size, 4), "image_sizes": torch.tensor([[4 * size, 4]])}
    yield config.vocabulary_map["<image>"], 6 * size, inputs


def _fun_asr_nano(config, size):
    tower, frames = config.audio_config, 6 * size
    features = torch.randn(1, frames, tower.num_mel_bins * tower.num_stacked_frames)
    yield config.audio_token_id, frames, {"input_features": features, "input_features_mask": _mask(1, frames)}


def _fuyu(config, size):
    yield config.image_token_id, 4 * size, {"image_patches": torch.randn(1, 4 * size, 3 * config.patch_size**2)}


def _granite4_vision(config, size):
    """An overview and one tile, of 2 by 2 features each. The tile's rows end with a feature of their own."""
    sizes = torch.tensor([[config.vision_config.image_size] * 2])
    yield config.image_token_id, 10, {"pixel_values": _pixels(config.vision_config, 1, 2), "image_sizes": sizes}


def _granite_docling(config, size):
    tiles = {
        "pixel_values": _pixels(config.vision_config, 1, 2 * size),
        "pixel_attention_mask": _mask(1, 2 * size).bool(),
    }
    yield config.image_token_id, 2 * size, tiles


def _granite_speech(config, size):
    """The mask is over the projector's outputs."""
    features = torch.randn(1, 2 * size * config.window_size, config.encoder_config.input_dim)
    count = 2 * size * config.window_size // config.downsample_rate
    yield config.audio_token_id, count, {"input_features": features, "input_features_mask": _mask(1, count).bool()}


def _inkling(config, size):
    tower = config.vision_config
    patches = torch.randn(2 * size, tower.temporal_patch_size, tower.patch_size, tower.patch_size, 3)
    yield config.image_token_id, 2 * size, {"pixel_values": patches}


def _inkling2(config, size):
    side = config.vision_config.spatial_merge_size * config.vision_config.patch_size
    inputs = {"pixel_values": torch.randn(2 * size, side, side, 3), "image_grid_thw": torch.tensor([[1, 2, size]])}
    yield config.image_token_id, 2 * size, inputs


def _molmo2(config, size):
    """Each feature pools 4 of a crop's 16 patches."""
    inputs = {
        "pixel_values": torch.randn(size, 16, 3 * config.vision_config.patch_size**2),
        "image_token_pooling": torch.arange(16 * size).view(-1, 4),
        "image_grids": torch.tensor([[2, 2, 2, 2 * (size - 1)]]),
        "image_num_crops": torch.tensor([size]),
    }
    yield config.image_token_id, 4 * size, inputs


def _molmo3(config, size):
    places = torch.cartesian_prod(torch.arange(1), torch.arange(4), torch.arange(4)).repeat(size, 1, 1)
    for token, count, inputs in _molmo2(config, size):
        yield token, count, inputs | {"image_position_ids": places}


def _padded_spectrogram(config, real_frames):
    frames = 2 * config.audio_config.max_source_positions
    return torch.randn(1, config.audio_config.num_mel_bins, frames), (torch.arange(frames) < real_frames).long()[None]


def _moss(config, size):
    features, mask = _padded_spectrogram(config, 32 * size)
    inputs = {"input_features": features, "input_features_mask": mask, "padding_mask": _mask(1, 160 * 32 * size)}
    yield config.audio_token_id, 4 * size, inputs


def _music_flamingo(config, size):
    features, mask = _padded_spectrogram(config, 32 * size)
    yield config.audio_token_id, 8 * size, {"input_features": features, "input_features_mask": mask}


def _qwen2_audio(config, size):
    features, mask = _padded_spectrogram(config, 32 * size)
    yield config.audio_token_id, 8 * size, {"input_features": features, "feature_attention_mask": mask}


def _muse_spark(config, size):
    tower, length = config.vision_config, 3 * size * config.audio_config.samples_per_token
    patches = torch.randn(8 * size, 3 * tower.patch_temporal * tower.patch_size**2)
    yield config.image_token_id, 2 * size, {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 2 * size]])}
    yield (
        config.audio_token_id,
        3 * size,
        {"input_values": torch.randn(1, length), "input_values_mask": _mask(1, length)},
    )


def _nemo_speechlm(config, size):
    features = torch.randn(1, 32 * size, config.audio_config.asr_config.num_mel_bins)
    yield config.audio_token_id, 4 * size, {"input_features": features, "input_features_mask": _mask(1, 32 * size)}


def _nemotron_omni(config, size):
    patches = torch.randn(8 * size, 3 * config.vision_config.patch_size**2)
    yield config.image_token_id, 2 * size, {"pixel_values": patches, "image_grid_hw": torch.tensor([[4, 2 * size]])}


def _omniasr(config, size):
    length = 80 + 320 * 4 * size
    yield config.audio_token_id, 4 * size, {"input_values": torch.randn(1, 1, length), "padding_mask": _mask(1, length)}


def _vibevoice(config, size):
    length = 4 * size * config.acoustic_tokenizer_encoder_config.hop_length
    yield config.audio_token_id, 4 * size, {"input_values": torch.randn(1, 1, length), "padding_mask": _mask(1, length)}


MEDIA = {
    "apertus1p5": _apertus,
    "blip-2": _blip2,
    "chameleon": _chameleon,
    "deepseek_vl_hybrid": _deepseek_vl_hybrid,
    "emu3": _emu3,
    "fun_asr_nano": _fun_asr_nano,
    "fuyu": _fuyu,
    "granite4_vision": _granite4_vision,
    "granite_docling": _granite_docling,
    "granite_speech": _granite_speech,
    "granite_speech_plus": _granite_speech,
    "inkling2": _inkling2,
    "inkling2_loop": _inkling2,
    "inkling_mm_model": _inkling,
    "instructblip": _instructblip,
    "instructblipvideo": _instructblip_video,
    "molmo2": _molmo2,
    "molmo3": _molmo3,
    "moss_transcribe_diarize": _moss,
    "muse_spark": _muse_spark,
    "musicflamingo": _music_flamingo,
    "nemo_speechlm": _nemo_speechlm,
    "nemotron_h_omni": _nemotron_omni,
    "omniasr": _omniasr,
    "qwen2_audio": _qwen2_audio,
    "vibevoice_asr": _vibevoice,
}
