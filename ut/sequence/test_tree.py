"""Finding a batch's shared prefixes, and placing their branches."""

import math

import numpy as np
import pytest
import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.context.ring_schedule import own_calls
from mm_fsdp_ops.ops.attention.kernels.interface import CAUSAL, KernelLayout
from mm_fsdp_ops.sequence.plan import planned
from mm_fsdp_ops.sequence.tree import find_tree
from ut import models, trees


def tree_of(documents):
    return find_tree(np.concatenate(documents)[:, None], np.array([len(each) for each in documents]))


def group(prompt, answers, first=0):
    return [[first] * prompt + [first + 1 + number] * length for number, length in enumerate(answers)]


def conversation(turns, length):
    """Each sample has all the turns so far, and then thoughts that later samples drop."""
    return [[*range(length * turn), *[-turn] * length] for turn in range(1, turns + 1)]


@pytest.mark.parametrize("seed", range(30))
def test_each_document_is_a_path_and_nothing_is_computed_twice(seed):
    documents = trees.random_tree(seed, count=1 + seed)
    tree, ids = tree_of(documents), np.concatenate(documents)
    plan = planned(tree.lengths, 1, 1, True, [None], tree.forks)
    assert np.array_equal(ids[tree.originals][tree.sources], ids)
    for sources in np.split(tree.sources, np.cumsum([len(each) for each in documents])[:-1]):
        branch = np.searchsorted(plan.offsets, sources[-1], "right") - 1
        assert np.array_equal(plan.tokens_at(np.full(len(sources), branch), np.arange(len(sources))), sources)
        assert len(plan.ancestors(branch)) <= math.log2(len(documents))
    distinct = {tuple(each[:stop]) for each in documents for stop in range(1, len(each) + 1)}
    assert len(distinct) <= len(tree.originals) < len(distinct) + len(documents)


@pytest.mark.parametrize(
    "documents",
    [
        group(4096, [256] * 8),
        [each for number in range(5) for each in group(3000 * number + 9, range(100, 1700, 100), 20 * number)],
        conversation(40, 500),
    ],
    ids=["one group", "five groups", "a conversation"],
)
def test_eight_ranks_get_even_work(documents):
    tree = tree_of(documents)
    plan = planned(tree.lengths, 8, 1, True, [None], tree.forks)
    assert sum(plan.pairs) == sum(np.concatenate([np.arange(len(each)) for each in documents])[tree.originals] + 1)
    assert max(plan.pairs) <= 1.1 * np.mean(plan.pairs)
    assert max(plan.ring_tokens) <= 1.02 * np.mean(plan.ring_tokens)


def test_small_trees_stay_on_one_rank():
    tree = tree_of([each for number in range(16) for each in group(200, [50] * 4, 10 * number)])
    plan = planned(tree.lengths, 4, 1, True, [None], tree.forks)
    assert all(parent in held for held in plan.runs for branch in held for parent, _ in plan.ancestors(branch))


def test_answers_read_their_prompt_in_one_call_and_in_place():
    tree = tree_of(group(2000, [30] * 8))
    calls = own_calls(planned(tree.lengths, 1, 1, True, [None], tree.forks), 0, CAUSAL, None, KernelLayout.TND)
    assert [(call.queries.count, call.keys.count) for call in calls] == [(2247, 2247), (7 * 31, 1999)]
    assert all(call.queries.is_view and call.keys.is_view for call in calls)


@pytest.mark.parametrize("name", ["input_ids", "position_ids", "labels", "token_type_ids", "temperature"])
def test_tokens_are_shared_only_while_all_is_the_same(patched, name):
    ids = torch.arange(3, 13).repeat(2, 1)
    batch = {"input_ids": ids, "labels": ids.clone(), "position_ids": ids - 3, "token_type_ids": 0 * ids}
    batch["temperature"] = torch.ones(2, 10, dtype=torch.bfloat16)
    batch["labels"][0, :3] = -100
    assert mm.shard_batch(batch, share_prefixes=True)["input_ids"].shape == (1, 11)
    batch[name][1, 6:] += 1
    assert mm.shard_batch(batch, share_prefixes=True)["input_ids"].shape == (1, 15)
    assert mm.shard_batch(batch, share_prefixes=0.3)["input_ids"].shape == (2, 10)


def test_bad_input(patched):
    batch = models.packed(models.documents([3, 4]))
    ones = torch.ones(1, 7)
    for name in "loss_mask", "completion_mask", "token_weights":
        with pytest.raises(mm.InputError, match=f"{name} has a value for each token"):
            mm.shard_batch(batch | {name: ones})
        assert name in mm.shard_batch(batch | {name: ones}, extra_keys=[name])
    for weights, message in (ones[:, 1:], "shaped like labels"), (ones / 0, "not finite"):
        with pytest.raises(mm.InputError, match=message):
            mm.shard_batch(batch | {"loss_weights": weights})
    with pytest.raises(mm.UnsupportedError, match="bidirectional"):
        mm.shard_batch(batch, share_prefixes=True, causal=False)
    with pytest.raises(mm.UnsupportedError, match="needs a gradient"):
        mm.shard_batch({"inputs_embeds": torch.ones(2, 3, 4, requires_grad=True)}, share_prefixes=True)


@pytest.mark.parametrize("prefixes", ["auto", [20] * 36])
def test_the_sampler_keeps_groups_together_and_counts_a_prompt_once(prefixes):
    documents = [group(20, [3, 4, 5], 5 * number)[answer] for answer in range(3) for number in range(12)]
    samples, names = [{"input_ids": each} for each in documents], [f"prompt {each[0]}" for each in documents]

    def sampler(**options):
        return mm.PackingSampler(samples, 70, groups=names, prefix_lengths=prefixes, **options)

    packs = [pack for rank in range(2) for pack in sampler(dp_rank=rank, dp_size=2)]
    assert sorted(index for pack in packs for index in pack) == list(range(36))
    assert [(len(pack), len({names[index] for index in pack})) for pack in packs] == [(6, 2)] * 6
    assert {len(tree_of([documents[index] for index in pack]).originals) for pack in packs} == {68}

    resumed = sampler()
    resumed.load_state_dict(sampler(dp_size=2).state_dict() | {"steps": [1]})
    assert sorted(index for pack in [*resumed, packs[0], packs[3]] for index in pack) == list(range(36))
    with pytest.raises(mm.InputError, match="or groups"):
        mm.PackingSampler(samples, 70).load_state_dict(resumed.state_dict())
    with pytest.raises(mm.InputError, match="group of document 0 has 72 tokens"):
        mm.PackingSampler(samples, 70, groups=names)
