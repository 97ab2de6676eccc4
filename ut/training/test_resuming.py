"""A resume loses nothing and changes nothing in silence: optimisers, settings, disks, other writers, and deleting."""

import functools
import json
import os
import pickle
import shutil
import threading
import time
import types
import zlib

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.optim import lr_scheduler

import mm_fsdp_ops as mm
from mm_fsdp_ops.training.storage import folders, tensor_files
from mm_fsdp_ops.training.storage.background import Saving
from ut import models
from ut.ranks import run_ranks
from ut.training.test_checkpoints import STORED, Note, stepped, trainee

BATCH = models.packed(models.documents([9, 5]))


def _two_optimisers(folder):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(device_type="cpu")
    second_kind = getattr(torch.optim, "Muon", functools.partial(torch.optim.SGD, momentum=0.9))

    def run(name, until, as_list):
        model = mm.parallelize_model(models.build("llama"), check=False)
        matrices = [x for x in model.model.layers.parameters() if x.dim() == 2]
        adam = torch.optim.AdamW([x for x in model.parameters() if x not in set(matrices)], 0.01)
        second = second_kind(matrices, lr=0.01)
        optimizers, extra = ([adam, second], {}) if as_list else (adam, {"second": second})
        for step in range(mm.load_checkpoint(folder / name, model, optimizers, extra=extra), until):
            model.lm_head.requires_grad_(step != 1)  # Its moments must outlast a save while it is frozen.
            model(**mm.shard_batch(BATCH)).loss.backward()
            for each in adam, second:
                each.step()
                each.zero_grad()
        mm.save_checkpoint(folder / name, until, model, optimizers, extra=extra)
        return [x.full_tensor() for x in model.parameters()]

    expected = run("whole", 3, True)
    for name, as_list in ("list", True), ("extra", False):
        run(name, 2, as_list)
        torch.testing.assert_close(run(name, 3, as_list), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_several_optimisers_resume_as_a_list_or_in_extra(tmp_path):
    run_ranks(2, _two_optimisers, tmp_path)


def cosine(steps):
    return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, steps)


def with_warmup(steps):
    return lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 1, steps)


def job(schedule=None, **settings):
    model = torch.nn.Linear(1, 2)
    optimizer = torch.optim.AdamW(model.parameters(), **{"lr": 0.1} | settings)
    return model, optimizer, {"scheduler": schedule(optimizer)} if schedule else {}


def rates(folder, until, model, optimizer, extra, **options):
    """The learning rate of each step that is left."""
    found = []
    for _ in range(mm.load_checkpoint(folder, model, optimizer, extra=extra, **options), until):
        found.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]))
        stepped(model, optimizer)
        for scheduler in extra.values():
            scheduler.step()
    return found


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({}, {"lr": 0.001}, "lr of the optimiser was 0.1"),
        ({}, {"weight_decay": 0.5}, "weight_decay"),
        ({"schedule": cosine(10)}, {"schedule": cosine(10), "lr": 0.001}, "initial_lr"),
        ({"schedule": cosine(10)}, {"schedule": cosine(20)}, "T_max"),
        ({"schedule": with_warmup(10)}, {"schedule": with_warmup(20)}, "the learning rate that"),
        ({"schedule": cosine(10)}, {"schedule": lambda x: lr_scheduler.StepLR(x, 2)}, "the class of"),
        ({"schedule": cosine(4)}, {}, "had a scheduler"),
        ({}, {"schedule": cosine(10)}, "no state for extra"),
    ],
)
def test_a_changed_setting_is_refused_or_holds(tmp_path, before, after, named):
    rates(tmp_path, 4, *(first := job(**before)))
    mm.save_checkpoint(tmp_path, 4, *first[:2], extra=first[2])
    assert rates(tmp_path, 7, *job(**before)) == rates(tmp_path / "none", 7, *job(**before))[4:]
    with pytest.raises(mm.InputError, match=named):
        rates(tmp_path, 7, *job(**after))
    assert rates(tmp_path, 7, *job(**after), accept_changes=True) == rates(tmp_path / "none", 7, *job(**after))[4:]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda x: lr_scheduler.OneCycleLR(x, 0.5, total_steps=20),
        lambda x: lr_scheduler.SequentialLR(x, [lr_scheduler.LinearLR(x, total_iters=2), cosine(9)(x)], [2]),
        lambda x: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(x), lr_scheduler.ExponentialLR(x, 0.9)]),
        lambda x: lr_scheduler.CosineAnnealingWarmRestarts(x, 3),
        lambda x: lr_scheduler.MultiStepLR(x, [2, 5]),
    ],
)
def test_an_unchanged_schedule_is_not_refused(tmp_path, schedule):
    rates(tmp_path, 4, *(first := job(schedule)))
    mm.save_checkpoint(tmp_path, 4, *first[:2], extra=first[2])
    assert rates(tmp_path, 7, *job(schedule)) == rates(tmp_path / "none", 7, *job(schedule))[4:]


@pytest.mark.parametrize("by_plateau", [False, True])
def test_a_learning_rate_that_the_loop_has_lowered_comes_back(tmp_path, by_plateau):
    schedule = functools.partial(lr_scheduler.ReduceLROnPlateau, patience=0) if by_plateau else None
    rates(tmp_path, 0, *(first := job(schedule)))
    if by_plateau:
        for _ in range(2):
            first[2]["scheduler"].step(1.0)
    else:
        first[1].param_groups[0]["lr"] /= 10
    mm.save_checkpoint(tmp_path, 2, *first[:2], extra=first[2])
    rates(tmp_path, 0, *(second := job(schedule)))
    assert second[1].param_groups[0]["lr"] == pytest.approx(0.01)


def test_a_changed_model_is_refused(tmp_path):
    def load(model):
        return mm.load_checkpoint(tmp_path, model, torch.optim.SGD(model.parameters()))

    def made(alpha=8, **settings):
        lora = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["q_proj", "v_proj"])
        return peft.get_peft_model(models.build("llama", "eager", **settings), lora)

    mm.save_checkpoint(tmp_path, 1, model := made(), torch.optim.SGD(model.parameters()))
    assert load(made()) == 1
    with pytest.raises(mm.InputError, match="lora_alpha was 8, and is 16"):
        load(made(alpha=16))
    with pytest.raises(mm.InputError, match=r"config\.rope.*500"):
        load(made(rope_theta=500.0))
    emptied = made()
    emptied.get_base_model().model.rotary_emb.inv_freq.zero_()  # As `to_empty` may leave it.
    with pytest.raises(mm.InputError, match=r"inv_freq.*to_empty"):
        load(emptied)


def _own_buffers(folder):
    def made():
        model = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(2))
        return mm.parallelize_model(model, check=False), torch.optim.SGD(model.parameters())

    mm.init_parallel_state(device_type="cpu")
    (first := made())[0][1].running_mean.fill_(dist.get_rank() + 1)
    mm.save_checkpoint(folder, 1, *first)
    mm.load_checkpoint(folder, *(second := made()))
    assert second[0][1].running_mean.tolist() == [dist.get_rank() + 1] * 2

    first[1].state[first[0][0].weight]["local"] = torch.full((3,), dist.get_rank())
    with pytest.raises(mm.UnsupportedError, match="differs among the ranks"):
        mm.save_checkpoint(folder, 2, *first)


def test_state_that_differs_among_ranks_comes_back_or_is_refused(tmp_path):
    run_ranks(2, _own_buffers, tmp_path)


def _different_disks(folder):
    own, trained = folder / f"disk-{os.environ['RANK']}", stepped(*trainee())
    for background in False, True:
        with pytest.raises(mm.InputError, match="Rank 1 does not see"):
            mm.save_checkpoint(own, 1, *trained, background=background)
    assert not own.exists() or os.listdir(own) == []

    mm.save_checkpoint(folder / "shared", 1, *trained)
    if dist.get_rank() == 1:
        shutil.copytree(folder / "shared", own)
    with pytest.raises(mm.InputError, match="none on rank 0, but step 1"):
        mm.load_checkpoint(own, *trainee())
    if dist.get_rank() == 0:
        shutil.copytree(folder / "shared", own, dirs_exist_ok=True)
    assert mm.load_checkpoint(own, *trainee()) == 1
    for name in "__0_0.distcp", "__1_0.distcp":  # Whichever file it is, and whichever rank would have checked it.
        if dist.get_rank() == 1:
            shutil.copytree(folder / "shared", own, dirs_exist_ok=True)
            (own / "step-1" / name).write_bytes(b"cut short")
        with pytest.raises(mm.InputError, match="is corrupt"):
            mm.load_checkpoint(own, *trainee())


def test_ranks_on_different_disks(tmp_path):
    run_ranks(2, _different_disks, tmp_path)


@pytest.mark.parametrize("has_locks", [True, False])
def test_of_two_writers_one_has_its_own_checkpoint_and_the_other_is_refused(tmp_path, monkeypatch, has_locks):
    slow, quick, write = job()[:2], job()[:2], tensor_files.write

    def overtaken(*arguments):
        monkeypatch.setattr(tensor_files, "write", write)
        mm.save_checkpoint(tmp_path, 1, *quick)
        write(*arguments)

    monkeypatch.setattr(tensor_files, "write", overtaken)
    if not has_locks:
        monkeypatch.setattr(folders, "_try_lock", lambda _: True)
    with pytest.raises(mm.InputError, match="Another job has written"):
        mm.save_checkpoint(tmp_path, 1, *slow)
    mm.load_checkpoint(tmp_path, *slow)
    assert (torch.equal(slow[0].weight, quick[0].weight), os.listdir(tmp_path)) == (True, ["step-1"])


def test_an_export_into_a_checkpoint_waits_for_its_background_save(tmp_path, monkeypatch):
    export_waits, write, join = threading.Event(), tensor_files.write, Saving.join
    monkeypatch.setattr(tensor_files, "write", lambda *arguments: export_waits.wait(20) and write(*arguments))
    monkeypatch.setattr(Saving, "join", lambda saving: export_waits.set() or join(saving))
    saving = mm.save_checkpoint(tmp_path, 1, *job()[:2], background=True)
    mm.export_model(models.build("llama", "eager"), tmp_path / "step-1" / "hf")
    saving.wait()
    assert {"checkpoint.json", "hf"} <= set(os.listdir(tmp_path / "step-1"))


def test_keep_deletes_and_counts_only_checkpoints(tmp_path):
    model, optimizer, _ = job()
    theirs = ["step-2-eval.partial/scores", "step-4/notes", "step-9/notes", "step-2/hf/config.json"]
    for step in 1, 2, 3, 5:
        mm.save_checkpoint(tmp_path, step, model, optimizer, keep=2)
        for name in theirs if step == 2 else ():
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text("mine")
    assert all((tmp_path / name).exists() for name in theirs)
    assert sorted(x.parent.name for x in tmp_path.glob("*/checkpoint.json")) == ["step-3", "step-5"]
    assert (os.listdir(tmp_path / "step-2"), mm.load_checkpoint(tmp_path, model, optimizer)) == (["hf"], 5)
    with pytest.raises(mm.InputError, match="is no checkpoint"):
        mm.save_checkpoint(tmp_path, 9, model, optimizer)


def _not_finite(folder):
    model, optimizer = stepped(*trainee())
    mm.save_checkpoint(folder, 1, model, optimizer)
    torch.nn.init.constant_((critic := torch.nn.Linear(1, 1)).bias, torch.nan)
    with pytest.raises(mm.InputError, match=r"critic.*bias.* is not finite"):
        mm.save_checkpoint(folder, 2, model, optimizer, keep=1, extra={"critic": critic})
    for tensor, value in (optimizer.state[model.weight]["exp_avg_sq"], torch.inf), (model.weight, torch.nan):
        if dist.get_rank() == 1:
            tensor.detach().to_local().fill_(value)
        with pytest.raises(mm.InputError, match="is not finite"):
            mm.save_checkpoint(folder, 2, model, optimizer, keep=1, background=True)
    assert os.listdir(folder) == ["step-1"]


def test_what_is_not_finite_on_one_rank_is_not_saved(tmp_path):
    run_ranks(2, _not_finite, tmp_path)


class Touches:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("version", [1, 2])
def test_an_edited_index_runs_no_code(tmp_path, version):
    step = shutil.copytree(STORED / f"format-{version}", tmp_path / "run") / "step-1"
    (step / ".metadata").write_bytes(data := pickle.dumps(Touches(tmp_path / "ran")))
    manifest = json.loads((step / "checkpoint.json").read_text())
    manifest["files"][".metadata"] = zlib.crc32(data)
    (step / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(mm.InputError, match="has been altered"):
        mm.load_checkpoint(tmp_path / "run", *job()[:2], extra={"job": Note()})
    assert not (tmp_path / "ran").exists()


def test_a_value_beside_the_tensors_runs_no_code(tmp_path):
    tensor_files.write({"value": Touches(tmp_path / "ran")}, tmp_path)
    with pytest.raises(mm.InputError, match="not safe"):
        tensor_files.StoredTensors(tmp_path).read_into({"value": None})
    assert not (tmp_path / "ran").exists()


def _stalled_disk(folder):
    mm.init_parallel_state(device_type="cpu", timeout=6)
    mm.save_checkpoint(folder, 1, *(trained := stepped(*trainee())))
    if dist.get_rank() == 1:
        tensor_files._Writer.write_data = lambda *_: threading.Event().wait()
    began = time.monotonic()
    with pytest.raises(mm.InputError, match=r"timeout|Timed out"):
        mm.save_checkpoint(folder, 2, *trained, background=True).wait()
    return time.monotonic() - began


@pytest.mark.slow
def test_a_stalled_disk_ends_the_wait_on_every_rank(tmp_path):
    assert min(run_ranks(2, _stalled_disk, tmp_path, fresh=True, timeout=100)) > 5


def _cloned_disks(folder):
    """Two nodes whose copies have the same inode, size and time of modification, as on disks made from one image."""
    mm.init_parallel_state(device_type="cpu")
    trained = stepped(*trainee())
    mm.save_checkpoint(folder / "0", 1, *trained)
    if dist.get_rank() == 1:
        step = shutil.copytree(folder / "0", folder / "1") / "step-1"
        largest = max(step.glob("*.distcp"), key=os.path.getsize)  # Of one copy, rank 0 alone would read this file.
        status = largest.stat()
        largest.write_bytes(bytes(status.st_size))
        os.utime(largest, ns=(status.st_atime_ns, status.st_mtime_ns))

    def stat_with_one_inode(*args, stat=os.stat, **kwargs):
        status = stat(*args, **kwargs)
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return types.SimpleNamespace(**fields | {"st_ino": 1})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "stat", stat_with_one_inode)
        with pytest.raises(mm.InputError, match="missing or altered"):
            mm.load_checkpoint(folder / str(dist.get_rank()), *trained)


def test_a_damaged_copy_that_looks_like_the_original_is_found(tmp_path):
    run_ranks(2, _cloned_disks, tmp_path)


def _bytes_checksummed(folder):
    mm.init_parallel_state(device_type="cpu")
    sizes = {"a": 10, "b": 900, "c": 10, "d": 1000, "e": 90}
    for name, size in sizes.items() if dist.get_rank() == 0 else ():
        (folder / name).write_bytes(bytes(size))
    dist.barrier()
    with pytest.MonkeyPatch.context() as patch:
        read, crc = [], folders._crc
        patch.setattr(folders, "_crc", lambda path: read.append(sizes[path.name]) or crc(path))
        found = folders.checksums(folder, list(sizes))
    assert dict(found) == {name: zlib.crc32(bytes(size)) for name, size in sizes.items()}
    return sum(read)


def test_the_ranks_checksum_even_shares(tmp_path):
    assert sorted(run_ranks(2, _bytes_checksummed, tmp_path)) == [1000, 1010]
