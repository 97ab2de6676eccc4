"""Gated delta nets, against one eager process that sees each document alone."""

import importlib
import itertools

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.meshes import pairwise
from ut.ranks import run_ranks
from ut.training.test_fsdp import assert_matches, train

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


@pairwise([(2, 1), (1, 2), (1, 3), (2, 2), (1, 5)], FAMILIES)
@pytest.mark.slow
def test_meshes(mesh, family, backend):
    """Three ranks cut through a pair of heads that share keys, and five leave a rank with no head."""
    ulysses, ring = mesh
    options = {"activation_checkpointing": True, "skip_flash_attn_recompute": ring == 2}
    run_ranks(ulysses * ring, train, [family], backend, {"ulysses_size": ulysses, "ring_size": ring}, options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_kernel_that_takes_offsets_gets_the_whole_row_at_once(monkeypatch, family):
    docs = models.documents([3, 5, 4])
    expected = models.expected(family, docs)
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    plain, calls = module.torch_chunk_gated_delta_rule, []

    def fast(q, k, v, g, beta, use_qk_l2norm_in_kernel, cu_seqlens=None, **rest):
        calls.append(cu_seqlens.tolist())
        parts = ([x[:, a:b] for x in (q, k, v, g, beta)] for a, b in itertools.pairwise(calls[-1]))
        return torch.cat([plain(*x[:3], g=x[3], beta=x[4], use_qk_l2norm_in_kernel=True)[0] for x in parts], 1), None

    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", fast)
    with mm.apply_transformers_attention_patch():
        ours = models.build(family)
        loss = ours(**mm.shard_batch(models.packed(docs))).loss
    loss.backward()
    assert calls == [[0, 1, 2], [0, 3, 8, 12]]  # The probe, then the batch.
    assert_matches((loss, models.gradients(ours)), expected)


def test_a_layer_whose_kernels_are_out_of_reach_is_refused(patched):
    ours = models.build("qwen3_next")
    ours.model.layers[0].linear_attn.forward = lambda hidden_states, **rest: hidden_states
    with pytest.raises(mm.UnsupportedError, match="did not call"):
        ours(**models.packed(models.documents([3, 5])))


def test_a_delta_net_that_is_checkpointed_apart_from_its_layer_is_refused(patched):
    ours = models.build("qwen3_next")
    ours.model.layers[0].linear_attn = checkpoint_wrapper(ours.model.layers[0].linear_attn)
    with pytest.raises(mm.UnsupportedError, match="Checkpoint whole layers"):
        ours(**models.packed(models.documents([3, 5])))


def test_without_its_hook_the_family_is_refused_by_name():
    patch = mm.apply_transformers_attention_patch(skip_families=["qwen3_next"])
    with patch, pytest.raises(mm.UnsupportedError, match="Qwen3NextGatedDeltaNet"):
        models.build("qwen3_next")(**models.packed(models.documents([3, 5])))
