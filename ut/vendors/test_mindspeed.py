"""MindSpeed's own ring on gloo ranks, with the emulator as torch_npu and blanks for Megatron and the compiled ops."""

import itertools
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.verify.case import Case
from ut import models
from ut.ops.attention.context.test_presharded import check, zigzag
from ut.ranks import run_ranks
from ut.training.test_fsdp import assert_matches, step
from ut.vendors.folder import FOLDER, MARKS, put_first

CHECKOUT = os.environ.get("MINDSPEED_CHECKOUT")
pytestmark = [*MARKS, pytest.mark.skipif(not CHECKOUT, reason="set MINDSPEED_CHECKOUT to a clone of MindSpeed")]
MESHES = pytest.mark.parametrize(("ulysses", "ring"), [(1, 2), (1, 3), (2, 2)])


def start(checkout, ulysses, ring, **options):
    mm.apply_transformers_attention_patch("npu-emulated")
    dist.init_process_group("gloo")
    put_first(FOLDER / "packages")  # For einops.
    put_first(checkout)
    sys.modules["torch_npu"] = mm.emulator
    for unused in "scipy.sparse.linalg", "mindspeed.op_builder", "mindspeed.utils":
        sys.modules[unused] = mock.MagicMock()
    # This package's own file only gathers names from Megatron.
    package = sys.modules["mindspeed.core.context_parallel"] = types.ModuleType("mindspeed.core.context_parallel")
    package.__path__ = [str(checkout / "mindspeed/core/context_parallel")]
    package.get_args = types.SimpleNamespace
    package.get_context_parallel_global_ranks = package.get_nccl_options = None
    return mm.init_parallel_state(ulysses_size=ulysses, ring_size=ring, ring_engine="mindspeed", timeout=60, **options)


def _attention(checkout, ulysses, ring):
    start(checkout, ulysses, ring, presharded=True)
    part, place = divmod(dist.get_rank(), ring)
    mine = zigzag(Case(q_len=24), ring)[place].tensor_split(ulysses)[part]
    with mm.record_routes() as routes:
        for causal, layout, heads, batch, in_bnsd in itertools.product(
            [True, False], ["1NTD", "BSND", "BNSD"], [(4, 2), (2, 2), (4, 1)], [1, 2], [False, True]
        ):
            case = Case(batch=batch, q_len=24, heads=heads, causal=causal, layout=layout, scale=0.3)
            check(case, mine, ring_in_bnsd=in_bnsd)
    assert {route.kernel for route in routes} == {"ringattn_context_parallel"}


@MESHES
def test_attention_matches_the_oracle(ulysses, ring):
    run_ranks(ulysses * ring, _attention, Path(CHECKOUT).resolve(), ulysses, ring, fresh=True)


def _train(checkout, docs, expected):
    start(checkout, 1, 2)
    model = mm.parallelize_model(models.build("llama"), activation_checkpointing=True)
    with mm.record_routes() as routes:
        assert_matches(step(model, [models.packed(docs)]), expected)
    assert {route.kernel for route in routes} == {"ringattn_context_parallel"}


def test_a_checkpointed_model_trains_like_eager():
    docs = models.documents([16])
    run_ranks(2, _train, Path(CHECKOUT).resolve(), docs, models.expected("llama", docs), fresh=True)
