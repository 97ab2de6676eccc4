"""Stock models, loaded as flash_attention_2 with no flash-attn, against their eager selves."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import transformers

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from mm_fsdp_ops.patches.transformers.hooks import HOOKS
from ut import models

DECODERS = ["llama", "qwen3", "mistral", "gemma2", "gpt_oss", "deepseek_v3", "gpt2"]
# The first two drop positions on the way down, the next three drop keywords, and the last tells only its mask function
# about the window.
AWKWARD = ["gpt_bigcode", "persimmon", "stablelm", "nemotron", "falcon", "phimoe"]


def pair(family, **overrides):
    return models.build(family, **overrides).eval(), models.build(family, "eager", **overrides).eval()


def assert_same_step(ours, eager, batch, where=None):
    results = []
    for model in ours, eager:
        with mm.record_routes() as routes:
            logits = model(**batch).logits
        assert bool(routes) == (model is ours)
        logits = logits if where is None else logits[where.bool()]
        logits.sin().sum().backward()
        results.append((logits, models.gradients(model)))
    assert_close(results[0][0], results[1][0], 2e-5, "logits")
    models.assert_same_gradients(results[0][1], results[1][1])


@pytest.mark.parametrize("form", [models.packed, models.with_offsets])
@pytest.mark.parametrize("family", DECODERS + AWKWARD)
def test_packed_training_matches_each_document_alone(backend, family, form):
    ours, eager = pair(family)
    docs = models.documents([3, 9, 1, 6])
    batch = form(docs)
    if family == "persimmon" and models.VERSION < (5, 0) and form is models.packed:  # It draws its own mask.
        with pytest.raises(mm.UnsupportedError, match="hands neither"):
            ours(**batch)
        return
    if form is models.with_offsets and not family.startswith(("gpt2", "gpt_big")):
        del batch["position_ids"]  # RoPE depends on distances alone, so the offsets must do all the work.
        logits = ours(**batch).logits
        assert_close(logits[0], torch.cat([eager(doc[None]).logits[0] for doc in docs]), 1e-4)
    loss = ours(**mm.shard_batch(batch)).loss
    loss.backward()
    expected_loss, expected = models.reference(eager, docs)
    assert_close(loss, expected_loss, 1e-5)
    models.assert_same_gradients(models.gradients(ours), expected)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(("lengths", "rows"), [([3, 2], 1), ([3, 2, 1, 4], 2), ([4, 4], 1)])
def test_an_all_ones_mask_does_not_switch_packing_off(backend, lengths, rows, use_cache):
    ours, eager = pair("llama")
    docs = models.documents(lengths)
    batch = models.packed(docs, rows)
    logits = ours(**batch, attention_mask=torch.ones_like(batch["input_ids"]), use_cache=use_cache).logits
    assert_close(logits.flatten(0, 1), torch.cat([eager(doc[None]).logits[0] for doc in docs]), 2e-5)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", [*DECODERS, "phimoe", "bert", "modernbert"])
def test_padded_batch(backend, family, side):
    batch = models.padded(models.documents([4, 9, 1]), side)
    assert_same_step(*pair(family), batch, where=batch["attention_mask"])


@pytest.mark.parametrize("decoder_length", [4, 7])
@pytest.mark.parametrize("family", ["bart", "whisper"])
def test_encoder_decoder(backend, family, decoder_length):
    batch = {"decoder_input_ids": torch.stack(models.documents([decoder_length] * 2))}
    if family == "bart":
        batch |= models.padded(models.documents([7, 3]))
        del batch["labels"]
    else:
        batch["input_features"] = torch.randn(2, 8, 14)
    assert_same_step(*pair(family), batch)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("lengths", [[5], [2, 6]])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_generation(backend, family, lengths, cache):
    batch = models.padded(models.documents(lengths), "left")
    del batch["labels"]
    options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": "static", "disable_compile": True} if cache == "static" else {}
    ours, eager = (torch.stack(model.generate(**batch, **options).logits) for model in pair(family))
    assert_close(ours, eager, 2e-5)


def test_a_static_cache_with_no_mask_hides_its_unwritten_tail(backend):
    ours, eager = pair("llama")
    ids = models.documents([7])[0][None]
    cache = transformers.StaticCache(config=ours.config, max_cache_len=16)
    with torch.no_grad():
        logits = [ours(part, past_key_values=cache).logits for part in ids.split([4, 2, 1], 1)]
        assert_close(torch.cat(logits, 1), eager(ids).logits, 2e-5)


def test_a_4d_mask_says_everything(backend):
    seen = (torch.rand(1, 1, 6, 6) < 0.5) | torch.eye(6, dtype=torch.bool)
    batch = models.packed(models.documents([2, 4]))
    batch["attention_mask"] = torch.zeros(seen.shape).masked_fill(~seen, torch.finfo(torch.float32).min)
    assert_same_step(*pair("mistral"), batch)


def test_packed_rows_survive_checkpointing_in_a_model_that_drops_positions(backend):
    ours, eager = pair("gpt_bigcode")
    mm.init_parallel_state()
    try:
        mm.parallelize_model(ours.train(), activation_checkpointing=True)
        docs = models.documents([3, 5])
        ours(**mm.shard_batch(models.packed(docs))).loss.backward()
        models.assert_same_gradients(models.gradients(ours), models.reference(eager, docs)[1])
    finally:
        mm.destroy_parallel_state()


@pytest.mark.parametrize("name", ["flash_attention_2", "flash_attention_3", "flash_attention_4"])
def test_every_way_of_choosing_the_implementation(patched, tmp_path, name):
    models.build("llama", "eager").save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=name)
    switched = models.build("llama", "sdpa")
    switched.set_attn_implementation(name)
    for model in loaded, switched:
        with mm.record_routes() as routes:
            model(torch.tensor([[5, 6, 7, 8]]))
        assert [route.backend for route in routes] == ["torch", "torch"]


@pytest.mark.parametrize(("family", "cause"), [("gpt_neo", "GPTNeo.* bypasses"), ("t5", "T5.* does not support")])
def test_models_out_of_reach_are_refused_by_name(patched, family, cause):
    with pytest.raises(mm.UnsupportedError, match=cause):
        models.build(family)


@pytest.mark.parametrize("form", [models.packed, models.with_offsets])
def test_packed_input_to_an_unknown_mixer_is_refused_and_unpacked_input_is_not(patched, form):
    ours, eager = pair("minimax")
    with pytest.raises(mm.UnsupportedError, match=r"layers\.0\.self_attn \(MiniMaxLightningAttention\)"):
        ours(**form(models.documents([3, 5])))
    assert_same_step(ours, eager, models.packed(models.documents([8])))


def test_a_model_that_loses_mask_and_boundaries_is_refused(patched):
    ours, _ = pair("llama")

    def drop(module, args, kwargs):
        return args, kwargs | {"attention_mask": None, "position_ids": None}

    ours.model.layers[1].self_attn.register_forward_pre_hook(drop, with_kwargs=True)
    with pytest.raises(mm.UnsupportedError, match="LlamaModel hands neither"):
        ours(**models.packed(models.documents([3, 5])))


def test_a_head_that_ignores_shift_labels_gets_the_exact_loss(patched):
    class OwnLoss(transformers.LlamaForCausalLM):
        def forward(self, input_ids, position_ids=None, labels=None, use_cache=None):
            logits = self.lm_head(self.model(input_ids, position_ids=position_ids).last_hidden_state)
            loss = torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:])
            return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)

    ours, eager = pair("llama")
    own = OwnLoss(ours.config)
    own.load_state_dict(ours.state_dict())
    docs = models.documents([3, 5])
    assert_close(own(**mm.shard_batch(models.packed(docs))).loss, models.reference(eager, docs)[0], 1e-5)


def test_a_model_that_counts_its_own_positions_refuses_packing(patched):
    batch = models.with_offsets(models.documents([3, 5]))
    del batch["position_ids"]
    with pytest.raises(mm.UnsupportedError, match=r"BartDecoder .* no position_ids"):
        pair("bart_decoder")[0](**batch)


def test_positions_that_must_not_start_at_zero(patched):
    ours, eager = pair("roberta")
    docs = models.documents([3, 5])
    batch = models.packed(docs)
    with pytest.raises(mm.InputError, match="counts positions from 1"):
        ours(**batch)
    logits = ours(batch["input_ids"], position_ids=batch["position_ids"] + 1).logits
    assert_close(logits[0], torch.cat([eager(doc[None]).logits[0] for doc in docs]), 2e-5)


def test_a_mask_overlay_is_honoured_alone_and_refused_with_packing(backend):
    ours, eager = pair("llama")
    masks = transformers.masking_utils
    create = functools.partial(masks.create_causal_mask, or_mask_function=lambda row, head, q, k: (q < 3) & (k < 3))
    with mock.patch("transformers.models.llama.modeling_llama.create_causal_mask", create):
        assert_same_step(ours, eager, models.packed(models.documents([7])) | {"use_cache": False})
        with pytest.raises(mm.UnsupportedError, match="a pattern of its own"):
            ours(**models.packed(models.documents([3, 5])))


def test_cross_attention_is_refused_on_a_packed_row_and_exact_on_a_plain_one(patched):
    ours, eager = pair("gpt2", add_cross_attention=True)
    states = {"encoder_hidden_states": torch.randn(1, 4, 48)}
    with pytest.raises(mm.UnsupportedError, match="cross attention"):
        ours(**models.packed(models.documents([3, 5])), **states)
    assert_same_step(ours, eager, models.packed(models.documents([8])) | states)


def test_a_model_class_may_have_several_hooks(patched, monkeypatch):
    events = []

    def hook(name, **changes):
        @contextlib.contextmanager
        def run(model, scope, arguments):
            events.append((name, arguments["input_ids"].tolist()))
            yield changes
            events.append((name, "left"))

        monkeypatch.setitem(HOOKS, (transformers.LlamaForCausalLM, name), run)

    hook("first", input_ids=torch.tensor([[7, 8]]))
    hook("second", logits_to_keep=1)
    ours, eager = pair("llama")
    assert_close(ours(torch.tensor([[5, 6]])).logits, eager(torch.tensor([[7, 8]])).logits[:, 1:], 2e-5)
    assert events == [("first", [[5, 6]]), ("second", [[7, 8]]), ("second", "left"), ("first", "left")]
