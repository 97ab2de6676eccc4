"""Mixed precision leaves in fp32 what the model keeps there, and kept attention works beside units inside a layer."""

import peft
import pytest
import torch
import transformers

import mm_fsdp_ops as mm
from mm_fsdp_ops.patches.transformers.precision import weights_kept_in_fp32
from ut import models, moe
from ut.ranks import run_ranks

DOCS = models.documents([25, 7, 6])


def ernie():
    sizes = models.GQA | {"moe_num_experts": 32, "moe_k": 2, "moe_intermediate_size": 16, "moe_layer_start_index": 0}
    model = transformers.Ernie4_5_MoeForCausalLM(transformers.Ernie4_5_MoeConfig(**sizes))
    for name, bias in model.named_parameters():
        if name.endswith("e_score_correction_bias"):
            bias.detach().uniform_(6.97, 7.03)  # In bf16 these would be three values.
    return model


def olmo2():
    """Its rotary table stays in fp32."""
    return transformers.Olmo2ForCausalLM(transformers.Olmo2Config(**models.GQA))


def _same_logits_as_a_bf16_load(folder):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(device_type="cpu")
    auto, batch = transformers.AutoModelForCausalLM, {"input_ids": DOCS[0][None], "labels": DOCS[0][None]}
    stock = auto.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="flash_attention_2")
    model = mm.load_model(folder, param_dtype=torch.bfloat16, activation_checkpointing=True)
    (output := model(**mm.shard_batch(batch))).loss.backward()
    (expected := stock(**batch)).loss.backward()
    assert torch.equal(output.logits, expected.logits)
    assert models.gradients(model).keys() >= models.gradients(stock).keys()


@pytest.mark.parametrize("build", [ernie, olmo2])
def test_what_a_model_keeps_in_fp32_computes_in_fp32(tmp_path, build):
    build().save_pretrained(tmp_path)
    run_ranks(2, _same_logits_as_a_bf16_load, tmp_path)


def test_computing_and_exporting_match_the_fp32_list_as_stock_loading_does(tmp_path, monkeypatch):
    def in_fp32(weights):
        return {name for name, weight in weights if weight.dtype == torch.float32}

    # In transformers 4 a pattern is one whole part of a name, so "norm" leaves out input_layernorm.
    patterns = ["norm", "lm_head.weight"] if models.VERSION >= (5,) else ["norm", "lm_head"]
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules_strict", patterns)
    model = models.build("llama", "eager")
    model.save_pretrained(tmp_path)
    expected = in_fp32(type(model).from_pretrained(tmp_path, dtype=torch.bfloat16).named_parameters())
    assert in_fp32(mm.named_weights(model, dtype=torch.bfloat16)) == expected
    assert weights_kept_in_fp32(model, torch.bfloat16) == set(map(model.get_parameter, expected))

    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    assert set(model.lm_head.parameters()) <= weights_kept_in_fp32(adapted, torch.bfloat16)


def _same_gradients_with_attention_kept(case):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(device_type="cpu", extra_parallel_sizes=[2])
    found = []
    for keeps in False, True:
        model = models.with_lora(models.build("llama").bfloat16()) if case == "lora" else moe.build("deepseek_v3")
        options = {"activation_checkpointing": True, "skip_flash_attn_recompute": keeps}
        mm.parallelize_model(model.train(), expert_parallel=case == "experts", **options)
        model(**mm.shard_batch(models.packed(DOCS))).loss.backward()
        found.append(models.gradients(model))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["lora", pytest.param("experts", marks=moe.needs_registry)])
def test_kept_attention_beside_weights_that_are_gathered_on_their_own(case):
    run_ranks(2, _same_gradients_with_attention_kept, case)


def _refuses_a_second_derivative(case):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(device_type="cpu")
    model = models.build("llama").model
    model.gain = torch.nn.Parameter(torch.ones(4, dtype=torch.float64 if case == "replicated" else torch.float32))
    if case == "hooked":
        model.gain.register_hook(lambda grad: grad)
    mm.parallelize_model(model, check=False)

    def differentiate_twice(*_):
        torch.autograd.grad(model.gain.square().sum(), model._parameters["gain"], create_graph=True)

    model.norm.register_forward_pre_hook(differentiate_twice)
    with pytest.raises(mm.UnsupportedError, match="create_graph"):
        model(DOCS[0][None])


@pytest.mark.parametrize("case", ["replicated", "hooked"])
def test_a_gradient_that_is_averaged_outside_autograd_has_no_second_derivative(case):
    run_ranks(2, _refuses_a_second_derivative, case)


def _generates_with_an_image(folder):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(device_type="cpu")
    sample = {name: x for name, x in models.sample("qwen3_vl", 4, (4, 2), 3).items() if name != "labels"}
    sample["attention_mask"] = torch.ones_like(sample["input_ids"])
    expected = models.build("qwen3_vl", "eager").eval().generate(**sample, max_new_tokens=4, do_sample=False)
    assert torch.equal(mm.load_model(folder).eval().generate(**sample, max_new_tokens=4, do_sample=False), expected)


def test_generating_with_an_image_after_load_model(tmp_path):
    models.build("qwen3_vl", "eager").save_pretrained(tmp_path)
    run_ranks(2, _generates_with_an_image, tmp_path)
