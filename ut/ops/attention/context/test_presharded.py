"""Callers that shard for themselves. The placements are written out here from their conventions."""

import itertools
import sys
import types
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.context import mindspeed_ring
from mm_fsdp_ops.ops.attention.verify import oracle
from mm_fsdp_ops.ops.attention.verify.case import TOLERANCE, Case, compare, positions_of
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.meshes import with_backends
from ut.ranks import run_ranks


def zigzag(case, ring):
    chunks = torch.arange(case.q_len).tensor_split(2 * ring)
    return [torch.cat([chunks[r], chunks[-1 - r]]) for r in range(ring)]


def contiguous(case, ring):
    return torch.arange(case.q_len).tensor_split(ring)


def by_document(case, ring, shares=None):
    documents = torch.arange(case.q_len).split(case.lengths)
    pieces = [
        x.tensor_split(ring) if shares is None else x.split(shares[:, d].tolist()) for d, x in enumerate(documents)
    ]
    return [torch.cat(held) for held in zip(*pieces, strict=True)]


def check(case, mine, attend=mm.flash_attention_forward, whole_mask=False, **extra):
    """Run this rank's tokens, and compare the sum over the ranks with the oracle."""

    def sharded(module, q, k, v, input_layout, **keywords):
        dim = 2 if input_layout in ("1NTD", "BNSD") else 1
        for name in ["position_ids"] + ["attention_mask"] * (not whole_mask):
            if keywords.get(name) is not None:
                keywords[name] = keywords[name][:, mine]
        out, _ = attend(module, *(x.index_select(dim, mine) for x in (q, k, v)), input_layout=input_layout, **keywords)
        dim = 2 if input_layout == "BNSD" else 1
        return out.new_zeros(*out.shape[:dim], case.q_len, *out.shape[dim + 1 :]).index_copy(dim, mine, out), None

    actual = {name: x.detach().contiguous() for name, x in case.actual(attend=sharded, **extra).items()}
    for x in actual.values():
        dist.all_reduce(x)
    compare(actual, case.expected(), 2e-5, case)


def _mindspeed_mm(ulysses, ring, backend):
    mm.apply_transformers_attention_patch(backend)
    mm.init_parallel_state(ulysses, ring, presharded=True, timeout=60)
    u, r = divmod(dist.get_rank(), ring)

    def mine(by_ring_rank):
        return by_ring_rank[r].tensor_split(ulysses)[u]

    dense = zigzag if ring > 1 else contiguous
    holes = ("111100111100", "000111111111")
    for causal in True, False:
        for case in [
            Case(batch=2, sinks=True, heads=(12, 3)),
            Case(batch=2, window=3, layout="BSND"),
            Case(layout="BNSD", softcap=1.0),
            Case(batch=2, padding=holes, window=4),
            Case(lengths=(12,), by="positions"),
        ]:
            case = replace(case, causal=causal)
            check(case, mine(dense(case, ring)), total_seq_len=12, ring_in_bnsd=causal)
        check(case := Case(batch=2, padding=holes, causal=causal), mine(dense(case, ring)), whole_mask=True)
        for case in Case(lengths=(1, 2, 9), window=5), Case(q_len=3, lengths=(1, 2), layout="1TND"):
            case = replace(case, causal=causal)
            check(case, mine(by_document(case, ring) if ring > 1 else contiguous(case, 1)), total_seq_len=case.q_len)
        if ring > 1:
            shares = torch.tensor([[5, 0]] + [[1, 2]] * (ring - 1))
            case = Case(q_len=int(shares.sum()), lengths=tuple(shares.sum(0).tolist()), causal=causal)
            local_sums = {"cu_seq_lens_q": shares[r].cumsum(0), "cu_seq_lens_k": shares[r].cumsum(0)}
            check(case, mine(by_document(case, ring, shares)), seq_split_lens=shares, **local_sums)
    check(case := Case(q_len=7, causal=False, window=3), mine(contiguous(case, ring)), total_seq_len=7)
    if ring > 1:
        shares = torch.tensor([7] + [2] * (ring - 1))
        case = Case(q_len=int(shares.sum()), causal=False, layout="BSND")
        check(case, mine(torch.arange(case.q_len).split(shares.tolist())), seq_split_lens=shares)
    else:
        check(case := Case(batch=2, lengths=(3, 9, 12), by="positions"), mine(contiguous(case, 1)))
    Case().check(skip_ulysses=True)
    Case(q_len=16, lengths=(16,), causal=False).check()  # A tower whose offsets cover its whole, replicated input.


@with_backends([(2, 1), (4, 1), (1, 3), (2, 2)])
def test_mindspeed_mm_convention(mesh, backend):
    ulysses, ring = mesh
    run_ranks(ulysses * ring, _mindspeed_mm, ulysses, ring, backend)


def _refusals():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2, presharded=True, timeout=30)
    rank = dist.get_rank()
    for case, extra, error, message in [
        (Case(q_len=4 - rank), {}, mm.InputError, "4 equal chunks"),
        (Case(q_len=4), {"total_seq_len": 12}, mm.InputError, "total_seq_len is 12"),
        (Case(q_len=4, lengths=(1, 3)), {}, mm.InputError, "ends at 4, but the batch has 8"),
        (Case(q_len=4), {"cu_seq_lens_q": [0, 3 + rank, 8]}, mm.InputError, "disagree"),
        (Case(q_len=4), {"cu_seq_lens_q": [0, 3, 8]}, mm.InputError, r"placement gives \[5, 3\]"),
        (Case(q_len=4, lengths=(2, 2), by="positions"), {}, mm.InputError, "do not say how"),
        (Case(q_len=4), {"seq_split_lens": [4, 4]}, mm.InputError, "must be a tensor"),
        (Case(q_len=4), {"seq_split_lens": torch.tensor([4, 2, 2])}, mm.InputError, "each of the 2 ring ranks"),
        (Case(mask="bool"), {}, mm.UnsupportedError, "4-D"),
        (Case(bias=True), {}, mm.UnsupportedError, "position_bias"),
        (Case(q_len=1, k_len=4), {}, mm.UnsupportedError, "no cache"),
        (
            Case(),
            {"attend": ALL_ATTENTION_FUNCTIONS["mm_flash_attention_2_with_sp"]},
            mm.UnsupportedError,
            "contiguous",
        ),
    ]:
        with pytest.raises(error, match=message):
            case.actual(**extra)
    with pytest.raises(mm.UnsupportedError, match="Pass global position_ids"):
        models.build("llama")(torch.tensor([[5, 6]]))


def test_every_rank_refuses():
    run_ranks(2, _refusals)


def _with_sp(name):
    mm.apply_transformers_attention_patch()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("sp", "dp"))  # Ranks 0 and 2 share a sequence.
    state = mm.init_parallel_state(mesh=mesh, extra_parallel_sizes=(2,))
    assert (state.dp_rank, state.ulysses_size) == (dist.get_rank() % 2, 2)
    assert (state.fsdp_mesh.size(), state.extra_meshes[0].shape) == (4, (1, 2, 2))
    model, eager = models.build("mistral", name), models.build("mistral", "eager")
    docs = models.documents([3, 6, 1], seed=state.dp_rank)
    batch, mine = models.packed(docs), slice(5 * mesh["sp"].get_local_rank(), 5 * mesh["sp"].get_local_rank() + 5)
    expected = torch.cat([eager(doc[None]).logits for doc in docs], 1)[:, mine]
    offsets = mm.prepare_flash_attention_kwargs(batch["position_ids"])
    for extra in offsets, offsets | {"attention_mask": torch.ones(1, 10)}, {}:
        logits = model(
            batch["input_ids"][:, mine], position_ids=batch["position_ids"][:, mine], use_cache=False, **extra
        ).logits
        assert_close(logits, expected, 2e-5)
    local = mm.shard_batch(batch)
    logits = mm.gather_sequence(models.build("mistral")(**local).logits, local)
    assert_close(logits[:, mine], expected, 2e-5)


@pytest.mark.parametrize("name", ["mm_flash_attention_2_with_sp", "veomni_flash_attention_3_with_sp"])
def test_contiguous_slices_on_an_adopted_mesh(name):
    run_ranks(4, _with_sp, name)


def _gathering_ring(q, k, v, n, cp_para, softmax_scale=None, attn_mask=None, dropout_p=0.0):
    """MindSpeed's contract (SBH, zigzag), met by gathering the keys."""
    from torch.distributed.nn.functional import all_gather

    size, width = cp_para["cp_size"], q.shape[2] // n
    assert cp_para["cp_global_ranks"][cp_para["rank"]] == dist.get_rank()
    held = zigzag(Case(q_len=len(q) * size), size)
    k, v = (torch.cat(all_gather(x, group=cp_para["cp_group"])) for x in (k, v))
    seen = (torch.cat(held) <= held[cp_para["rank"]][:, None]) | (not cp_para["causal"])
    q, k, v = (x.double().unflatten(2, (-1, width)).permute(1, 2, 0, 3) for x in (q, k, v))
    return oracle.attention(q, k, v, seen, scale=softmax_scale).transpose(0, 1).flatten(2).float()


def _mindspeed_engine():
    mm.apply_transformers_attention_patch("npu-emulated")
    with pytest.raises(mm.UnsupportedError, match="cannot import MindSpeed"):
        mm.init_parallel_state(ring_size=2, ring_engine="mindspeed")
    sys.modules[mindspeed_ring.MODULE] = types.SimpleNamespace(ringattn_context_parallel=_gathering_ring)
    mm.init_parallel_state(ring_size=2, presharded=True, ring_engine="mindspeed")
    mine = zigzag(Case(), 2)[dist.get_rank()]
    with mm.record_routes() as routes:
        for causal, layout in itertools.product([True, False], ["1NTD", "BSND"]):
            check(Case(batch=2, causal=causal, layout=layout), mine)
    assert {route.kernel for route in routes} == {"ringattn_context_parallel"}
    for case, lack in (Case(window=3), "sliding"), (Case(sinks=True), "sinks"), (Case(lengths=(4, 8)), "packed"):
        with pytest.raises(mm.UnsupportedError, match=f"cannot compute {lack}"):
            check(case, mine)
    ids = positions_of([10])[None]
    with pytest.raises(mm.UnsupportedError, match="equal zigzag chunks"):
        models.build("llama")(**mm.shard_batch({"input_ids": ids}))


def test_mindspeed_ring_engine():
    run_ranks(2, _mindspeed_engine, fresh=True)


def _one_shard_keeps_its_length():
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(ulysses_size=2, presharded=True, timeout=20)
    for length in 10, 9:
        case = Case(q_len=length)
        q, k, v = (case.leaves(torch.float32)[name].split(5, 2)[state.cp_rank] for name in "qkv")
        out, _ = mm.flash_attention_forward(None, q, k, v, None)
        compare({"out": out}, {"out": case.expected()["out"].split(5, 1)[state.cp_rank]}, TOLERANCE[torch.float32])


def test_a_rank_whose_shard_repeats_its_shape_still_hears_from_the_others():
    run_ranks(2, _one_shard_keeps_its_length)
