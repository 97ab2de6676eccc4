"""A resumed PackingSampler yields exactly what an uninterrupted one has not yet trained on."""

import gc
import itertools
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

import mm_fsdp_ops as mm
from ut.sequence.test_sampler import replicas, used

LENGTHS = [1 + index**2 % 13 for index in range(40)]
INDICES = range(len(LENGTHS))
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
pytestmark = pytest.mark.filterwarnings("ignore:.*(single process|worker processes|multi-threaded)")


def new(state=None, **options):
    sampler = mm.PackingSampler(**{"lengths": LENGTHS, "max_tokens": 16, "dp_size": 2} | options)
    if state is not None:
        sampler.load_state_dict(state)
    return sampler


def run(sampler, loader=None, epochs=range(2)):
    for epoch in epochs:
        sampler.set_epoch(epoch)
        yield from sampler if loader is None else loader


WHOLE = list(run(new()))
STEPS = len(new())


@pytest.mark.parametrize(
    "options", [None, {}, WORKERS, WORKERS | {"prefetch_factor": 9, "persistent_workers": True}], ids=str
)
def test_the_usual_loop_resumes_after_any_batch(options):
    sampler = new()
    loader = None if options is None else DataLoader(INDICES, batch_sampler=sampler, collate_fn=list, **options)
    states = [sampler.state_dict(), *(sampler.state_dict() for _ in run(sampler, loader))]
    assert sampler.state_dict() == states[-1]
    assert len(states) == 2 * STEPS + 1
    for done, state in enumerate(states):
        assert list(run(new(state))) == WHOLE[done:]
        assert list(run(new(state), epochs=range(state["epoch"], 2))) == WHOLE[done:]
        assert new(state).state_dict() == state


def test_a_peek_keeps_the_loaded_place_and_a_break_keeps_the_new_one():
    sampler = new(new().state_dict() | {"epoch": 1, "steps": [STEPS - 3]})
    loader = DataLoader(INDICES, batch_sampler=sampler, collate_fn=list, **WORKERS)
    assert next(iter(loader)) == WHOLE[-3]
    assert list(itertools.islice(loader, 2)) == WHOLE[-3:-1]
    assert list(new(sampler.state_dict())) == WHOLE[-1:]
    assert list(run(sampler)) == WHOLE[-3:], "until the loop sets an epoch, passes are only looks at the data"
    assert list(run(sampler)) == WHOLE


def test_a_look_at_the_data_in_mid_epoch_does_not_move_the_state():
    loader = DataLoader(INDICES, batch_sampler=(sampler := new()), collate_fn=list)
    batches = iter(loader)
    next(batches), next(batches)
    next(iter(loader))
    assert sampler.state_dict()["steps"] == [2]
    list(loader)
    with pytest.raises(mm.UnsupportedError, match="Two iterations"):
        sampler.state_dict()
    next(batches)
    assert sampler.state_dict()["steps"] == [3]


def test_a_peek_that_restarts_persistent_workers_is_refused():
    loader = DataLoader(INDICES, batch_sampler=new(), collate_fn=list, persistent_workers=True, **WORKERS)
    batches = iter(loader)
    next(batches), next(batches)
    next(iter(loader))
    with pytest.raises(mm.UnsupportedError, match="persistent_workers"):
        list(batches)


def test_a_later_epoch_starts_whole_and_a_running_sampler_rolls_back():
    sampler = new(state := new().state_dict() | {"steps": [3]})
    assert list(run(sampler, epochs=[1])) == WHOLE[STEPS:]
    sampler.load_state_dict(state)
    assert list(sampler) == WHOLE[3:STEPS]


def test_looking_at_the_loader_does_not_keep_it_alive():
    gc.disable()
    try:
        next(batches := iter(DataLoader(INDICES, batch_sampler=new(), collate_fn=list)))
        reference = weakref.ref(batches)
        del batches
        assert reference() is None
    finally:
        gc.enable()


def _in_a_thread(sampler):
    with ThreadPoolExecutor(1) as pool:
        return iter(pool.submit(list, sampler).result())


def _out_of_order(sampler):
    return iter(DataLoader(INDICES, batch_sampler=sampler, collate_fn=list, num_workers=1, in_order=False))


def _by_accelerate(sampler):
    return iter(pytest.importorskip("accelerate.data_loader").DataLoaderShard(INDICES, batch_sampler=sampler))


@pytest.mark.parametrize("reader", [_in_a_thread, _out_of_order, pytest.param(_by_accelerate, marks=pytest.mark.slow)])
def test_an_unknown_lead_is_refused_unless_the_loop_counts(reader):
    next(reader(sampler := new()))
    with pytest.raises(mm.UnsupportedError, match="consumed=count"):
        sampler.state_dict()
    assert list(run(new(sampler.state_dict(consumed=1)))) == WHOLE[1:]
    with pytest.raises(mm.InputError, match="consumed is 99"):
        sampler.state_dict(consumed=99)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, WORKERS, WORKERS | {"snapshot_every_n_steps": 3}], ids=str)
def test_torchdatas_loader_resumes_by_its_own_state(options):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def pair():
        return (sampler := new()), stateful(INDICES, batch_sampler=sampler, collate_fn=list, **options)

    sampler, loader = pair()
    states = []
    for epoch in range(2):
        for done, _ in enumerate(run(sampler, loader, [epoch]), epoch * STEPS + 1):
            states.append((done, loader.state_dict()))
            assert list(run(new(sampler.state_dict()))) == WHOLE[done:]
        states.append((done, loader.state_dict()))
    for done, state in states:
        sampler, loader = pair()
        loader.load_state_dict(state)
        first = (done - 1) // STEPS if "snapshot_every_n_steps" in options else 0  # It replays what it has not saved.
        for count, batch in itertools.zip_longest(range(done, len(WHOLE)), run(sampler, loader, range(first, 2))):
            assert batch == WHOLE[count]
            assert list(run(new(sampler.state_dict()))) == WHOLE[count + 1 :]


def _legs(*legs):
    """Take this many steps on this many replicas, and so on. Return all the packs, and the last state."""
    packs, state = [], None
    for dp_size, steps in legs:
        samplers = replicas(LENGTHS, 16, dp_size, epoch=1)
        for sampler in samplers if state else ():
            sampler.load_state_dict(state)
        taken = [list(itertools.islice(sampler, steps)) for sampler in samplers]
        state = samplers[-1].state_dict()
        assert len({len(x) for x in taken}) == 1
        assert all(sampler.state_dict() == state for sampler in samplers)
        packs += [pack for x in taken for pack in x]
    return packs, state


@pytest.mark.parametrize(
    "legs", [[(2, 3)], [(2, 0)], [(1, 4), (3, 1), (3, 1), (5, 0), (2, 1)], [(2, STEPS - 1)], [(2, 99)]]
)
def test_other_numbers_of_replicas_continue_with_the_unused_documents(legs):
    packs, state = _legs(*legs, (7, 99))
    assert used(packs) == list(INDICES)
    assert list(run(new(state), epochs=range(3))) == list(run(new(), epochs=[2]))


def test_the_state_passes_through_checkpoints(tmp_path):
    _, state = _legs((1, 4), (3, 1), (2, 1))
    torch.save(state, tmp_path / "state")
    assert torch.load(tmp_path / "state", weights_only=True) == json.loads(json.dumps(state)) == state
    dcp.save({"sampler": new(state)}, checkpoint_id=tmp_path / "dcp")
    dcp.load({"sampler": (sampler := new())}, checkpoint_id=tmp_path / "dcp")
    assert sampler.state_dict() == state
    with pytest.raises(mm.InputError, match="seed=0, not 1"):
        dcp.load({"sampler": new(seed=1)}, checkpoint_id=tmp_path / "dcp")


def test_a_stored_state_of_format_1_resumes_as_it_did():
    state = {"format": 1, "max_tokens": 16, "overlong": "raise", "seed": 0}
    state |= {"lengths": "5af85c51cffac2951953d3ecba900effb80cf81168f93ba64be5ba81d8200e36"}
    assert list(new(state | {"epoch": 3, "dp_sizes": [1, 3], "steps": [4, 2]})) == [
        [32, 2],
        [19, 9],
        [20, 4],
        [8, 38, 13],
    ]


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"lengths": sorted(LENGTHS)}, {}, "other lengths"),
        ({"max_tokens": 17}, {}, "max_tokens=16, not 17"),
        ({"seed": 1}, {}, "seed=0, not 1"),
        ({"overlong": "drop"}, {}, "overlong='raise', not 'drop'"),
        ({}, {"format": 3}, "format 3"),
        ({}, {"steps": [-1]}, "steps is -1"),
        ({}, {"steps": [1, 2]}, "not lists of one length"),
        ({}, {"steps": [99]}, "at step 99"),
    ],
)
def test_a_state_of_other_data_is_refused(options, changes, message):
    with pytest.raises(mm.InputError, match=message):
        list(new(new().state_dict() | changes, **options))
