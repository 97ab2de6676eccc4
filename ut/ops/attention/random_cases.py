"""Seeded random cases, for the property tests."""

import itertools
import random

from mm_fsdp_ops.ops.attention.verify.case import Case


def random_lengths(rng, total, most):
    cuts = sorted(rng.randint(0, total) for _ in range(rng.randint(0, most - 1)))
    return tuple(stop - start for start, stop in itertools.pairwise([0, *cuts, total]))


def random_case(seed):
    rng = random.Random(seed)
    batch, q_len = rng.randint(1, 3), rng.choice([1, 2, 5, 16, 37, 90])
    k_len = rng.choice([q_len, q_len, rng.randint(1, 60)])
    lengths = k_lengths = padding = None
    if rng.random() < 0.5:
        rows = [random_lengths(rng, q_len, 4) for _ in range(batch)]
        lengths = sum(rows, ())
        if k_len != q_len:
            cuts = [[0, *sorted(rng.randint(0, k_len) for _ in row[1:]), k_len] for row in rows]
            k_lengths = tuple(stop - start for row in cuts for start, stop in itertools.pairwise(row))
    if rng.random() < 0.5:
        edges = [[rng.randint(0, k_len) for _ in range(rng.choice([1, 2, 5, 60]))] for _ in range(batch)]
        padding = tuple("".join(str(sum(edge <= key for edge in row) % 2) for key in range(k_len)) for row in edges)
    kv_heads = rng.randint(1, 3)
    return Case(
        batch=batch,
        q_len=q_len,
        k_len=k_len,
        heads=(kv_heads * rng.randint(1, 3), kv_heads),
        dims=rng.choice([(8, 8), (8, 8), (12, 5), (4, 16)]),
        causal=rng.random() < 0.6,
        window=rng.choice([None, None, rng.randint(1, 20), (rng.randint(-1, 9), rng.randint(-1, 9))]),
        lengths=lengths,
        k_lengths=k_lengths,
        by=rng.choice(["offsets", "list"] + ["positions"] * (k_len == q_len and not padding)),
        padding=padding,
        softcap=rng.choice([None] * 5 + [1.5]),
        sinks=rng.random() < 0.3,
        bias=rng.random() < 0.1,
        layout=rng.choice(["1NTD", "1TND"] + ["BSND", "BNSD"] * (lengths is None)),
    )
