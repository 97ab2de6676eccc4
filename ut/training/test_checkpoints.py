"""`save_checkpoint` and `load_checkpoint`: a resumed run is the uninterrupted one, and nothing is ever half there."""

import functools
import json
import os
import random
import resource
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

import mm_fsdp_ops as mm
from mm_fsdp_ops.training.storage import export
from ut import models, moe
from ut.ranks import KILLED_ON_PURPOSE, run_ranks

DATA = [{"input_ids": x} for x in models.documents([9, 3, 14, 5, 2, 11, 4, 6, 13, 7] * 2)]
STORED = Path(__file__).parent / "checkpoints"


def _run(folder, sizes, stop, family="llama", dropout=0.0, background=False):
    """Up to step `stop`, from the newest checkpoint. Returns each step's loss."""
    mm.apply_transformers_attention_patch()
    state, is_split = mm.init_parallel_state(**sizes), "extra_parallel_sizes" in sizes
    model = models.build(family, attention_dropout=dropout).train()
    mm.parallelize_model(model, expert_parallel=is_split, check=False)
    optimizer = torch.optim.AdamW([{"params": x} for x in ([], [], model.parameters())], 0.01)  # Groups may be empty.
    packs = mm.PackingSampler([len(x["input_ids"]) for x in DATA], 20, dp_rank=state.dp_rank, dp_size=state.dp_size)
    extra = {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6), "sampler": packs}
    collate, losses = functools.partial(mm.pack_samples, config=model.config), {}
    step = mm.load_checkpoint(folder, model, optimizer, extra=extra)
    for batch in DataLoader(DATA, batch_sampler=packs, collate_fn=collate, generator=torch.Generator()):
        (loss := model(**mm.shard_batch(batch)).loss).backward()
        for stepper in optimizer, extra["scheduler"]:
            stepper.step()
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach() / dist.get_world_size())
        losses[step := step + 1] = mean.item()
        if step >= stop - 1:
            mm.save_checkpoint(folder, step, model, optimizer, extra=extra, keep=1, background=background)
        if step == stop:
            break
    mm.destroy_parallel_state()
    return losses


RING, SPLIT = {"ring_size": 2}, {"ring_size": 2, "extra_parallel_sizes": [2]}


def test_a_resume_in_mid_epoch_with_dropout_is_exact(tmp_path):
    whole = run_ranks(2, _run, tmp_path / "whole", RING, 4, "llama", 0.2)[0]
    parts = [run_ranks(2, _run, tmp_path / "parts", RING, stop, "llama", 0.2, True)[0] for stop in (2, 4)]
    assert parts[0] | parts[1] == whole
    assert os.listdir(tmp_path / "parts") == ["step-4"]


@pytest.mark.parametrize(
    ("family", "meshes"),
    [
        ("llama", [(2, RING), (3, {"ulysses_size": 3}), (1, {})]),
        pytest.param("qwen3_moe", [(2, SPLIT), (1, {}), (2, SPLIT)], marks=[moe.needs_registry, pytest.mark.slow]),
    ],
)
def test_a_resume_on_other_meshes(tmp_path, family, meshes):
    (whole,), parts = run_ranks(1, _run, tmp_path / "whole", {}, 6, family), {}
    for stop, (world, sizes) in zip((2, 4, 6), meshes, strict=True):
        parts |= run_ranks(world, _run, tmp_path / "parts", sizes, stop, family)[0]
    assert parts == pytest.approx(whole, abs=1e-4)


class Note:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state.get("value", state)


def trainee(kind=torch.optim.AdamW, outputs=2):
    """Its weights are 1."""
    if not dist.is_initialized():
        mm.init_parallel_state(device_type="cpu")
    model = torch.nn.Linear(1, outputs, bias=False)
    torch.nn.init.ones_(model.weight)
    return mm.parallelize_model(model, check=False), kind(model.parameters(), 0.5, weight_decay=0)


def stepped(model, optimizer):
    """Against a gradient of 3."""
    model(torch.full((1, 1), 3.0)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def _stored(version):
    model, optimizer = trainee()
    step = mm.load_checkpoint(STORED / f"format-{version}", model, optimizer, extra={"job": (job := Note())})
    state = optimizer.state[model.weight]
    values = (x.full_tensor().flatten().double().round(decimals=5) for x in (model.weight, state["exp_avg"]))
    return step, int(state["step"]), *(x.tolist() for x in values), job.value


@pytest.mark.parametrize("version", [1, 2])
def test_each_released_format_loads(version):
    """Each was written on two ranks by torch 2.7.1."""
    assert run_ranks(1, _stored, version) == [(1, 1, [0.5, 0.5], [0.3, 0.3], {"model": "linear"})]


def _own_states(folder):
    model, optimizer = trainee()
    mm.save_checkpoint(folder, 0, model, optimizer)  # Before any step, and it must not count as one.
    assert mm.load_checkpoint(folder, model, optimizer) == 0
    assert not optimizer.state
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(dist.get_rank())
    mixed = Note([trainee()[0].weight.detach(), {"seen": dist.get_rank()}])
    extra = {"own": Note(dist.get_rank()), "average": trainee()[0], "mixed": mixed}
    mm.save_checkpoint(folder, 1, *stepped(model, optimizer), extra=extra)
    draws = random.random(), np.random.rand(), torch.rand(()).item()
    extra = {"own": Note(), "average": stepped(*trainee())[0], "mixed": Note([])}
    assert mm.load_checkpoint(folder, *trainee(), extra=extra) == 1
    assert (random.random(), np.random.rand(), torch.rand(()).item()) == draws
    assert (extra["own"].value, extra["average"].weight.full_tensor().tolist()) == (dist.get_rank(), [[1], [1]])
    weight, plain = extra["mixed"].value
    assert (weight.full_tensor().tolist(), plain) == ([[1], [1]], {"seen": dist.get_rank()})


def _on_another_mesh(folder):
    with pytest.raises(mm.InputError, match="differs among the ranks"):
        mm.load_checkpoint(folder, *trainee(), extra={"own": Note()})


def test_each_rank_gets_its_own_states_back(tmp_path):
    run_ranks(2, _own_states, tmp_path)
    run_ranks(1, _on_another_mesh, tmp_path)


def _training_goes_on(folder):
    model, optimizer, may_write = *stepped(*trainee()), threading.Event()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dcp, "save", lambda *a, save=dcp.save, **k: may_write.wait(60) and save(*a, **k))
        saving = mm.save_checkpoint(folder, 1, model, optimizer, background=True)
        stepped(model, optimizer)
        assert not (folder / "step-1").exists()
        may_write.set()
        saving.wait()
    mm.load_checkpoint(folder, model, optimizer)
    assert model.weight.full_tensor().flatten().tolist() == pytest.approx([0.5, 0.5])
    assert optimizer.state[model.weight]["step"] == 1
    groups = len(torch.distributed.distributed_c10d._world.pg_map)
    for step in range(2, 12):  # On torch 2.7, destroying a group after each one hangs.
        mm.save_checkpoint(folder, step, model, optimizer, keep=1, background=True)
    assert len(torch.distributed.distributed_c10d._world.pg_map) == groups


def test_a_background_save_has_the_state_of_its_call(tmp_path):
    run_ranks(2, _training_goes_on, tmp_path)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def _from_the_future(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))


def _refusals(folder):
    mm.save_checkpoint(sound := folder / "sound", 1, *stepped(*trainee()))
    model, optimizer = trainee()
    for name, damage, message in [
        ("__1_0.distcp", flip_a_byte, "is corrupt"),
        ("rank-0.pt", flip_a_byte, "is corrupt"),
        (".metadata", Path.unlink, "is corrupt"),
        ("checkpoint.json", Path.unlink, "is corrupt"),
        ("checkpoint.json", _from_the_future, "newer"),
    ]:
        if dist.get_rank() == 0:
            shutil.rmtree(folder / "bad", ignore_errors=True)
            damage(shutil.copytree(sound, folder / "bad") / "step-1" / name)
        with pytest.raises(mm.InputError, match=message):
            mm.load_checkpoint(folder / "bad", model, optimizer)
    for call, message in [
        (lambda: mm.load_checkpoint(sound, *trainee(outputs=3)), r"weight is \(2, 1\), not \(3, 1\)"),
        (lambda: mm.load_checkpoint(sound, model, torch.optim.SGD(model.parameters())), "of another kind"),
        (lambda: mm.load_checkpoint(sound, model, optimizer, extra={"x": Note()}), "no state for extra"),
        (lambda: mm.load_checkpoint(sound, model, trainee()[1]), "weights that the model lacks"),
        (lambda: mm.load_checkpoint(sound / "step-1", model, optimizer), "is one checkpoint"),
        (lambda: mm.load_checkpoint(sound, model, None), "optimizer is a NoneType"),
        (lambda: mm.save_checkpoint(sound, 1, model, optimizer), "step 1 already"),
        (lambda: mm.save_checkpoint(sound, 2 + dist.get_rank(), model, optimizer), "different steps"),
        (lambda: mm.save_checkpoint(sound, 2, model, optimizer, keep=0), "keep is 0"),
        (lambda: mm.save_checkpoint(sound, 2, model, optimizer, extra={"x": 3}), "state_dict"),
        (lambda: mm.save_checkpoint(sound, 2, model, optimizer, extra={"x": Note(Note())}), "weights_only"),
    ]:
        with pytest.raises(mm.InputError, match=message):
            call()
    assert model.weight.full_tensor().tolist() == [[1], [1]]
    assert mm.load_checkpoint(folder / "none", model, optimizer) == 0
    assert os.listdir(sound) == ["step-1"]


def test_refusals_change_nothing(tmp_path):
    run_ranks(2, _refusals, tmp_path)


def _full_disk(folder):
    mm.save_checkpoint(folder, 1, *(job := stepped(*trainee())))
    if dist.get_rank():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    for background in False, True:
        with pytest.raises(mm.InputError, match=r"Cannot write .*step-2: File too large"):
            mm.save_checkpoint(folder, 2, *job, keep=1, background=background).wait()


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path):
    run_ranks(2, _full_disk, tmp_path, fresh=True)
    assert os.listdir(tmp_path) == ["step-1"]


def _export(folder, killed):
    if killed:
        export._append = lambda path, block: (path.write_bytes(block), os._exit(KILLED_ON_PURPOSE))
    mm.export_model(models.build("llama", "eager"), folder)


def test_a_killed_export_leaves_no_folder(tmp_path):
    run_ranks(1, _export, tmp_path / "out", True, fresh=True)
    assert [name.endswith(".mm-partial") for name in os.listdir(tmp_path)] == [True]
    _export(tmp_path / "out", False)
    assert os.listdir(tmp_path) == ["out"]
