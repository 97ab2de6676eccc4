"""Buffers that are refilled without counting a version, as by a broadcast or through numpy."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.verify.case import positions_of
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.ranks import run_ranks

FIRST, SECOND = models.documents([19, 7, 12]), models.documents([5, 30, 3], seed=1)


def refill(buffers, batch):
    for name, x in buffers.items():
        x.numpy()[...] = batch[name].numpy()


def copied(batch):
    return {name: x.clone() for name, x in batch.items()}


def offsets_alone(docs):
    return {name: x for name, x in models.with_offsets(docs).items() if name != "position_ids"}


def dense_mask(docs):
    batch, seen = models.packed(docs), torch.block_diag(*(torch.ones(len(x), len(x)).tril() for x in docs)) > 0
    return batch | {"attention_mask": torch.zeros(1, 1, *seen.shape).masked_fill(~seen, -torch.inf)}


FORMS = pytest.mark.parametrize("form", [models.packed, offsets_alone, dense_mask])


@FORMS
@pytest.mark.parametrize("checkpointing", [False, True])
def test_two_batches_in_flight_through_one_buffer(patched, form, checkpointing):
    model, buffers, losses = models.build("llama"), copied(form(FIRST)), []
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for docs in FIRST, SECOND:
        refill(buffers, form(docs))
        buffers["labels"].numpy()[positions_of(map(len, docs))[None] == 0] = -100
        losses.append(model(**buffers, use_cache=False).loss)
    for loss, docs in zip(losses, (FIRST, SECOND), strict=True):
        model.zero_grad()
        loss.backward()
        expected_loss, expected = models.expected("llama", docs)
        assert_close(loss, expected_loss, 1e-5)
        models.assert_same_gradients(models.gradients(model), expected)


def test_a_padding_mask_is_read_again(patched):
    ours, eager = models.build("llama"), models.build("llama", "eager")
    ids, mask = FIRST[0][None], torch.ones(1, 19, dtype=torch.bool)
    with torch.no_grad():
        for padding in 2, 5:
            mask.numpy()[0, :padding] = False
            assert_close(ours(ids, mask).logits[:, padding:], eager(ids[:, padding:]).logits, 2e-5)


def _broadcast_batches(sizes):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(**sizes)
    model, buffers, shards = mm.parallelize_model(models.build("llama")), copied(models.packed(FIRST)), []
    for docs in FIRST, SECOND:
        if dist.get_rank() == 0:
            refill(buffers, models.packed(docs))
        for x in buffers.values():
            dist.broadcast(x, 0)
        shards.append(mm.shard_batch(buffers))
    for local, docs in zip(shards, (FIRST, SECOND), strict=True):
        model.zero_grad()
        model(**local).loss.backward()
        models.assert_same_gradients(models.gradients(model), models.expected("llama", docs)[1])


@pytest.mark.parametrize("sizes", [{}, {"ring_size": 2}])
def test_shard_batch_on_a_buffer_that_is_broadcast_into(sizes):
    run_ranks(2, _broadcast_batches, sizes)


def attend(x, positions, **keywords):
    return mm.flash_attention_forward(None, x, x, x, None, input_layout="1TND", position_ids=positions, **keywords)[0]


def expected(x, lengths):
    parts = (part.transpose(1, 2) for part in x.double().split(lengths, 1))
    attention = torch.nn.functional.scaled_dot_product_attention
    return torch.cat([attention(part, part, part, is_causal=True) for part in parts], 2).transpose(1, 2)


def test_a_direct_call_reads_its_positions_again():
    x, positions = torch.randn(1, 8, 2, 4), torch.zeros(1, 8, dtype=torch.long)
    for lengths in [3, 5], [6, 2], [6, 2]:
        positions.numpy()[0] = positions_of(lengths)
        assert_close(attend(x, positions), expected(x, lengths), 1e-5)


@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "compiled"])
def test_a_direct_call_goes_back_over_the_boundaries_that_it_saw(how):
    x, positions = torch.randn(1, 8, 2, 4, requires_grad=True), positions_of([3, 5])[None]

    def run():
        if how == "compiled":
            return torch.compile(attend, backend="aot_eager")(x, positions).sin().sum()
        return checkpoint(attend, x, positions, use_reentrant=how == "reentrant").sin().sum()

    first, second = run(), run()
    positions.numpy()[0] = positions_of([6, 2])
    first.backward()
    assert_close(x.grad, torch.autograd.grad(expected(x, [3, 5]).sin().sum(), x)[0], 1e-5)
    if how != "reentrant":
        attend(x, positions)  # The old boundaries are now gone.
        with pytest.raises(mm.InputError, match="overwritten before its backward"):
            second.backward()


def _one_slice_changes():
    mm.init_parallel_state(ulysses_size=2, presharded=True, timeout=20)
    x, positions = torch.randn(1, 8, 2, 4), torch.zeros(1, 4, dtype=torch.long)
    mine = slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4)
    for lengths in [5, 3], [7, 1]:  # Rank 0 has the same positions both times.
        positions.numpy()[0] = positions_of(lengths)[mine]
        assert_close(attend(x[:, mine], positions, total_seq_len=8), expected(x, lengths)[:, mine], 1e-5)


def test_presharded_ranks_stay_in_step_when_one_slice_changes():
    run_ranks(2, _one_slice_changes)
