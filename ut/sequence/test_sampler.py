"""PackingSampler's epochs, against plain counting."""

import hashlib
import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import mm_fsdp_ops as mm


def replicas(lengths, max_tokens, dp_size, epoch=0, **options):
    samplers = [mm.PackingSampler(lengths, max_tokens, dp_rank=x, dp_size=dp_size, **options) for x in range(dp_size)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    return samplers


def log_normal(count, longest, seed=0):
    return np.random.default_rng(seed).lognormal(7, 1.5, count).astype(int).clip(1, longest)


def used(*epochs):
    return sorted(index for packs in epochs for pack in packs for index in pack)


def first_fit_count(lengths, max_tokens):
    rooms = []
    for length in sorted(lengths, reverse=True):
        at = next((at for at, room in enumerate(rooms) if room >= length), len(rooms))
        rooms[at : at + 1] = [(rooms[at] if at < len(rooms) else max_tokens) - length]
    return len(rooms)


@pytest.mark.parametrize("seed", range(4))
def test_an_epoch_has_each_document_once_in_equal_numbers_of_packs(seed):
    random = np.random.default_rng(seed)
    for _ in range(30):
        dp_size, max_tokens = int(random.integers(1, 5)), int(random.choice([1, 8, 30, 1000]))
        low, high = np.sort(random.integers(0, max_tokens + 1, 2))
        lengths = random.integers(low * random.integers(2), high + 1, random.integers(dp_size, 70))
        for epoch in 0, 3:
            samplers = replicas(lengths, max_tokens, dp_size, epoch, seed=seed)
            epochs = [list(sampler) for sampler in samplers]
            packs = [pack for packs in epochs for pack in packs]
            steps = -(-first_fit_count(lengths.clip(1), max_tokens) // dp_size)
            assert {len(x) for x in (*samplers, *epochs)} == {steps}
            assert used(packs) == list(range(len(lengths)))
            assert max(lengths[pack].sum() for pack in packs) <= max_tokens
            assert packs.count([]) == max(len(packs) - len(lengths), 0)


def test_five_documents_on_two_replicas():
    for epoch in range(2):
        samplers = replicas([6] * 5, 8, 2, epoch)
        assert [len(sampler) for sampler in samplers] == [3, 3]
        assert sorted(pack for sampler in samplers for pack in sampler) == [[], [0], [1], [2], [3], [4]]


@pytest.mark.parametrize("max_tokens", [8192, 131072])
def test_steps_are_even_and_packs_are_full(max_tokens):
    lengths = log_normal(20000, max_tokens)
    costs = 24576 * lengths + lengths**2
    work = np.array([[costs[pack].sum() for pack in x] for x in replicas(lengths, max_tokens, 8)], float)
    assert work.max(0).sum() / work.mean(0).sum() < 1.03
    assert lengths.sum() / (work.size * max_tokens) > 0.97
    assert abs(np.corrcoef(work.mean(0), np.arange(work.shape[1]))[0, 1]) < 0.4, "the steps are in order of work"
    assert len(set(work.argmax(0))) == 8, "some replica never has the heaviest pack"


def test_epochs_and_seeds_pack_anew_and_a_set_epoch_repeats():
    lengths = np.unique(log_normal(600, 32768))  # No two are equal, so trading equal documents is not enough.
    sampler = mm.PackingSampler(lengths, 65536)
    sampler.set_epoch(0)
    first = list(sampler)
    assert list(sampler) == first
    sampler.set_epoch(1)
    for other in sampler, mm.PackingSampler(lengths, 65536, seed=1):
        assert len({*map(frozenset, first)} & {*map(frozenset, other)}) < len(first) / 10


@pytest.mark.parametrize(
    ("modulus", "low", "max_tokens", "digest"),
    [
        (301, 250, 1653, "b21a494774a2"),
        (301, 100, 1604, "3c96a713e342"),
        (301, 250, 2204, "a43bf2e8573d"),
        (301, 100, 601, "b2f262161395"),
        (101, 250, 1053, "86b295672cab"),
        (101, 10, 222, "d2e5e91b59b8"),
        (301, 250, 1102, "d7a31d306e59"),
    ],
)
def test_the_order_is_that_of_format_1(modulus, low, max_tokens, digest):
    """A saved state names a place in this order. To change the order, add a format, and keep this one readable.

    Each case is harder to fit than the one before, so that together they take every path through the packer.
    """
    lengths = np.array([low + index**3 % modulus for index in range(900)])
    epochs = [list(x) for x in replicas(lengths, max_tokens, 3, epoch=2, seed=5)]
    assert used(*epochs) == list(range(900))
    assert all(0 < lengths[pack].sum() <= max_tokens for packs in epochs for pack in packs)
    assert hashlib.sha256(repr(epochs).encode()).hexdigest()[:12] == digest


def test_lengths_come_in_any_container():
    datasets = pytest.importorskip("datasets")
    lengths = [3, 0, 7, 2, 5, 1, 200]
    expected, table = mm.PackingSampler(lengths, 300), datasets.Dataset.from_dict({"length": lengths[::-1]})
    table = table.select(range(6, -1, -1))
    columns = table["length"], table.with_format("torch")["length"], table.with_format("numpy")["length"]
    forms = itertools.cycle([np.ndarray.tolist, torch.tensor, lambda x: torch.tensor(x)[None], lambda x: [x.tolist()]])
    samples = [{"input_ids": form(np.arange(length))} for form, length in zip(forms, lengths, strict=False)]
    for given in (
        tuple(lengths),
        np.array(lengths, np.uint8),
        torch.tensor(lengths, dtype=torch.int16),
        *columns,
        samples,
    ):
        sampler = mm.PackingSampler(given, np.int64(300))
        assert sampler.state_dict() == expected.state_dict()
        assert list(sampler) == list(mm.PackingSampler(lengths, 300))
        assert {type(index) for pack in sampler for index in pack} == {int}


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3, 9, 12], {}, "Document 1 has 9 tokens.* 2 would not fit.*max_tokens=12"),
        ([3, 2, -1], {}, "Document 2 has the length -1"),
        ([3], {"dp_size": 2}, "1 documents to pack, fewer than the 2 replicas"),
        ([3, 9], {"dp_size": 2, "overlong": "drop"}, "1 documents to pack"),
        ([1, 1, 1], {}, r"Every length is 1.*\[1, tokens\]"),
        ([{"text": "a"}], {}, "Sample 0 has no input_ids"),
        ([], {}, "0 documents"),
        ([1.5], {}, "float64 values"),
        ([[1, 2], [3]], {}, "lengths is a list"),
        (iter([1]), {}, "lengths is a list_iterator"),
        ([1, 2], {"dp_rank": 2, "dp_size": 2}, "dp_rank is 2"),
        ([1], {"seed": -1}, "seed is -1"),
        ([1], {"max_tokens": 8.0}, "max_tokens is 8.0"),
        ([1], {"overlong": "split"}, "overlong is 'split'"),
    ],
)
def test_bad_input(lengths, options, message):
    with pytest.raises(mm.InputError, match=message):
        mm.PackingSampler(lengths, **{"max_tokens": 8} | options)


def test_dropping_keeps_the_other_indices():
    assert used(*replicas([9, 3, 8, 20, 4], 8, 2, overlong="drop")) == [1, 2, 4]


@pytest.mark.parametrize("form", [list, np.array, lambda x: torch.tensor([x]), lambda x: [x]])
def test_truncation_reaches_the_batch(form):
    import transformers

    data = [
        {"input_ids": form([*range(n)]), "assistant_masks": form([0, 0] + [1] * (n - 2)), "id": "x"} for n in (3, 9)
    ]
    sampler = mm.PackingSampler([3, 9], 4, overlong="truncate")
    with pytest.raises(mm.InputError, match=r"sampler.truncate\(dataset\)"):
        list(DataLoader(data, batch_sampler=sampler))
    loader = DataLoader(sampler.truncate(data), batch_sampler=sampler, collate_fn=list)
    labels = [mm.pack_samples(samples, transformers.LlamaConfig())["labels"][0].tolist() for samples in loader]
    assert sorted(labels) == [[-100, -100, 2], [-100, -100, 2, 3]]
    with pytest.raises(mm.InputError, match="Sample 1 cannot be truncated"):
        sampler.truncate(data[::-1])[1]
    with pytest.raises(mm.InputError, match="2 lengths, but the dataset's own length is 1"):
        sampler.truncate(data[:1])


@pytest.mark.parametrize(("name", "none"), [("labels", -100), ("assistant_masks", 0)])
def test_truncation_counts_the_samples_that_lose_every_target(caplog, name, none):
    data = [{"input_ids": [5] * 6, name: torch.tensor([[none] * prompt + [1] * (6 - prompt)])} for prompt in (4, 5, 3)]
    with pytest.raises(mm.InputError, match="every target in 2 of 2 samples"):
        mm.PackingSampler(data[:2], 4, overlong="truncate").truncate(data[:2])
    data += data[2:] * len(name)  # A warning is given only once, so each case needs its own.
    mm.PackingSampler(data, 4, overlong="truncate").truncate(data)
    assert f"every target in 2 of {len(data)} samples" in caplog.text


def test_media_take_room_in_a_pack_and_belong_to_the_state():
    lengths, costs = [10] * 40, [0, 30, 0, 500] * 10
    sampler = mm.PackingSampler(lengths, 100, media_costs=costs)
    packs = list(sampler)
    assert sorted(index for pack in packs for index in pack) == list(range(40))
    assert all(len(pack) == 1 or sum(10 + costs[index] for index in pack) <= 100 for pack in packs)
    with pytest.raises(mm.InputError, match="other lengths, media_costs"):
        mm.PackingSampler(lengths, 100).load_state_dict(sampler.state_dict())
    with pytest.raises(mm.InputError, match="for each of the 40 documents"):
        mm.PackingSampler(lengths, 100, media_costs=costs[1:])
