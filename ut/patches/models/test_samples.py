"""Text samples from a sampler, through pack_samples and shard_batch, against the eager model on each sample alone."""

import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

import mm_fsdp_ops as mm
from ut import models
from ut.ranks import run_ranks

LLAMA = transformers.LlamaConfig()


def chats(lengths):
    """Each way to say what to train on, and the same samples as the eager model takes them."""
    given, plain = [], []
    for index, doc in enumerate(models.documents(lengths)):
        mask = (torch.arange(len(doc)) + index) % 3 > 0
        labels = doc.masked_fill(~mask, -100)
        plain.append({"input_ids": doc[None], "labels": labels[None]})
        pad = functools.partial(torch.nn.functional.pad, pad=(2, 1))
        forms = [
            {"input_ids": doc.tolist(), "labels": labels.tolist(), "messages": [{"role": "user"}] * len(doc)},
            {"input_ids": doc[None], "assistant_masks": mask[None].long(), "image": None},
            {"input_ids": doc.numpy(), "labels": doc.tolist(), "completion_mask": mask.tolist()},
            {"input_ids": pad(doc), "assistant_masks": pad(mask), "attention_mask": pad(torch.ones_like(doc))},
        ]
        given.append(forms[index % len(forms)])
    return given, plain


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "roberta"])
def test_a_pack_has_the_loss_and_gradients_of_its_samples(patched, family):
    if family == "roberta" and models.VERSION < (5, 0):
        pytest.skip("its attention does not go through the registry")
    given, plain = chats([9, 4, 7, 5, 1])
    model = models.build(family)
    loss = model(**mm.shard_batch(mm.pack_samples([*given, {"input_ids": []}], model.config))).loss
    loss.backward()
    expected_loss, expected = models.expected(family, plain)
    assert loss.item() == pytest.approx(expected_loss.item(), 1e-5)
    models.assert_same_gradients(models.gradients(model), expected)


def test_token_types_are_kept(patched):
    samples = [{"input_ids": doc[None], "token_type_ids": doc[None] % 2} for doc in models.documents([5, 8])]
    model = models.build("gpt2")
    loss = model(**mm.shard_batch(mm.pack_samples(samples, model))).loss
    assert loss.item() == pytest.approx(models.expected("gpt2", samples)[0].item(), 1e-5)


def _five_documents(family, ring_size):
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(ring_size=ring_size)
    model, (given, plain) = mm.parallelize_model(models.build(family), check=False), chats([6] * 5)
    sampler = mm.PackingSampler([6] * 5, 8, dp_rank=state.dp_rank, dp_size=state.dp_size)
    loader = DataLoader(
        given, batch_sampler=sampler, collate_fn=functools.partial(mm.pack_samples, config=model.config)
    )
    for epoch in range(2):
        sampler.set_epoch(epoch)
        seen = []
        for pack, batch in zip(list(sampler), loader, strict=True):
            model.zero_grad()
            (loss := model(**mm.shard_batch(batch)).loss).backward()
            dist.all_gather_object(results := [None] * dist.get_world_size(), (pack, loss.item()))
            seen += (step := sorted({index for pack, _ in results for index in pack}))
            expected_loss, expected = models.expected(family, [plain[index] for index in step])
            assert sum(loss for _, loss in results) / len(results) == pytest.approx(expected_loss.item(), 1e-5)
            models.assert_same_gradients(models.gradients(model), expected)
        assert sorted(seen) == list(range(5))


@pytest.mark.parametrize(
    ("family", "ring_size"),
    [
        ("llama", 1),
        pytest.param("llama", 2, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", 1, marks=pytest.mark.slow),
        pytest.param("qwen3_next", 2, marks=pytest.mark.slow),
    ],
)
def test_a_replica_with_no_document_changes_nothing(family, ring_size):
    run_ranks(2 * ring_size, _five_documents, family, ring_size)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"loss_mask": [0, 1, 1]}, "loss_mask has a value for each token"),
        ({"weights": torch.ones(1, 3)}, "weights has a value for each token"),
        ({"shift_labels": [6, 7, -100]}, "shift_labels has a value"),
        ({"mm_token_type_ids": [0, 1, 0]}, "mm_token_type_ids has a value"),
        ({"position_ids": [0, 1, 0]}, "do not count up from 0"),
        ({"loss_mask": [0, 1]}, "loss_mask has a value for each token"),
        ({"cu_seq_lens_q": [0, 2, 3]}, "a pack already"),
        ({"seq_lengths": [2, 1]}, "a pack already"),
        ({"assistant_masks": [1, 1]}, "assistant_masks has 2"),
        ({"completion_mask": [0, 2, 1]}, "other than 0 and 1"),
        ({"completion_mask": [0, 0.5, 1]}, "no sequence of integers"),
        ({"labels": 1}, "labels is no sequence"),
        ({"input_ids": [[5], [6]]}, "input_ids is no sequence"),
        ({"input_ids": None}, "no input_ids"),
    ],
)
def test_what_would_be_lost_is_refused(extra, message):
    with pytest.raises(mm.InputError, match=f"Sample 1: .*{message}"):
        mm.pack_samples([{"input_ids": [5]}, {"input_ids": [5, 6, 7]} | extra], LLAMA)


def test_other_kinds_of_model():
    text, llava = {"input_ids": [5, 1, 7], "mm_token_type_ids": [0, 0, 0]}, transformers.LlavaConfig()
    assert mm.pack_samples([text] * 2, llava)["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2]]
    for pixels in torch.ones(1, 3, 2, 2), [torch.ones(3, 2, 2)]:
        with pytest.raises(mm.InputError, match="Sample 0: It has pixel_values, but no placeholder"):
            mm.pack_samples([text | {"pixel_values": pixels}], llava)
    with pytest.raises(mm.InputError, match="Sample 1: It has 2 placeholders, but no image"):
        mm.pack_samples([text, {"input_ids": [5, *[llava.image_token_index] * 2]}], llava)
    for config in transformers.T5Config(), "llama":
        with pytest.raises(mm.UnsupportedError, match="config of a causal LM"):
            mm.pack_samples([text], config)
    with pytest.raises(mm.InputError, match="padding tokens"):
        mm.pack_samples([text], transformers.RobertaConfig(num_hidden_layers=1))


@pytest.mark.parametrize("family", models.available("llama", "qwen2_5_vl", "qwen3_vl", "qwen3_5_vl"))
def test_masks_and_empty_packs_are_the_same_for_a_vision_language_model(family):
    config, (given, plain) = models.model_class(family).config_class(), chats([9, 4, 7, 5])
    expected = torch.cat([x["labels"].index_fill(1, torch.tensor(0), -100) for x in plain], 1)
    assert torch.equal(mm.pack_samples([*given, {"input_ids": []}], config)["labels"], expected)
    assert mm.pack_samples([], config)["labels"].tolist() == [[-100]]
    for extra in {"loss_mask": [0, 1, 1]}, {"position_ids": [0, 1, 0]}:
        with pytest.raises(mm.InputError, match=next(iter(extra))):
            mm.pack_samples([{"input_ids": [5, 6, 7]} | extra], config)


@pytest.mark.parametrize("config", ["Qwen2_5OmniThinkerConfig", "Qwen3VLConfig", "Qwen2AudioConfig", "LlavaConfig"])
def test_no_input_is_dropped(config):
    config, text = getattr(transformers, config)(), {"input_ids": [5, 6, 7], "image_id": 4, "audio": "a.wav"}
    assert mm.pack_samples([text] * 2, config)["input_ids"].shape == (1, 6)
    inputs = {"input_features": torch.ones(1, 8, 9), "input_values": [0.5] * 9, "patches": torch.ones(4, 8)}
    for name, value in inputs.items():
        with pytest.raises(mm.MMError, match=f"It has {name}"):
            mm.pack_samples([text | {name: value}], config)


def test_a_mask_that_leaves_nothing_gets_a_warning(caplog):
    sample = {"input_ids": [5, 6, 7], "assistant_masks": [0, 0, 0]}
    assert mm.pack_samples([sample], LLAMA)["labels"].tolist() == [[-100] * 3]
    assert "assistant_masks is all 0" in caplog.text
