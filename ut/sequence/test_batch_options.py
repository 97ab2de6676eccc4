"""What `shard_batch`'s keywords change."""

import pytest
import torch
import torch.distributed as dist

import mm_fsdp_ops as mm
from ut.ranks import run_ranks


def _ring_of_two():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2, timeout=60)


def _held(causal):
    _ring_of_two()
    return mm.shard_batch({"input_ids": torch.arange(8)[None]}, causal=causal)["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("causal", "held"), [(True, [[0, 1, 6, 7], [2, 3, 4, 5]]), (False, [[0, 1, 2, 3], [4, 5, 6, 7]])]
)
def test_only_causal_work_is_balanced_by_a_zigzag(causal, held):
    assert run_ranks(2, _held, causal) == held


def _with_a_tensor_that_differs():
    _ring_of_two()
    batch = {"input_ids": torch.arange(4)[None], "loaded_by": torch.tensor(dist.get_rank())}
    with pytest.raises(mm.InputError, match="different batches"):
        mm.shard_batch(batch)
    return mm.shard_batch(batch, check=False)["input_ids"][0].tolist()


def test_the_checksum_can_be_skipped():
    assert run_ranks(2, _with_a_tensor_that_differs) == [[0, 3], [1, 2]]
