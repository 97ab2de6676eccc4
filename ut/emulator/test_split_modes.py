"""Sparse modes 7 and 8, for a causal TND batch that is cut between ranks inside a segment."""

import pytest
import torch

from mm_fsdp_ops.emulator import npu_fusion_attention
from mm_fsdp_ops.ops.attention.verify import oracle
from mm_fsdp_ops.ops.verification import assert_close


@pytest.mark.parametrize(
    ("mode", "following", "diagonals"),
    [
        pytest.param(7, -1, (3, 2), id="bottom right, then a band in the last segment"),
        pytest.param(8, -1, (2, 0), id="a band in the first segment, then top left"),
    ],
)
def test_one_segment_is_a_band_and_the_others_are_causal(mode, following, diagonals):
    q, k, v = (torch.randn(tokens, 2, 8) for tokens in (6, 12, 12))
    lengths = {"actual_seq_qlen": [3, 6], "actual_seq_kvlen": [6, 12]}
    band = {"sparse_mode": mode, "pre_tockens": 6, "next_tockens": following}
    compressed = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    out = npu_fusion_attention(q, k, v, 2, "TND", atten_mask=compressed, **lengths, **band)[0]
    seen = torch.block_diag(*(torch.ones(3, 6, dtype=torch.bool).tril(diagonal) for diagonal in diagonals))
    expected = oracle.attention(*(x.double().transpose(0, 1)[None] for x in (q, k, v)), seen, scale=1.0)
    assert_close(out, expected[0], 1e-5)
