"""A window that is open on one side, under which a rank's early queries read a part of what its late ones read."""

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.verify.case import Case
from ut.ranks import run_ranks


def _every_width():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=3, timeout=60)
    for width in range(1, 8):
        for window in (-1, width), (width, -1):
            Case(q_len=9, causal=False, window=window).check_sharded()


def test_the_ring_fetches_all_of_key_ranges_that_nest():
    run_ranks(3, _every_width)
