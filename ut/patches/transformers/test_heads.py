"""Classifiers and reward models get a score for each document. Other heads that pool a row are refused."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.functional import logsigmoid

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.ranks import run_ranks

DOCS = models.documents([25, 7, 1, 6])
DOCS[1][-2:] = 0  # The stock head skips padding tokens, even inside the mask.
LABELS = {
    1: torch.tensor([0.5, -1.0, 2.0, 0.0]),
    2: torch.tensor([[1.0, 0.0], [1.0, 1.0], [0.0, 0.0], [0.0, 1.0]]),
    3: torch.tensor([2, 0, -100, 1]),
}


def build(auto, family="llama", implementation="flash_attention_2", **overrides):
    config = copy.deepcopy(models.build(family, "eager", **overrides).config)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModel{auto}").from_config(config, attn_implementation=implementation).eval()


def classifiers(family="llama", **overrides):
    return [build("ForSequenceClassification", family, name, **overrides) for name in ("flash_attention_2", "eager")]


def scores_alone(eager, docs=DOCS):
    return torch.cat([eager(doc[None]).logits for doc in docs])


def pairwise_loss(scores):
    return -logsigmoid(scores[0::2] - scores[1::2]).mean()


def _reward_model(sizes):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(**sizes)
    for family, form, pad in ("llama", models.packed, None), ("llama", models.padded, 0), ("gpt2", models.packed, 0):
        ours, eager = classifiers(family, num_labels=1, pad_token_id=pad)
        mm.parallelize_model(ours)
        scores = ours(**mm.shard_batch({name: x for name, x in form(DOCS).items() if name != "labels"})).logits
        assert_close(scores, expected := scores_alone(eager), 2e-5)
        pairwise_loss(scores).backward()
        pairwise_loss(expected).backward()
        models.assert_same_gradients(models.gradients(ours), models.gradients(eager))


@pytest.mark.parametrize("sizes", [{}, {"ring_size": 2}, {"ulysses_size": 2}])
def test_a_reward_model_trains_on_packed_pairs(sizes):
    run_ranks(2, _reward_model, sizes)


def _labelled(sizes):
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(**sizes)
    mine = slice(None) if state.dp_size == 1 else [slice(0, 1), slice(1, 4)][state.dp_rank]
    for outputs, labels in LABELS.items():
        ours, eager = classifiers(num_labels=outputs)
        mm.parallelize_model(ours, check=False)
        loss = ours(**mm.shard_batch(models.packed(DOCS[mine]) | {"labels": labels[mine]})).loss
        expected = eager(**models.padded(DOCS) | {"labels": labels}).loss
        loss.backward()
        expected.backward()
        dist.all_reduce(mean := loss.detach() / dist.get_world_size())
        assert_close(mean, expected, 1e-5)
        models.assert_same_gradients(models.gradients(ours), models.gradients(eager))


@pytest.mark.parametrize("sizes", [{}, {"ring_size": 2}])
def test_the_loss_is_the_mean_over_the_documents_of_all_replicas(sizes):
    run_ranks(2, _labelled, sizes)


def test_accumulation_and_a_micro_batch_with_no_label(patched):
    ours, eager = classifiers(num_labels=3)
    parts = [models.packed(DOCS[x]) | {"labels": LABELS[3][x]} for x in (slice(0, 2), slice(2, 3), slice(3, 4))]
    count = mm.count_targets(parts)
    for part in parts:
        ours(**mm.shard_batch(part, num_items_in_batch=count)).loss.backward()
    eager(**models.padded(DOCS) | {"labels": LABELS[3]}).loss.backward()
    models.assert_same_gradients(models.gradients(ours), models.gradients(eager))


def _tagger(sizes):
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(**sizes)
    ours, eager = (build("ForTokenClassification", "llama", name) for name in ("flash_attention_2", "eager"))
    logits = torch.cat([eager(doc[None]).logits[0] for doc in DOCS])
    torch.nn.functional.cross_entropy(logits, torch.cat(DOCS) % 2).backward()
    mm.parallelize_model(ours, check=False)
    parts = [DOCS[:2], DOCS[2:]] if state.dp_size == 1 else [DOCS[2 * state.dp_rank :][:2]]
    for form in models.packed, models.padded, lambda docs: models.padded(docs, "left"):
        batches = [batch | {"labels": batch["input_ids"] % 2} for batch in map(form, parts)]
        count = mm.count_targets(batches)
        ours.zero_grad()
        for batch in batches:
            ours(**mm.shard_batch(batch, num_items_in_batch=count)).loss.backward()
        models.assert_same_gradients(models.gradients(ours), models.gradients(eager))


@pytest.mark.parametrize("sizes", [{}, {"ring_size": 2}])
def test_token_classification_counts_every_label_of_a_real_token(sizes):
    run_ranks(2, _tagger, sizes)


def test_the_patch_alone_scores_each_document(patched):
    ours, eager = classifiers(num_labels=3)
    batch = models.packed(DOCS)
    loss, scores = ours(**batch | {"labels": LABELS[3]}, return_dict=False)
    assert_close(scores, scores_alone(eager), 2e-5)
    assert_close(loss, torch.nn.functional.cross_entropy(scores_alone(eager), LABELS[3]), 1e-5)
    with pytest.raises(mm.InputError, match="one label for each document"):
        ours(**batch)
    with pytest.raises(mm.InputError, match="holds 4 documents"):
        mm.shard_batch(batch | {"labels": LABELS[3][:3]})


def test_labels_that_have_the_shape_of_the_tokens_by_chance(patched):
    ours, eager = classifiers(num_labels=4)
    batch = models.padded(models.documents([4] * 4))
    with pytest.raises(mm.InputError, match="pad the rows by one more masked token"):
        ours(**mm.shard_batch(batch | {"labels": torch.eye(4)}))
    batch = {name: torch.nn.functional.pad(x, (0, 1)) for name, x in batch.items()} | {"labels": torch.eye(4)}
    assert_close(ours(**mm.shard_batch(batch)).loss, eager(**batch).loss, 1e-5)


def _cache_position():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2)
    ours, eager, places = models.build("llama"), models.build("llama", "eager"), torch.arange(39)
    local = mm.shard_batch(models.packed(DOCS) | {"cache_position": places})
    alone = torch.cat([eager(doc[None]).logits for doc in DOCS], 1)
    assert_close(mm.gather_sequence(ours(**local).logits, local), alone, 2e-5)
    with pytest.raises(mm.UnsupportedError, match="was given cache_position"):
        ours(**local | {"cache_position": places + 1})


def test_a_cache_position_that_counts_from_zero_says_nothing():
    run_ranks(2, _cache_position)


class MeanPooled(transformers.LlamaModel):
    def forward(self, input_ids, position_ids=None, span=None, **kwargs):
        return super().forward(input_ids, position_ids=position_ids, **kwargs)[0].mean(1)


def returning(outputs):
    class Returns(transformers.LlamaForCausalLM):
        def forward(self, input_ids, position_ids=None, **kwargs):
            return outputs(super().forward(input_ids, position_ids=position_ids, **kwargs).logits)

    stock = models.build("llama")
    model = Returns(stock.config)
    model.load_state_dict(stock.state_dict())
    return model


def _extra_outputs(sizes):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(**sizes)
    eager = models.build("llama", "eager")
    alone = torch.cat([eager(doc[None]).logits for doc in DOCS], 1)
    local = mm.shard_batch({name: x for name, x in models.packed(DOCS).items() if name != "labels"})
    for outputs in (lambda x: (x.mT, torch.ones(1), torch.ones(1, 2))), (lambda x: (x.mT,)):
        model = mm.parallelize_model(returning(outputs))
        assert_close(mm.gather_sequence(model(**local)[0].mT, local), alone, 2e-5)
    with pytest.raises(mm.UnsupportedError, match="one result for each row"), torch.no_grad():
        returning(lambda x: (x, torch.ones(1), x.mean((1, 2))))(**local)


@pytest.mark.parametrize("sizes", [pytest.param({}, marks=pytest.mark.slow), {"ring_size": 2}])
def test_an_output_that_does_not_follow_the_rows_is_no_pooled_result(sizes):
    run_ranks(2, _extra_outputs, sizes)


def test_other_heads_that_pool_a_row_are_refused(patched):
    batch = {name: x for name, x in models.packed(DOCS).items() if name != "labels"}
    pooled = MeanPooled(models.build("llama").config)
    with pytest.raises(mm.UnsupportedError, match="one result for each row"):
        pooled(**batch)
    with pytest.raises(mm.UnsupportedError, match="was given span"):
        pooled(**batch, span=3)
    assert pooled(DOCS[0][None], position_ids=torch.arange(25)[None], span=3).shape == (1, 72)
    answers = {"start_positions": torch.tensor([1]), "end_positions": torch.tensor([2])}
    with pytest.raises(mm.UnsupportedError, match="was given start_positions"):
        build("ForQuestionAnswering")(**batch, **answers)
    ours, eager = (build("ForTokenClassification", "llama", name) for name in ("flash_attention_2", "eager"))
    assert_close(ours(**batch).logits[0], torch.cat([eager(doc[None]).logits[0] for doc in DOCS]), 2e-5)


def test_an_encoder_keeps_its_tokens_and_loses_its_pooled_output(patched):
    if models.VERSION < (5, 0):
        pytest.skip("BERT does not use the attention registry in transformers 4")
    batch = {name: x for name, x in models.packed(DOCS).items() if name != "labels"}
    output = build("", "bert")(**batch)
    assert output.pooler_output is None
    assert list(output) == ["last_hidden_state"]
    with pytest.raises(mm.UnsupportedError, match="one result for each row"):
        build("ForSequenceClassification", "bert")(**batch)
