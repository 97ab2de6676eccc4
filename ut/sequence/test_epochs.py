"""Loops that never call set_epoch, against one that does, and resumed against themselves."""

import itertools

import pytest
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

import mm_fsdp_ops as mm
from ut.sequence.test_sampler_state import INDICES, STEPS, WORKERS, new, pytestmark, run  # noqa: F401

WHOLE = list(run(new(), epochs=range(3)))


def epochs(loader, left):
    for _ in range(3):
        yield from loader


def peeks(loader, left):
    for _ in range(3):
        for _ in loader:
            break
        next(iter(loader))
        yield from loader
    next(iter(loader))


def looks_first(loader, left):
    batches = iter(loader)
    next(batches)
    list(itertools.islice(loader, 1))
    yield from epochs(loader, left)


def counts_steps(loader, left):
    while left:
        for batch in itertools.islice(loader, left):
            left -= 1
            yield batch


def restarts(loader, left):
    batches = iter(loader)
    for _ in range(left):
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(loader)
            batch = next(batches)
        yield batch


def loader_of(sampler, **options):
    return DataLoader(INDICES, batch_sampler=sampler, collate_fn=list, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param(WORKERS, marks=pytest.mark.slow),
        pytest.param(WORKERS | {"persistent_workers": True}, marks=pytest.mark.slow),
    ],
    ids=["no workers", "workers", "persistent"],
)
@pytest.mark.parametrize("script", [epochs, peeks, looks_first, counts_steps, restarts])
def test_epochs_advance_and_the_same_script_resumes(script, options):
    sampler, batches = new(), []
    states = [sampler.state_dict()] if script is not looks_first else [None]
    for batch in script(loader_of(sampler, **options), len(WHOLE)):
        batches.append(batch)
        states.append(sampler.state_dict())
    assert batches == WHOLE
    assert sampler.state_dict() == states[-1]
    for done in (STEPS - 1, 2 * STEPS) if options else (0, 1, STEPS - 1, STEPS, STEPS + 1, 2 * STEPS, 3 * STEPS):
        sampler = new(states[done])
        resumed = script(loader_of(sampler, **options), len(WHOLE) - done)
        assert [(batch, sampler.state_dict()) for batch in resumed] == list(zip(WHOLE, states[1:], strict=True))[done:]
        assert list(run(new(states[done]), epochs=range(3))) == WHOLE[done:]


def test_a_script_that_has_changed_its_looks_resumes_or_is_refused():
    def saved_by(script):
        sampler = new()
        list(itertools.islice(script(sampler, None), STEPS + 2))
        return sampler.state_dict()

    assert list(peeks(new(saved_by(epochs)), None)) == list(epochs(new(saved_by(peeks)), None)) == WHOLE[STEPS + 2 :]
    with pytest.raises(mm.UnsupportedError, match="looked at one batch"):
        list(epochs(new(saved_by(looks_first)), None))


def test_a_pass_before_the_load_a_rollback_and_a_distributed_checkpoint(tmp_path):
    list(sampler := new())
    for _ in itertools.islice(epochs(sampler, None), STEPS + 2):
        state = sampler.state_dict()
    list(resumed := new())
    resumed.load_state_dict(state)
    assert [*resumed, *resumed] == WHOLE[2 * STEPS + 2 :]

    sampler.load_state_dict(state)
    dcp.save({"packs": sampler}, checkpoint_id=tmp_path)
    dcp.load({"packs": (loaded := new())}, checkpoint_id=tmp_path)
    assert list(epochs(sampler, None)) == list(epochs(loaded, None)) == WHOLE[2 * STEPS + 2 :]


def test_epochs_that_are_cut_short_or_have_one_step_advance_too():
    sampler = new()
    assert [list(itertools.islice(sampler, 2)) for _ in range(3)] == [WHOLE[x * STEPS :][:2] for x in range(3)]
    assert list(peeks(new(max_tokens=999), None)) == list(run(new(max_tokens=999), epochs=range(3)))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, WORKERS], ids=str)
def test_torchdatas_loader_resumes_by_its_own_state(options):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    loader, states = stateful(INDICES, batch_sampler=new(), collate_fn=list, **options), []
    for epoch in range(3):
        for done, _ in enumerate(loader, epoch * STEPS + 1):
            if done % STEPS in (0, 2):
                states.append((done, loader.state_dict()))
        states.append((done, loader.state_dict()))
    for done, state in states:
        loader = stateful(INDICES, batch_sampler=new(), collate_fn=list, **options)
        loader.load_state_dict(state)
        assert list(epochs(loader, None)) == WHOLE[done:], done
