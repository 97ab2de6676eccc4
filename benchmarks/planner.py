"""The planner's balance, traffic and time: 131,072 tokens on 8 ranks, 24 batches of each mix.

python benchmarks/planner.py [FIRST_SEED]
"""

import statistics
import sys
import timeit

import numpy as np
import torch
from targets import Target, conclude

import mm_fsdp_ops as mm
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.ops.workloads import MIXES, sample_lengths
from mm_fsdp_ops.sequence.plan import Plan
from mm_fsdp_ops.sequence.work import token_costs

TOKENS, RANKS = 131072, 8
KEYS_SENT = {"short": 0.05, "mixed": 0.35, "long": 0.65}


def spread(plan: Plan) -> float:
    """The busiest rank's work over the mean, where work is the pairs in the tiles that a kernel computes."""
    costs = token_costs(np.array(plan.lengths), True, [None])
    work = [sum((stop - start) * costs[document] for document, start, stop in pieces) for pieces in plan.pieces]
    return max(work) / statistics.mean(work)


def milliseconds(lengths: list[int], ranks: int) -> float:
    return 1e3 * min(timeit.repeat(lambda: mm.plan_sequence(lengths, ranks), number=1, repeat=3))


if __name__ == "__main__":
    first, targets = int(sys.argv[1]) if sys.argv[1:] else 0, []
    for mix, shape in MIXES.items():
        batches = [sample_lengths(*shape, TOKENS, seed) for seed in range(first, first + 24)]
        plans = [mm.plan_sequence(lengths, RANKS) for lengths in batches]
        sent = statistics.mean(sum(x.keys_received) for x in plans) / (TOKENS * (RANKS - 1))
        targets += [
            Target(f"{mix}: work, worst batch", max(map(spread, plans)), most=1.05),
            Target(f"{mix}: visible pairs, worst batch", max(max(x.pairs) * RANKS / sum(x.pairs) for x in plans)),
            Target(f"{mix}: tokens, worst batch", max(max(x.token_counts) for x in plans) * RANKS / TOKENS, most=1.02),
            Target(f"{mix}: keys sent, mean", sent, most=KEYS_SENT[mix]),
            Target(f"{mix}: ms, slowest batch", max(milliseconds(lengths, RANKS) for lengths in batches), most=20),
            Target(f"{mix}: ms, 1M tokens on 64", milliseconds(sample_lengths(*shape, 2**20, first), 64), most=200),
        ]
    conclude(describe_device(torch.device("cpu")), targets)
