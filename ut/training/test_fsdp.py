"""Loss and every gradient under FSDP2, against one eager process that sees each document alone."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.verify.oracle import assert_close
from ut import models
from ut.ranks import run_ranks


def mean_over_ranks(loss):
    loss = loss.detach().clone()
    dist.all_reduce(loss)
    return loss / dist.get_world_size()


def step(model, batches):
    """One optimiser step's worth of micro-batches."""
    model.zero_grad()
    count = {"num_items_in_batch": mm.count_targets(batches)} if len(batches) > 1 else {}
    total = 0
    for batch in batches:
        loss = model(**mm.shard_batch(batch, **count)).loss
        loss.backward()
        total += mean_over_ranks(loss)
    return total, models.gradients(model)


def assert_matches(actual, expected, tolerance=1e-4):
    assert_close(actual[0], expected[0], tolerance, "loss")
    models.assert_same_gradients(actual[1], expected[1], tolerance)


def train(families, backend, sizes, options):
    mm.apply_transformers_attention_patch(backend)
    state = mm.init_parallel_state(**sizes, timeout=60)
    for family in families:
        model, eager = mm.parallelize_model(models.build(family), **options), models.build(family, "eager")
        assert list(model.state_dict()) == list(eager.state_dict())
        # Replicas hold unequal token counts, and the last window is two micro-batches.
        for forms, lengths in [
            ([models.packed], [3, 14, 1, 5]),
            ([models.packed], [17]),
            ([models.packed], [2]),
            ([models.padded, models.with_offsets], [6, 2, 9]),
        ]:
            data = [
                [models.documents([n + 2 * replica for n in lengths], seed=replica + 10 * i) for i in range(len(forms))]
                for replica in range(state.dp_size)
            ]
            batches = [form(docs) for form, docs in zip(forms, data[state.dp_rank], strict=True)]
            everything = [doc for replica in data for docs in replica for doc in docs]
            assert_matches(step(model, batches), models.reference(eager, everything))


@pytest.mark.parametrize("backend", ["torch", "npu-emulated"])
@pytest.mark.parametrize(
    ("replicas", "ulysses", "ring"),
    [(2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 3), (1, 4, 1), (1, 2, 2), (1, 1, 4), (2, 2, 1), (2, 1, 2)],
)
def test_meshes(replicas, ulysses, ring, backend):
    sizes = {"ulysses_size": ulysses, "ring_size": ring}
    run_ranks(
        replicas * ulysses * ring, train, ["llama", "gpt_oss"], backend, sizes, {"activation_checkpointing": True}
    )


def test_more_families_under_hybrid():
    families = ["gemma2", "gpt_bigcode", "persimmon", "qwen3_moe"]
    run_ranks(4, train, families, "torch", {"ulysses_size": 2, "ring_size": 2}, {})


@pytest.mark.skipif(models.VERSION < (5, 18), reason="these families joined the attention registry later")
def test_families_that_drop_keywords_still_get_the_plan():
    options = {"activation_checkpointing": True}
    run_ranks(2, train, ["stablelm", "nemotron", "falcon", "phimoe"], "torch", {"ring_size": 2}, options)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its HSDP needs device events, which a CPU lacks")
@pytest.mark.parametrize("sizes", [{"dp_replicate_size": 2}, {"dp_replicate_size": 2, "ring_size": 2}])
def test_hsdp_with_tied_weights_named_as_basic_modules(sizes):
    run_ranks(4, train, ["qwen3"], "torch", sizes, {"basic_modules": ["Embedding", "Qwen3MLP"]})


def _few_labels(sizes):
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(**sizes)
    model = mm.parallelize_model(models.build("llama"))
    ids = models.documents([8])[0][None]
    last_two, nothing = ids.masked_fill(torch.arange(8) < 6, -100), torch.full_like(ids, -100)
    expected = models.reference(models.build("llama", "eager"), [{"input_ids": ids, "labels": last_two}])
    assert_matches(step(model, [{"input_ids": ids, "labels": nothing if state.dp_rank else last_two}]), expected)
    for batch in {"labels": nothing}, {"labels": ids, "attention_mask": torch.zeros_like(ids)}:
        loss, grads = step(model, [{"input_ids": ids} | batch])
        assert loss == 0
        assert not any(grad.any() for grad in grads.values())


@pytest.mark.parametrize("sizes", [{}, {"ulysses_size": 2}, {"ring_size": 2}])
def test_ranks_with_no_labels(sizes):
    run_ranks(2, _few_labels, sizes)


def _mixed_precision():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2)
    model = mm.parallelize_model(models.build("llama"), param_dtype=torch.bfloat16)
    docs = models.documents([120, 120, 61])  # 298 targets: bf16 cannot hold 298 / 2.
    local = mm.shard_batch(models.packed(docs))
    assert local["num_items_in_batch"] == 149
    assert model(**local).logits.dtype == torch.bfloat16
    model.reshard()
    assert all(isinstance(x, DTensor) and x.dtype == torch.float32 for x in model.parameters())
    assert_matches(step(model, [models.packed(docs)]), models.reference(models.build("llama", "eager"), docs), 6e-2)


def test_mixed_precision_keeps_fp32_weights():
    run_ranks(2, _mixed_precision)


def _ddp():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2)
    docs = models.documents([3, 9])
    model = torch.nn.parallel.DistributedDataParallel(models.build("llama"))
    loss, _ = step(model, [models.packed(docs)])
    assert_matches((loss, models.gradients(model.module)), models.reference(models.build("llama", "eager"), docs))


def test_ddp_in_place_of_fsdp():
    run_ranks(2, _ddp)


def _interleaved(sizes):
    patch = mm.apply_transformers_attention_patch()
    mm.init_parallel_state(**sizes)
    model, eager = (
        mm.parallelize_model(models.build("llama"), activation_checkpointing=True),
        models.build("llama", "eager"),
    )
    first, second = models.documents([3, 9]), models.documents([7, 1, 2], seed=1)
    batches = [models.packed(first), models.packed(second)]
    count = mm.count_targets(batches)
    for _ in range(2):
        model.train().zero_grad()
        loss = sum(model(**mm.shard_batch(batch, num_items_in_batch=count)).loss for batch in batches)
        loss.backward()
        assert_matches((mean_over_ranks(loss), models.gradients(model)), models.reference(eager, first + second))
        prompt = first[1][None]
        with torch.no_grad():
            assert_close(model.eval()(prompt).logits, eager(prompt).logits, 1e-5)
            local = mm.shard_batch(models.padded(first))
            logits = mm.gather_sequence(model(**local).logits, local)
            assert_close(logits[0, :3], eager(first[0][None]).logits[0], 1e-5)
            assert logits.shape == (2, 9, models.VOCAB)
            assert not logits[0, 3:].any()
        assert torch.equal(*(x.generate(prompt, max_new_tokens=2, do_sample=False) for x in (model, eager)))
        model.reshard()
    patch.undo()
    with pytest.raises(mm.UnsupportedError, match="needs the patch"):
        mm.shard_batch(batches[0])


@pytest.mark.parametrize("sizes", [{"ulysses_size": 2}, {"ring_size": 2}])
def test_two_batches_in_flight_and_generation_between_steps(sizes):
    run_ranks(2, _interleaved, sizes)


def _skipped_recompute(sizes, backend):
    mm.apply_transformers_attention_patch(backend)
    mm.init_parallel_state(**sizes)
    exchanges = []
    for name in "batch_isend_irecv", "all_to_all_single":
        real = getattr(dist, name)
        setattr(dist, name, lambda *args, _real=real, **kwargs: exchanges.append(1) or _real(*args, **kwargs))

    def run(checkpointing, option=False, **keywords):
        model = models.build("gpt_oss", attention_dropout=0.3)
        mm.parallelize_model(model, activation_checkpointing=checkpointing, skip_flash_attn_recompute=option)
        local = mm.shard_batch(models.packed(models.documents([3, 14])))
        exchanges.clear()
        with mm.record_routes() as routes:
            model(**local, **keywords).loss.backward()
        return len(routes), len(exchanges), models.gradients(model)

    plain, recomputed = run(False), run(True)
    assert (plain[0], recomputed[0]) == (2, 4)
    assert recomputed[1] > plain[1] or not sizes
    models.assert_same_gradients(recomputed[2], plain[2], 1e-6)
    for kept in run(True, option=True), run(True, skip_flash_attn_recompute=True):
        assert kept[:2] == plain[:2]
        models.assert_same_gradients(kept[2], plain[2], 1e-6)


@pytest.mark.parametrize("backend", ["torch", "npu-emulated"])
@pytest.mark.parametrize("sizes", [{}, {"ulysses_size": 2}, {"ring_size": 2}, {"ulysses_size": 2, "ring_size": 2}])
def test_skipping_the_recompute_runs_attention_and_its_exchange_once(sizes, backend):
    run_ranks(2 ** len(sizes), _skipped_recompute, sizes, backend)
