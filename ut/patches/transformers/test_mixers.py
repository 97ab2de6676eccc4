"""Recurrent layers, against one eager process that sees each document alone."""

import importlib
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.recurrence import tiles
from mm_fsdp_ops.ops.verification import assert_close
from mm_fsdp_ops.patches.transformers.mixer_functions import in_plain_torch
from ut import models
from ut.meshes import pairwise
from ut.ranks import run_ranks
from ut.sweep import test_causal_lms as sweep
from ut.training.test_fsdp import assert_matches, step, train

FAMILIES = models.available("qwen3_5", "qwen3_next")


@pytest.mark.parametrize("form", [models.packed, models.with_offsets])
@pytest.mark.parametrize("lengths", [[3, 5], [1, 70, 2, 1, 66]])
@pytest.mark.parametrize("family", FAMILIES)
def test_state_restarts_at_each_document(backend, family, lengths, form):
    ours, docs = models.build(family), models.documents(lengths)
    loss = ours(**mm.shard_batch(form(docs))).loss
    loss.backward()
    assert_matches((loss, models.gradients(ours)), models.expected(family, docs))


@pytest.mark.parametrize("family", FAMILIES)
def test_several_packed_rows_with_padding_and_the_cache_left_on(patched, family):
    ours, eager, docs = (
        models.build(family).eval(),
        models.build(family, "eager").eval(),
        models.documents([3, 4, 2, 5]),
    )
    mask = torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    logits = ours(**models.packed(docs, rows=2), attention_mask=mask, use_cache=True).logits[mask.bool()]
    assert_close(logits, torch.cat([eager(doc[None]).logits[0] for doc in docs])[:12], 2e-5)
    with pytest.raises(mm.UnsupportedError, match="hides tokens inside a document"):
        ours(**models.packed(docs[:2]), attention_mask=torch.tensor([[1, 0, 1, 1, 1, 1, 1]]))


@pairwise([(2, 1), (1, 3), (2, 2)], FAMILIES)
@pytest.mark.slow
def test_meshes(mesh, family, backend):
    ulysses, ring = mesh
    options = {"activation_checkpointing": True, "skip_flash_attn_recompute": ring == 2}
    run_ranks(ulysses * ring, train, [family], backend, {"ulysses_size": ulysses, "ring_size": ring}, options)


def _fused_and_sharded(model_types, sizes):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(*sizes, timeout=120)
    for model_type in model_types:
        family = sweep.Family(model_type)
        options = {"activation_checkpointing": True, "skip_flash_attn_recompute": sizes[0] == 1}
        model = mm.parallelize_model(family.ours, check=False, **options)
        mm.fuse_model(model)
        assert_matches(step(model, [models.packed(sweep.DOCUMENTS)]), family.alone[1:])


@pytest.mark.slow
@pytest.mark.skipif(models.VERSION < (5, 27), reason="earlier releases share these functions among fewer families")
@pytest.mark.parametrize(
    ("sizes", "model_types"),
    [((1, 3), ["kimi_linear", "falcon_h1", "mamba", "zamba"]), ((2, 2), ["nemotron_h", "lfm2", "mamba2", "zamba2"])],
)
def test_other_families_fused_under_fsdp2(sizes, model_types):
    """Each kind of function, a model with no attention, and layers inside layers. The sweep has all on a ring of 2."""
    run_ranks(sizes[0] * sizes[1], _fused_and_sharded, model_types, sizes)


def _marked_for_stock_kernels_alone():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2, timeout=60)
    row = {"input_ids": torch.ones(1, 8, dtype=torch.long)}
    for marks in {"seq_idx": torch.arange(8)[None] // 5}, {"cu_seqlens": torch.tensor([0, 5, 8])}:
        with pytest.raises(mm.InputError, match="only by seq_idx or cu_seqlens"):
            mm.shard_batch(row | marks)
        mm.shard_batch(row | marks | {"position_ids": torch.arange(8)[None] % 5})


def test_documents_that_only_stock_kernels_would_see_are_not_sharded_as_one():
    run_ranks(2, _marked_for_stock_kernels_alone)


def test_whole_rows_run_on_our_kernel_unless_stock_code_must_run(patched):
    ours, docs = models.build("qwen3_next"), models.documents([70, 9])
    with mock.patch.object(tiles, "KERNEL", tiles.KERNEL._replace(scan=mock.Mock(wraps=tiles.scan))) as kernel:
        assert ours(input_ids=docs[0][None], use_cache=True).past_key_values is not None
        with pytest.raises(mm.InputError, match="only by seq_idx"):
            ours(input_ids=docs[1][None], seq_idx=torch.arange(9)[None] // 5, use_cache=False)
        assert not kernel.scan.called
        loss = ours(**mm.shard_batch(models.padded(docs))).loss
        assert kernel.scan.called
    loss.backward()
    assert_matches((loss, models.gradients(ours)), models.expected("qwen3_next", docs))


@pytest.mark.parametrize(
    ("name", "inputs"), [("torch_chunk_gated_delta_rule", "query, key, value"), ("causal_conv1d_fn", "x, weight, bias")]
)
def test_a_family_whose_function_computes_something_else_is_refused(monkeypatch, name, inputs):
    module = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    if getattr(module, name) is None:
        pytest.skip("this transformers writes the convolution out")
    monkeypatch.setattr(module, "usual", in_plain_torch(getattr(module, name)), raising=False)
    # A function counts as the family's own only if it has the module's globals.
    monkeypatch.setattr(module, name, eval(f"lambda {inputs}, **rest: usual({inputs} * 2, **rest)", vars(module)))
    with mm.apply_transformers_attention_patch(), pytest.raises(mm.UnsupportedError, match="Qwen3NextGatedDeltaNet"):
        models.build("qwen3_next")(**models.packed(models.documents([3, 5])))


def test_a_layer_whose_scan_has_another_name_is_refused(monkeypatch):
    ours = models.build("qwen3_next", "eager")
    monkeypatch.delattr(f"{type(ours).__module__}.torch_chunk_gated_delta_rule")
    with mm.apply_transformers_attention_patch(), pytest.raises(mm.UnsupportedError, match="Qwen3NextGatedDeltaNet"):
        ours(**mm.shard_batch(models.packed(models.documents([3, 5]))))


def test_a_layer_whose_kernels_are_out_of_reach_is_refused(patched):
    ours = models.build("qwen3_next")
    ours.model.layers[0].linear_attn.forward = lambda hidden_states, **rest: hidden_states
    with pytest.raises(mm.UnsupportedError, match="did not call"):
        ours(**models.packed(models.documents([3, 5])))


def test_a_delta_net_that_is_checkpointed_apart_from_its_layer_is_refused(patched):
    ours = models.build("qwen3_next")
    ours.model.layers[0].linear_attn = checkpoint_wrapper(ours.model.layers[0].linear_attn)
    with pytest.raises(mm.UnsupportedError, match="Checkpoint whole layers"):
        ours(**models.packed(models.documents([3, 5]))).loss.backward()


def test_without_its_hook_the_family_is_refused_by_name():
    patch = mm.apply_transformers_attention_patch(skip_families=["qwen3_next"])
    with patch, pytest.raises(mm.UnsupportedError, match="Qwen3NextGatedDeltaNet"):
        models.build("qwen3_next")(**models.packed(models.documents([3, 5])))
