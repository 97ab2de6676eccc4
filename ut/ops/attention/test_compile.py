import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.verify.case import Case, compare
from mm_fsdp_ops.ops.attention.verify.cases import CASES
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.ranks import run_ranks
from ut.training.test_fsdp import assert_matches, step


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def compile_layers(model, compiler, fullgraph=True):
    counter = CompileCounterWithBackend(compiler)
    for layer in model.model.layers:
        layer.compile(backend=counter, fullgraph=fullgraph)
    return counter


def with_prepared_offsets(docs):
    batch = models.packed(docs)
    return batch | mm.prepare_flash_attention_kwargs(batch["position_ids"])


@pytest.mark.parametrize("form", [models.packed, with_prepared_offsets])
@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.slow
def test_a_layer_is_one_graph_whatever_the_packing(backend, family, form):
    model, eager = models.build(family), models.build(family, "eager")
    counter = compile_layers(model, "aot_eager")
    for lengths in [3, 5], [2, 2, 4], [8], [1, 1, 1, 5]:
        docs = models.documents(lengths)
        model.zero_grad()
        loss = model(**mm.shard_batch(form(docs))).loss
        loss.backward()
        assert_matches((loss, models.gradients(model)), models.reference(eager, docs))
        assert counter.frame_count == 1


@pytest.mark.slow
def test_inductor(patched):
    model, docs = models.build("llama", num_hidden_layers=1), models.documents([3, 5])
    compile_layers(model, "inductor")
    loss = model(**mm.shard_batch(models.packed(docs))).loss
    loss.backward()
    expected = models.reference(models.build("llama", "eager", num_hidden_layers=1), docs)
    assert_matches((loss, models.gradients(model)), expected)


@pytest.mark.slow
def test_the_whole_model_compiles_with_breaks(patched):
    model, batch = models.build("llama"), models.packed(models.documents([3, 5]))
    assert_close(torch.compile(model, backend="eager")(**batch).logits, model(**batch).logits, 1e-6)


@pytest.mark.parametrize(
    "name",
    ["packed rows", "packed by a list", "sinks, padded", "learned mask", "boolean mask", "BNSD", "narrow values"],
)
def test_features(backend, name):
    CASES[name].check(attend=torch.compile(mm.flash_attention_forward, backend="aot_eager", fullgraph=True))


def test_dropout(backend):
    case = Case(q_len=16, dims=(16, 16), identity=True)
    attend = torch.compile(mm.flash_attention_forward, backend="aot_eager", fullgraph=True)
    actual = case.actual(attend=attend, dropout=0.5)
    compare(actual, case.expected(kept=(actual["out"] != 0).transpose(1, 2) * 2.0), 1e-5)


def _ring():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2)
    model, eager = models.build("llama"), models.build("llama", "eager")
    counter, counts = compile_layers(model, "aot_eager", fullgraph=False), []
    mm.parallelize_model(model)
    for lengths in [3, 5], [2, 6], [8]:
        docs = models.documents(lengths)
        assert_matches(step(model, [models.packed(docs)]), models.reference(eager, docs))
        counts.append(counter.frame_count)
    assert len(set(counts)) == 1


@pytest.mark.slow
def test_context_parallelism_breaks_the_graph_but_does_not_recompile():
    run_ranks(2, _ring)


@pytest.mark.parametrize("compiled", [None, "checkpoint", "layer"])
def test_keep_attention_in_a_checkpoint_of_ones_own(backend, compiled):
    def attend(module, *tensors, **keywords):
        def layer(*tensors):
            return mm.flash_attention_forward(module, *(x * 1 for x in tensors), **keywords)[0]

        inner = torch.compile(layer, backend="aot_eager") if compiled == "layer" else layer
        return checkpoint(inner, *tensors, use_reentrant=False, context_fn=mm.keep_attention), None

    with mm.record_routes() as routes:
        whole = torch.compile(attend, backend="aot_eager") if compiled == "checkpoint" else attend
        CASES["packed rows"].check(attend=whole)
    assert len(routes) == 1


def test_a_checkpoint_that_the_flag_cannot_reach_says_so(caplog):
    def attend(*args, **keywords):
        return checkpoint(mm.flash_attention_forward, *args, use_reentrant=False, **keywords)

    Case().check(attend=attend, skip_flash_attn_recompute=True)
    assert "context_fn=mm_fsdp_ops.keep_attention" in caplog.text


def test_a_kept_output_that_was_edited_is_refused():
    def layer(x):
        return mm.flash_attention_forward(None, x, x, x, None, input_layout="BSND")[0].detach().mul_(2).mul(x).sum()

    loss = checkpoint(layer, torch.ones(1, 3, 2, 4).requires_grad_(), use_reentrant=False, context_fn=mm.keep_attention)
    with pytest.raises(mm.UnsupportedError, match="edited in place"):
        loss.backward()
