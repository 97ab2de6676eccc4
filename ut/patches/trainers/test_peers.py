"""Our attention behind the sharding and keyword helpers of verl's and VeOmni's released wheels."""

import importlib
import os
import sys
import types
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from ut import models
from ut.ranks import run_ranks

pytestmark = pytest.mark.skipif("PEER_WHEELS" not in os.environ, reason="set PEER_WHEELS to a folder with their wheels")
DOCS = models.documents([3, 7, 1])


def unpack(package, folder):
    with zipfile.ZipFile(next(Path(os.environ["PEER_WHEELS"]).glob(f"{package}-*.whl"))) as wheel:
        wheel.extractall(folder)
    return folder


def load(folder, name):
    """Import one module but not its packages, which want Ray, Triton and a GPU."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(path := ".".join(parts[:depth]), types.ModuleType(path))
        package.__path__ = [str(folder.joinpath(*parts[:depth]))]
    return importlib.import_module(name)


def assert_trains_like_eager(model, logits):
    """`logits` are the whole row's, on every rank, with a gather that scales its gradient by the group's size."""
    eager = models.build("llama", "eager")
    expected = torch.cat([eager(doc[None]).logits for doc in DOCS], 1)
    assert_close(logits, expected, 2e-5)
    for x in logits, expected:
        x.sin().sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.div_(2))
    models.assert_same_gradients(models.gradients(model), models.gradients(eager))


def _verl(folder):
    dist.init_process_group("gloo")
    sys.modules["trl"] = None  # verl's patch wants an older one, if there is any.
    ulysses, batch = load(folder, "verl.utils.ulysses"), models.packed(DOCS)
    ulysses.set_ulysses_sequence_parallel_group(dist.group.WORLD)
    mm.apply_transformers_attention_patch()
    model = models.build("llama")
    load(folder, "verl.models.transformers.monkey_patch").apply_monkey_patch(model, ulysses_sp_size=1)
    ids, positions, padding = ulysses.ulysses_pad_and_slice_inputs(batch["input_ids"], batch["position_ids"], 2)
    assert padding == 1
    with pytest.raises(mm.UnsupportedError, match="verl slices sequences over 2 ranks"):
        model(ids, position_ids=positions, use_cache=False)
    mm.init_parallel_state(ulysses_group=ulysses.get_ulysses_sequence_parallel_group(), presharded=True)
    logits = model(ids, position_ids=positions, use_cache=False).logits
    assert_trains_like_eager(model, ulysses.gather_outputs_and_unpad(logits, 1, 1, padding))
    ulysses.set_ulysses_sequence_parallel_group(None)  # As for a reference model with a size of its own.
    with pytest.raises(mm.UnsupportedError, match=r"over 1 ranks, but the attention of .* joins 2"):
        model(ids, position_ids=positions, use_cache=False)


def test_verl(tmp_path):
    run_ranks(2, _verl, unpack("verl", tmp_path), fresh=True)


def _veomni(folder):
    dist.init_process_group("gloo")
    sys.path.insert(0, str(folder))
    theirs = importlib.import_module("veomni.distributed.parallel_state")
    theirs.init_parallel_state(ulysses_size=2, device_type="cpu")
    collator = load(folder, "veomni.data.data_collator")
    batch = collator.MainCollator()([{"input_ids": x, "labels": x.clone(), "attention_mask": x * 0 + 1} for x in DOCS])
    del batch["labels"]
    mm.apply_transformers_attention_patch()
    assert ALL_ATTENTION_FUNCTIONS["veomni_flash_attention_2_with_sp"].__module__.startswith("veomni")
    model = models.build("llama", mm.resolve_attn_implementation("flash_attention_2"))
    with pytest.raises(mm.UnsupportedError, match="VeOmni slices sequences over 2 ranks"):
        model(**batch, use_cache=False)
    mm.init_parallel_state(mesh=theirs.get_parallel_state().device_mesh, presharded=True)
    logits = collator.gather_outputs(model(**batch, use_cache=False).logits, gather_dim=1)
    assert_trains_like_eager(model, logits[:, : sum(map(len, DOCS))])


def test_veomni(tmp_path):
    run_ranks(2, _veomni, unpack("veomni", tmp_path), fresh=True)
