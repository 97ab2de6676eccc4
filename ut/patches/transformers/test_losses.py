"""A model's own loss, on a batch from shard_batch, is exact or refused."""

import copy
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutput

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.ranks import run_ranks

DOCS = models.documents([25, 7, 6])


def shifted(logits, labels, **options):
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def summed(logits, shift_labels, num_items_in_batch, **_):
    return cross_entropy(logits.flatten(0, 1), shift_labels.flatten(), reduction="sum") / num_items_in_batch


def z_loss(logits):
    return 1e-4 * logits.logsumexp(-1).square().mean()


def head(loss, returns_logits=True, as_tuple=False):
    class Head(transformers.LlamaForCausalLM):
        def forward(self, input_ids, position_ids=None, labels=None, **kwargs):
            logits = self.lm_head(self.model(input_ids, position_ids=position_ids, **kwargs)[0])
            value = None if labels is None else loss(self, logits, labels, kwargs)
            output = CausalLMOutput(value, logits if returns_logits else None)
            return output.to_tuple() if as_tuple else output

    return Head


class AddsInPlace(transformers.LlamaForCausalLM):
    def forward(self, **kwargs):
        output = super().forward(**kwargs)
        if output.loss is not None:
            output.loss += z_loss(output.logits)
        return output


class MasksLabels(transformers.LlamaForCausalLM):
    def forward(self, labels=None, **kwargs):
        return super().forward(labels=labels if labels is None else labels.masked_fill(labels % 2 == 0, -100), **kwargs)


def editing_in_place(edit):
    class Edits(transformers.LlamaForCausalLM):
        def forward(self, labels, **kwargs):
            edit(labels)
            return super().forward(labels=labels, **kwargs)

    return Edits


class PassesOn(transformers.LlamaForCausalLM):
    def forward(self, input_ids, position_ids=None, labels=None):
        return super().forward(input_ids, labels=labels, use_cache=False)


class PullsLogitsDown(torch.autograd.Function):
    """RWKV's L2Wrap, which leaves the value as it is."""

    @staticmethod
    def forward(ctx, loss, logits):
        ctx.save_for_backward(logits)
        return loss.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, 1e-6 * ctx.saved_tensors[0]


class Overwrites(torch.autograd.Function):
    """As a fused cross entropy does when it writes the gradient over the logits."""

    @staticmethod
    def forward(ctx, logits):
        ctx.logits = logits.data
        return logits.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.logits.copy_(grad)


def by_hand(logits, labels):
    logits, targets = logits[:, :-1], labels[:, 1:]
    losses = logits.logsumexp(-1) - logits.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    return losses[targets != -100].mean()


def with_half_the_gradient(x):
    return x / 2 + x.detach() / 2


EXACT = {
    "plain, by hand": head(lambda _, logits, labels, __: by_hand(logits, labels)),
    "plain, in place": head(lambda _, logits, labels, __: shifted(Overwrites.apply(logits), labels)),
    "plain": head(lambda _, logits, labels, __: shifted(logits, labels)),
    "plain, in a tuple": head(lambda _, logits, labels, __: shifted(logits, labels), as_tuple=True),
    "fused": head(lambda _, logits, __, kwargs: summed(logits, **kwargs), returns_logits=False),
    "drops the keywords": PassesOn,
    "an edit that changes nothing": editing_in_place(lambda labels: labels.clamp_(max=1000)),
}
REFUSED = {
    "a term with no value": head(lambda _, logits, labels, __: PullsLogitsDown.apply(shifted(logits, labels), logits)),
    "another gradient": head(lambda _, logits, labels, __: shifted(with_half_the_gradient(logits), labels)),
    "z-loss": head(lambda _, logits, labels, __: shifted(logits, labels) + z_loss(logits)),
    "z-loss in place": AddsInPlace,
    "fused with a z-loss": head(lambda _, logits, __, kwargs: summed(logits, **kwargs) + z_loss(logits), False),
    "a squared sum": head(lambda _, logits, __, kwargs: summed(logits, **kwargs) ** 2),
    "no logits": head(lambda _, logits, labels, __: shifted(logits, labels), returns_logits=False),
    "smoothed": head(lambda _, logits, labels, __: shifted(logits, labels, label_smoothing=0.1)),
    "two tokens ahead": head(lambda model, logits, labels, _: model.loss_function(logits, labels.roll(-1, 1), 97)),
    "masks labels": MasksLabels,
    "edits labels in place": editing_in_place(lambda labels: labels.clamp_(max=50)),
}


def built(model_class):
    stock = models.build("llama")
    model = model_class(stock.config)
    model.load_state_dict(stock.state_dict())
    return model


def _all_heads(sizes):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(**sizes)
    expected_loss, expected = models.expected("llama", DOCS)
    for name, model_class in EXACT.items():
        model = mm.parallelize_model(built(model_class), check=False)
        loss = model(**mm.shard_batch(models.packed(DOCS)))[0]
        loss.backward()
        dist.all_reduce(mean := loss.detach() / dist.get_world_size())
        assert_close(mean, expected_loss, 1e-5, name)
        models.assert_same_gradients(models.gradients(model), expected)
    for model_class in REFUSED.values():
        with pytest.raises(mm.UnsupportedError, match="Make it a sum over"):
            built(model_class)(**mm.shard_batch(models.packed(DOCS)))


@pytest.mark.parametrize("sizes", [pytest.param({}, marks=pytest.mark.slow), {"ring_size": 2}])
def test_a_loss_of_the_models_own_is_exact_or_refused(sizes):
    run_ranks(2, _all_heads, sizes)


@pytest.mark.parametrize("name", ["z-loss", "z-loss in place", "smoothed"])
def test_any_loss_is_kept_on_one_document_in_one_process(patched, name):
    model, batch = built(REFUSED[name]), {"input_ids": DOCS[0][None], "labels": DOCS[0][None]}
    assert_close(model(**mm.shard_batch(batch)).loss, model(**batch).loss, 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_in_a_short_dtype_only_the_plain_loss_is_replaced(patched, dtype):
    def loss(function):
        model = built(head(lambda _, logits, labels, __: function(logits, labels))).to(dtype)
        return model(**mm.shard_batch(models.packed(DOCS))).loss

    for function in shifted, by_hand:
        for recording in True, False:
            with torch.set_grad_enabled(recording):
                assert_close(loss(function), models.expected("llama", DOCS)[0], 5e-3)
    with pytest.raises(mm.UnsupportedError, match="a loss of its own"):
        loss(lambda logits, labels: shifted(logits / 1.05, labels))
    with pytest.raises(mm.UnsupportedError, match="a loss of its own"), torch.no_grad():
        loss(lambda logits, labels: 1.025 * shifted(logits, labels))


def _head_gathered_on_its_own():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2)
    model = mm.parallelize_model(built(EXACT["plain"]), ["Linear"], check=False)
    model(**mm.shard_batch(models.packed(DOCS))).loss.backward()
    models.assert_same_gradients(models.gradients(model), models.expected("llama", DOCS)[1])


@pytest.mark.slow
def test_testing_the_gradient_does_not_disturb_fsdp():
    run_ranks(2, _head_gathered_on_its_own)


def adding(term):
    class Adds(transformers.LlamaForCausalLM):
        factor = 0.0

        def forward(self, teacher=None, **kwargs):
            output = super().forward(**kwargs)
            output.loss = output.loss + term(self, output.logits, teacher)
            return output

    return built(Adds)


LATER = {
    "a factor": lambda model, logits, _: model.factor * z_loss(logits),
    "a factor in a tensor": lambda model, logits, _: torch.tensor(model.factor) * z_loss(logits),
    "a branch": lambda model, logits, _: z_loss(logits) if model.factor else 0,
}


@pytest.mark.parametrize("switch", LATER)
def test_a_term_is_refused_in_the_step_that_switches_it_on(patched, switch):
    model, local = adding(LATER[switch]), mm.shard_batch(models.packed(DOCS))
    assert_close(model(**local).loss, models.expected("llama", DOCS)[0], 1e-5)
    model.factor = 0.5
    with pytest.raises(mm.UnsupportedError, match="a loss of its own"):
        model(**local)


@pytest.mark.parametrize("plain", [shifted, by_hand, None], ids=["one call", "by hand", "the loss function"])
def test_a_term_that_the_head_switches_on_by_itself_is_refused_and_not_dropped(patched, plain):
    schedule = []

    def loss(model, logits, labels, _):
        value = plain(logits, labels) if plain else model.loss_function(logits, labels, models.VOCAB)
        return value + z_loss(logits) if schedule else value

    model, local = built(head(loss)), mm.shard_batch(models.packed(DOCS))
    assert_close(model(**local).loss, models.expected("llama", DOCS)[0], 1e-5)
    schedule.append("on")
    with pytest.raises(mm.UnsupportedError, match="a loss of its own"):
        model(**local)


def test_a_sum_that_is_switched_on_later_is_kept(patched):
    def loss(model, logits, _, kwargs):
        return (1 + model.factor) * summed(logits, **kwargs)

    model, local = built(type("Scheduled", (head(loss),), {"factor": 0.0})), mm.shard_batch(models.packed(DOCS))
    for model.factor in 0.0, 0.5, 1.0:
        assert_close(model(**local).loss, (1 + model.factor) * models.expected("llama", DOCS)[0], 1e-5)


def test_a_factor_or_a_weight_that_starts_at_one_is_not_dropped(patched):
    local = mm.shard_batch(models.packed(DOCS))
    learnt = built(head(lambda model, logits, labels, _: shifted(logits * model.scale, labels)))
    scheduled = built(type(learnt))
    learnt.scale, scheduled.scale = torch.nn.Parameter(torch.ones(())), 1.0
    scheduled(**local)
    scheduled.scale = 0.5
    for model in learnt, scheduled:
        with pytest.raises(mm.UnsupportedError, match="a loss of its own"):
            model(**local)


def test_a_head_may_have_another_loss_in_eval_mode(patched):
    def loss(model, logits, labels, kwargs):
        return summed(logits, **kwargs) if model.training else shifted(logits, labels)

    model, local = built(head(loss)), mm.shard_batch(models.packed(DOCS), num_items_in_batch=70)
    for training in True, False, True:
        assert_close(model.train(training)(**local).loss, models.expected("llama", DOCS)[0] / 2, 1e-5)


def test_a_term_that_a_keyword_brings_is_not_added_for_each_micro_batch(patched):
    model = adding(lambda _, logits, teacher: 0 if teacher is None else (logits - teacher).square().mean())
    batch = {"input_ids": DOCS[0][None], "labels": DOCS[0][None]}
    taught = batch | {"teacher": torch.ones(1, 25, models.VOCAB)}
    with torch.no_grad():
        model(**mm.shard_batch(batch))
        assert_close(model(**mm.shard_batch(taught)).loss, model(**taught).loss, 1e-6)
        with pytest.raises(mm.UnsupportedError, match="a loss of its own"):
            model(**mm.shard_batch(taught, num_items_in_batch=mm.count_targets([taught] * 2)))


def _weighs_one_token(_, logits, labels, __):
    targets = labels[:, 1:].flatten()
    return (shifted(logits, labels, reduction="none") * (1 + (targets == 96))).sum() / (targets != -100).sum()


class MasksOneToken(transformers.LlamaForCausalLM):
    def forward(self, labels=None, **kwargs):
        return super().forward(labels=labels.masked_fill(labels == 96, -100), **kwargs)


def test_a_loss_that_treats_a_special_token_in_its_own_way_is_refused(patched):
    rare = [doc.clone() for doc in DOCS]
    rare[0][5] = 96
    skips_it = head(lambda _, logits, labels, __: shifted(logits, labels.masked_fill(labels == 96, -100)))
    for model_class in MasksOneToken, head(_weighs_one_token), skips_it:
        with pytest.raises(mm.UnsupportedError, match="Make it a sum over"):
            built(model_class).bfloat16()(**mm.shard_batch(models.packed(rare)))


def _by_token(logits, labels):
    return shifted(logits, labels, reduction="none")


def _masks_a_token_in_place(_, logits, labels, __):
    labels = labels.clone()
    labels[labels == 96] = -100
    return shifted(logits, labels)


BY_THE_BATCH = {
    "weights": lambda _, logits, labels, kwargs: (
        (_by_token(logits, labels) * kwargs["weights"][0, 1:]).sum() / kwargs["weights"][0, 1:].sum()
    ),
    "a mask": lambda _, logits, labels, kwargs: _by_token(logits, labels)[kwargs["keep"][0, 1:].bool()].mean(),
    "a weight for the row": lambda _, logits, labels, kwargs: by_hand(logits, labels) * kwargs.get("row", [1])[0],
    "a prompt's length": lambda _, logits, labels, kwargs: shifted(
        logits[:, kwargs.get("prompt", 0) :], labels[:, kwargs.get("prompt", 0) :]
    ),
    "a rare label": _masks_a_token_in_place,
}


@pytest.mark.parametrize("cause", BY_THE_BATCH)
def test_what_a_batch_brings_to_a_loss_is_kept_on_one_row_and_refused_under_accumulation(patched, cause):
    model, ids = built(head(BY_THE_BATCH[cause])), DOCS[0].index_fill(0, torch.tensor(5), 96)[None]
    batch = {"input_ids": ids, "labels": ids, "weights": torch.ones(1, 25), "keep": torch.ones_like(ids)}
    model(**mm.shard_batch(batch))
    batch |= {"weights": torch.linspace(1, 3, 25)[None], "keep": ids % 2, "row": torch.tensor([0.25]), "prompt": 9}
    assert_close(model(**mm.shard_batch(batch)).loss, model(**batch).loss, 1e-6)
    with pytest.raises(mm.UnsupportedError, match="a loss of its own"):
        model(**mm.shard_batch(batch, num_items_in_batch=100))


def test_a_loss_function_that_a_checkpoint_would_call_unbound_is_refused(patched):
    def loss(model, logits, labels, _):
        return checkpoint(lambda each: model.loss_function(each, labels, models.VOCAB), logits, use_reentrant=True)

    output = built(head(loss))(**mm.shard_batch(models.packed(DOCS), num_items_in_batch=100))
    with pytest.raises(mm.UnsupportedError, match="in a checkpoint"):
        output.loss.backward()


def _settled_calls():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2, timeout=20)
    local, passes = mm.shard_batch(models.packed(DOCS)), []
    for model_class in transformers.LlamaForCausalLM, EXACT["plain"], EXACT["plain, by hand"], EXACT["fused"]:
        model = built(model_class)
        model(**local)
        model.model.norm.register_forward_hook(lambda *_: passes.append(1))
        passes.clear()
        unused = {name: mock.Mock(side_effect=AssertionError(name)) for name in ("all_reduce", "all_gather_object")}
        with mock.patch.multiple(dist, **unused), torch.profiler.profile() as profile:
            for _ in range(3):
                model(**local)
        assert len(passes) == 3
        computed = sum(event.name == "aten::cross_entropy_loss" for event in profile.events())
        assert computed == (6 if model_class is EXACT["plain, by hand"] else 3)  # That one's value is compared.


def test_a_settled_call_has_no_hidden_pass_no_agreement_and_one_cross_entropy():
    run_ranks(2, _settled_calls)


def _edited_afterwards():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2, timeout=20)
    model, local = models.build("llama"), mm.shard_batch(models.packed(DOCS))
    assert model(**copy.deepcopy(local)).loss == model(**local).loss
    if dist.get_rank() == 1:  # It raises by itself, with no collective.
        in_a_copy, through_numpy = copy.deepcopy(local), copy.copy(local)
        in_a_copy["labels"][0, 0] = -100
        replaced = local | {"labels": local["labels"].clamp(max=50)}
        for edited in in_a_copy, replaced, through_numpy:
            if edited is through_numpy:
                edited["labels"].numpy()[0, 0] = -100
            for call in (lambda batch: model(**batch)), (lambda batch: mm.token_log_probs(model, batch)):
                with pytest.raises(mm.InputError, match="before shard_batch"):
                    call(edited)


def test_labels_that_are_edited_after_shard_batch_are_refused_at_once():
    run_ranks(2, _edited_afterwards)


def test_another_ignore_index_is_refused(patched):
    with pytest.raises(mm.InputError, match="leave out ignore_index"):
        models.build("llama")(**mm.shard_batch(models.packed(DOCS)), ignore_index=0)


def test_a_loss_function_of_the_users_is_kept_if_it_is_a_sum(patched):
    model, local = models.build("llama"), mm.shard_batch(models.packed(DOCS))
    model.loss_function = lambda **kwargs: 2 * summed(**kwargs)
    assert_close(model(**local).loss, 2 * models.expected("llama", DOCS)[0], 1e-5)
    model.loss_function = lambda logits, **kwargs: summed(logits, **kwargs) + z_loss(logits)
    with pytest.raises(mm.UnsupportedError, match="a loss of its own"):
        model(**local)


def test_the_labels_cross_no_boundary_for_a_head_that_the_patch_cannot_see(patched):
    local = mm.shard_batch(models.packed(DOCS))
    logits = models.build("llama")(local["input_ids"], position_ids=local["position_ids"]).logits
    assert_close(shifted(logits, local["labels"]), models.expected("llama", DOCS)[0], 1e-5)


def test_a_masked_lm_counts_a_documents_first_label(patched):
    if models.VERSION < (5, 0):
        pytest.skip("BERT does not use the attention registry in transformers 4")
    ours, eager, batch = models.build("bert"), models.build("bert", "eager"), models.packed(DOCS)
    logits = torch.cat([eager(doc[None]).logits[0] for doc in DOCS])
    for labels in batch["labels"], batch["labels"].masked_fill(batch["position_ids"] == 0, -100):
        assert_close(ours(**mm.shard_batch(batch | {"labels": labels})).loss, cross_entropy(logits, labels[0]), 1e-5)


def test_two_threads_inside_one_model_keep_their_own_targets(patched):
    model, both_inside, losses = built(PassesOn), threading.Barrier(2, timeout=60), {}
    model(**mm.shard_batch(models.packed(DOCS)))  # Its check comes first.
    model.model.norm.register_forward_hook(lambda *call: (both_inside.wait(), call[-1])[1])
    batches = {"one": DOCS, "other": models.documents([19, 7, 12])}

    def run(name):
        losses[name] = model(**mm.shard_batch(models.packed(batches[name]))).loss

    threads = [threading.Thread(target=run, args=[name]) for name in batches]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    for name, docs in batches.items():
        assert_close(losses[name], models.expected("llama", docs)[0], 1e-5)


@pytest.mark.parametrize("fused_first", [True, False])
def test_a_heads_own_cross_entropy_is_fused_too(fused_first):
    with mm.apply_transformers_attention_patch(strict=True):
        model, local = built(EXACT["plain"]), mm.shard_batch(models.packed(DOCS))
        if not fused_first:
            model(**local)
        mm.fuse_model(model, ops=["loss"])
        output = model(**local)
        output.loss.backward()
    assert output.logits is None
    assert_close(output.loss, models.expected("llama", DOCS)[0], 1e-5)
    models.assert_same_gradients(models.gradients(model), models.expected("llama", DOCS)[1])
