"""Models as users really hand them to parallelize_model."""

import copy
import logging

import peft
import pytest
import torch
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.patches.transformers.test_heads import classifiers
from ut.ranks import run_ranks
from ut.training.test_fsdp import assert_matches, step

DOCS = models.documents([25, 7, 6])


@pytest.fixture
def one_rank(patched):
    yield mm.init_parallel_state(device_type="cpu")
    mm.destroy_parallel_state()


@pytest.mark.parametrize("prepare", [mm.shard_batch, dict])
@pytest.mark.parametrize(("keep", "calls"), [(False, 4), (True, 2)])
def test_a_model_in_eval_mode_is_recomputed_and_drops_nothing(one_rank, prepare, keep, calls):
    model = models.build("gpt2", resid_pdrop=0.5).eval()
    mm.parallelize_model(model, activation_checkpointing=True, skip_flash_attn_recompute=keep)
    with mm.record_routes() as routes:
        model(**prepare(models.packed(DOCS[:1]))).loss.backward()
    assert len(routes) == calls
    models.assert_same_gradients(models.gradients(model), models.expected("gpt2", DOCS[:1])[1])


@pytest.mark.parametrize(
    ("dtype", "lora", "warnings"), [(torch.bfloat16, False, 1), (torch.bfloat16, True, 0), (torch.float32, False, 0)]
)
def test_short_master_weights_get_a_warning(one_rank, caplog, dtype, lora, warnings):
    model = models.build("llama").to(dtype)
    with caplog.at_level(logging.WARNING, "mm_fsdp_ops"):
        mm.parallelize_model(models.with_lora(model) if lora else model, param_dtype=torch.bfloat16)
    assert caplog.text.count("dtype=torch.float32") == warnings


def test_resizing_sharded_embeddings_says_to_do_it_first(one_rank):
    model = mm.parallelize_model(models.build("llama"))
    assert model.resize_token_embeddings() is model.get_input_embeddings()
    for sizes in {"new_num_tokens": 100}, {"pad_to_multiple_of": 64}:
        with pytest.raises(mm.InputError, match="before parallelize_model"):
            model.resize_token_embeddings(**sizes)


def with_odd_weights(family, implementation="flash_attention_2"):
    """The others are float64, so that the tolerance of fp32 holds."""
    model = models.build(family, implementation).double()
    if hasattr(model, "set_experts_implementation") and family == "gpt_oss":
        model.set_experts_implementation("eager")
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "sinks")):
            weight.data = weight.data.float()
    return model


def _odd_dtypes(sizes):
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(**sizes)
    for family in models.available("gpt_oss", "qwen3_5"):
        ours, eager = with_odd_weights(family), with_odd_weights(family, "eager")
        mm.parallelize_model(ours, activation_checkpointing=True).to(state.device)
        mine = DOCS if state.dp_size == 1 else [DOCS[:1], DOCS[1:]][state.dp_rank]
        ours(**mm.shard_batch(models.packed(mine))).loss.backward()
        models.assert_same_gradients(models.gradients(ours), models.reference(eager, DOCS)[1])
        for model in ours, eager:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            torch.optim.SGD(model.parameters(), 1.0, foreach=True).step()
        weights = get_model_state_dict(ours, options=StateDictOptions(full_state_dict=True))
        for name, weight in eager.state_dict().items():
            assert weights[name].dtype == weight.dtype
            assert_close(weights[name], weight, 1e-4, name)


@pytest.mark.parametrize("sizes", [{}, {"ring_size": 2}])
def test_an_fp32_weight_among_others(sizes):
    run_ranks(2, _odd_dtypes, sizes)


def _fp32_adapters():
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state()
    cases = [
        ("llama", peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])),
        ("llama", peft.LoraConfig(r=2, target_modules=["embed_tokens"], init_lora_weights=False)),
        ("gpt_oss", peft.LoraConfig(r=2, target_modules=[], target_parameters=["down_proj"], init_lora_weights=False)),
    ]
    for family, config in cases:
        ours, whole = (peft.get_peft_model(models.build(family).bfloat16(), config) for _ in range(2))
        mm.parallelize_model(ours)
        halves = [mm.shard_batch(models.packed([doc]), num_items_in_batch=60) for doc in DOCS[:2]]
        ours(**halves[state.dp_rank]).loss.backward()
        for half in halves:
            (whole(**half).loss / 2).backward()
        models.assert_same_gradients(models.gradients(ours), models.gradients(whole))


def test_fp32_adapters_that_are_never_called_as_modules():
    run_ranks(2, _fp32_adapters)


def test_fp32_weights_among_listed_experts_are_refused(one_rank):
    block = torch.nn.Module()
    block.experts = torch.nn.ModuleList([torch.nn.Linear(8, 8, dtype=torch.bfloat16), torch.nn.Linear(2, 2)])
    with pytest.raises(mm.UnsupportedError, match="autocast_adapter_dtype=False"):
        mm.parallelize_model(block)


def test_a_recomputation_casts_its_inputs_as_the_forward_pass_did(one_rank):
    def gradients(**options):
        torch.manual_seed(0)  # OLMo 2 keeps its rotary tables in fp32.
        model = transformers.Olmo2ForCausalLM._from_config(
            transformers.Olmo2Config(**models.GQA), attn_implementation="flash_attention_2"
        )
        mm.parallelize_model(model, param_dtype=torch.bfloat16, **options)
        model(**mm.shard_batch(models.packed(DOCS))).loss.backward()
        return models.gradients(model)

    models.assert_same_gradients(gradients(activation_checkpointing=True), gradients(), 1e-6)


def test_regression_labels_are_not_rounded_to_the_param_dtype(one_rank):
    model = classifiers(num_labels=1)[0]
    model.score.weight.data.zero_()
    mm.parallelize_model(model, param_dtype=torch.bfloat16)
    loss = model(**mm.shard_batch(models.packed(DOCS[:1]) | {"labels": torch.tensor([1003.5])})).loss
    assert loss.item() == 1003.5**2


def _generation_with_lora():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state()
    ours, eager = (models.with_lora(models.build("llama", name)).eval() for name in ("flash_attention_2", "eager"))
    mm.parallelize_model(ours)
    options = {"input_ids": DOCS[1][None], "max_new_tokens": 4, "do_sample": False}
    for _ in range(2):
        assert torch.equal(ours.generate(**options), eager.generate(**options))
        ours.zero_grad()
        ours(**mm.shard_batch(models.packed(DOCS))).loss.backward()
        models.assert_same_gradients(models.gradients(ours), models.expected("llama", DOCS, lora=True)[1])


def test_generation_through_a_sharded_peft_model():
    run_ranks(2, _generation_with_lora)


def _audio_on_one_replica(skipped_families):
    mm.apply_transformers_attention_patch(skip_families=skipped_families)
    state = mm.init_parallel_state(timeout=30)
    tower = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    tower |= {"num_mel_bins": 8, "max_source_positions": 4}
    config = transformers.Qwen2AudioConfig(
        audio_config=tower, text_config=models.GQA | {"model_type": "qwen2"}, audio_token_index=96
    )
    build = transformers.Qwen2AudioForConditionalGeneration._from_config
    eager = build(copy.deepcopy(config), attn_implementation="eager")
    model = build(config, attn_implementation="flash_attention_2")
    model.load_state_dict(eager.state_dict())
    mm.parallelize_model(model)
    ids = torch.tensor([[5, 96, 96, 7]])
    text = {"input_ids": ids % 90, "labels": ids % 90}
    audio = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    audio |= {"input_features": torch.randn(1, 8, 8), "feature_attention_mask": torch.ones(1, 8, dtype=torch.long)}
    batch = [text, audio][state.dp_rank]
    if skipped_families:
        with pytest.raises(mm.UnsupportedError, match="Only some ranks have images or audio"):
            model(**mm.shard_batch(batch))
    else:
        assert_matches(step(model, [batch]), models.reference(eager, [text, audio]))
    for batch in text, audio:
        model(**mm.shard_batch(batch)).loss.backward()
    assert models.gradients(model)


@pytest.mark.parametrize("skipped_families", [[], ["qwen2_audio"]], ids=["exact", "refused"])
def test_a_tower_that_only_one_replica_has_input_for(skipped_families):
    run_ranks(2, _audio_on_one_replica, skipped_families)
