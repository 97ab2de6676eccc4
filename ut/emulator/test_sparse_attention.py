"""The limits of the sparse operators. ut/ops/test_sparse_attention.py compares their results with the formula."""

import pytest
import torch

from mm_fsdp_ops import emulator


def half(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


def index(heads=2, width=128, **keywords):
    return emulator.npu_lightning_indexer(half(1, 3, heads, width), half(1, 3, 1, width), half(1, 3, heads), **keywords)


def attend(heads=2, picks=(0, -1), value=1, mode=2, **keywords):
    query, key = half(1, 1, heads, 512).requires_grad_(), half(1, 3, 1, 512)
    keywords |= {"query_rope": half(1, 1, heads, 64), "key_rope": half(1, 3, 1, 64), "return_softmax_lse": True}
    indices = torch.tensor([[[picks]]], dtype=torch.int32)
    return emulator.npu_sparse_flash_attention(query, key, key * value, indices, 1.0, attention_mode=mode, **keywords)[
        0
    ]


REJECTED = {
    "at most 64 heads": lambda: index(heads=65),
    "must have 128 channels": lambda: index(width=64),
    "sparse_count cannot be": lambda: index(sparse_count=2051),
    "heads must be 1, 2, 4": lambda: attend(heads=3),
    "its -1s last": lambda: attend(picks=(-1, 0)),
    "a key that does not exist": lambda: attend(picks=(3, -1)),
    "value must equal key": lambda: attend(value=2),
    "attention_mode must be 2": lambda: attend(mode=0),
    "take no sinks": lambda: attend(sinks=torch.ones(2)),
    "picks must be 1024": lambda: attend().sum().backward(),
}


@pytest.mark.parametrize("message", REJECTED)
def test_what_the_vendor_rejects(message):
    with pytest.raises(RuntimeError, match=message):
        REJECTED[message]()
