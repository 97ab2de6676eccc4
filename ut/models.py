"""Tiny stock models with random weights, and the one-process eager reference for them."""

import copy
import fcntl
import hashlib
import itertools
import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from mm_fsdp_ops import UnsupportedError
from mm_fsdp_ops.ops.attention.verify.case import positions_of
from mm_fsdp_ops.ops.verification import assert_close
from ut.ranks import REFERENCES

VERSION = tuple(int(part) for part in transformers.__version__.split(".")[:2])
VOCAB = 97
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GQA = SMALL | {"num_key_value_heads": 2, "head_dim": 8}
MIXED_LAYERS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
SEQ2SEQ = {"vocab_size": VOCAB, "d_model": 32, "pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1}
SEQ2SEQ |= {"eos_token_id": 2, "init_std": 0.1}
for side in "encoder", "decoder":
    SEQ2SEQ |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 32}
DELTA_NET = GQA | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
DELTA_NET |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}

FAMILIES = {
    "llama": ("LlamaForCausalLM", GQA | {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72}),
    "qwen3": ("Qwen3ForCausalLM", GQA | {"tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", GQA | EXPERTS | {"num_experts_per_tok": 2}),
    "mistral": ("MistralForCausalLM", GQA | {"sliding_window": 3}),
    "gemma2": ("Gemma2ForCausalLM", GQA | MIXED_LAYERS | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 3}),
    "gpt_oss": ("GptOssForCausalLM", GQA | MIXED_LAYERS | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        SMALL
        | {"num_key_value_heads": 6, "kv_lora_rank": 16, "q_lora_rank": 16, "first_k_dense_replace": 2}
        | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6},
    ),
    "phimoe": ("PhimoeForCausalLM", GQA | {"sliding_window": 3, "num_local_experts": 2, "router_jitter_noise": 0.0}),
    "gpt2": ("GPT2LMHeadModel", SMALL),
    "opt": ("OPTForCausalLM", SMALL | {"ffn_dim": 64, "word_embed_proj_dim": 48, "init_std": 0.1}),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", SMALL),
    "persimmon": ("PersimmonForCausalLM", SMALL),
    "stablelm": ("StableLmForCausalLM", GQA),
    "nemotron": ("NemotronForCausalLM", GQA),
    "falcon": ("FalconForCausalLM", SMALL),
    "gpt_neo": ("GPTNeoForCausalLM", SMALL | {"num_layers": 2, "attention_types": [[["global"], 2]]}),
    "t5": ("T5ForConditionalGeneration", {"vocab_size": VOCAB, "d_model": 16, "d_ff": 16, "num_layers": 1}),
    "bert": ("BertForMaskedLM", SMALL),
    "roberta": ("RobertaForCausalLM", SMALL | {"is_decoder": True}),
    "bart_decoder": ("BartForCausalLM", SEQ2SEQ),
    "modernbert": (
        "ModernBertForMaskedLM",
        SMALL | {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ),
    "whisper": ("WhisperForConditionalGeneration", SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 7}),
    "minimax": (
        "MiniMaxForCausalLM",
        GQA | {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 2, "head_dim": 8},
    ),
    "qwen3_5": ("Qwen3_5ForCausalLM", DELTA_NET),
    "qwen3_next": ("Qwen3NextForCausalLM", DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16}),
}


IMAGE, VIDEO, VISION_START, VISION_END = range(VOCAB - 4, VOCAB)
TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}
TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2, "out_hidden_size": 48}
TOWER |= {"initializer_range": 0.1}
TOWER_3 = TOWER | {"num_position_embeddings": 16}
PATCH_VALUES = 3 * 2 * 2 * 2
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 16, "num_experts_per_tok": 2}


def vision_language(name, text, tower, sections=(2, 1, 1)):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    text = text | {"rope_scaling" if VERSION < (5, 0) else "rope_parameters": rope}
    return f"{name}ForConditionalGeneration", TOKENS | {"text_config": text, "vision_config": tower}


DEEPSTACK = TOWER_3 | {"deepstack_visual_indexes": [0, 1]}
WIDE_ROPE = {"partial_rotary_factor": 0.5}
FAMILIES |= {
    "qwen3_vl": vision_language("Qwen3VL", GQA, DEEPSTACK),
    "qwen3_vl_moe": vision_language("Qwen3VLMoe", GQA | EXPERTS | {"num_experts_per_tok": 2}, DEEPSTACK),
    "qwen2_5_vl": vision_language("Qwen2_5_VL", GQA, TOWER | {"window_size": 8, "fullatt_block_indexes": [1]}),
    "qwen3_5_vl": vision_language("Qwen3_5", DELTA_NET | WIDE_ROPE, TOWER_3),
    "qwen3_5_moe_vl": vision_language("Qwen3_5Moe", DELTA_NET | WIDE_ROPE | SHARED_EXPERT, TOWER_3),
}
BYPASS_UNTIL = {"stablelm": (5, 0), "nemotron": (5, 17), "phimoe": (5, 0), "falcon": (5, 18), "bert": (5, 0)}
BYPASS_UNTIL |= {"modernbert": (5, 0), "roberta": (5, 0)}


def available(*families):
    return [family for family in families if hasattr(transformers, FAMILIES[family][0])]


def sample(family, *parts, seed=0):
    """What a processor would give. A number is text, a pair is an image's sides in patches, and a triple a video."""
    generator = torch.Generator().manual_seed(seed)
    ids, grids = [], {"image": [], "video": []}
    for part in parts:
        if isinstance(part, int):
            ids += torch.randint(3, VOCAB - 8, (part,), generator=generator).tolist()
            continue
        frames, height, width = grid = (1, *part)[-3:]
        grids["image" if len(part) == 2 else "video"].append(grid)
        runs = 1 if family == "qwen2_5_vl" else frames  # Later families put a timestamp before each frame.
        ids += [
            VISION_START,
            *[IMAGE if len(part) == 2 else VIDEO] * (frames * height * width // 4 // runs),
            VISION_END,
        ] * runs
    ids = torch.tensor([ids])
    result = {"input_ids": ids, "labels": ids.masked_fill((ids == IMAGE) | (ids == VIDEO), -100)}
    for kind, pixels in ("image", "pixel_values"), ("video", "pixel_values_videos"):
        if grids[kind]:
            result[f"{kind}_grid_thw"] = grid = torch.tensor(grids[kind])
            result[pixels] = torch.randn(int(grid.prod(1).sum()), PATCH_VALUES, generator=generator)
    if grids["video"] and family == "qwen2_5_vl":
        result["second_per_grid_ts"] = torch.full((len(grids["video"]),), 1.0 + seed)
    if VERSION >= (5, 0):
        result["mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO)
    return result


def model_class(family):
    name = FAMILIES[family][0]
    if not hasattr(transformers, name):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    return getattr(transformers, name)


def build(family, implementation="flash_attention_2", **overrides):
    """The same weights for every implementation, and no dropout."""
    cls = model_class(family)
    config = cls.config_class(**copy.deepcopy(FAMILIES[family][1] | overrides))
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float) and name not in overrides:
            setattr(config, name, 0.0)
    torch.manual_seed(0)
    try:
        return cls._from_config(config, attn_implementation=implementation)
    except UnsupportedError:
        if VERSION < BYPASS_UNTIL.get(family, (0, 0)):
            pytest.skip(f"{family} does not use the attention registry in transformers {transformers.__version__}")
        raise


def documents(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCAB - 8, (length,), generator=generator) for length in lengths]


def packed(docs, rows=1):
    ids = torch.cat(docs).view(rows, -1)
    return {"input_ids": ids, "labels": ids, "position_ids": positions_of(map(len, docs)).view(rows, -1)}


def with_offsets(docs):
    offsets = torch.tensor([0, *itertools.accumulate(map(len, docs))], dtype=torch.int32)
    return packed(docs) | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


def padded(docs, side="right"):
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
        for rows in (docs, [torch.ones_like(doc) for doc in docs])
    )
    return {"input_ids": ids, "labels": ids, "attention_mask": mask}


def collated(samples):
    """Padded, as by a processor."""

    def joined(name):
        parts = [x[name] for x in samples if name in x]
        if name in ("input_ids", "labels", "mm_token_type_ids"):
            return torch.nn.utils.rnn.pad_sequence([x[0] for x in parts], True, -100 * (name == "labels"))
        return torch.cat(parts)

    batch = {name: joined(name) for name in sorted({name for x in samples for name in x})}
    return batch | {"attention_mask": (batch["input_ids"] != 0).long()}


def with_lora(model):
    torch.manual_seed(1)
    targets = ["q_proj", "q_b_proj", "v_proj", "qkv", "c_attn", "out_proj", "in_proj_qkv", "in_proj_qkvz"]
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def reference(eager, samples):
    """The token-mean loss and its gradients, from a model that sees each sample alone."""
    eager.zero_grad()
    total = count = 0
    for sample in samples:
        sample = dict(sample) if isinstance(sample, dict) else {"input_ids": sample[None]}
        targets = sample.pop("labels", sample["input_ids"])[0, 1:]
        # With no mask, transformers 4 takes an image's repeated positions for document boundaries.
        sample["attention_mask"] = torch.ones_like(sample["input_ids"])
        total = total + cross_entropy(eager(**sample, use_cache=False).logits[0, :-1], targets, reduction="sum")
        count += int((targets != -100).sum())
    loss = total / max(count, 1)
    loss.backward()
    return loss.detach(), gradients(eager)


def expected(family, samples, lora=False):
    """`reference` for a family's stock model. The first process of the run that asks computes it for the others."""
    listed = [{name: x.tolist() for name, x in s.items()} if isinstance(s, dict) else s.tolist() for s in samples]
    path = Path(os.environ[REFERENCES], hashlib.sha256(repr((family, lora, listed)).encode()).hexdigest())
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with torch.random.fork_rng([]):
                eager = build(family, "eager")
                torch.save(reference(with_lora(eager) if lora else eager, samples), path)
    return torch.load(path)


def gradients(model):
    grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad.clone() for name, grad in grads.items()}


def assert_same_gradients(actual, expected, tolerance=1e-4):
    """Each within `tolerance` of its largest value. One that is zero in theory is held to the largest of all."""
    largest = max(grad.abs().max().item() for grad in expected.values())
    assert expected.keys() <= actual.keys()
    for name, grad in actual.items():
        assert_close(grad, expected.get(name, torch.zeros_like(grad)), tolerance, name, floor=largest * 1e-2)
