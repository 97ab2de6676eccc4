"""The bytes that the busiest of 8 ring ranks moves beside Ascend's operator. They are COUNTED, on no device.

python benchmarks/ring_bytes.py

The unit is the bytes of that rank's q, k, v and output. A pack has 30 log-normal documents in 65,536 tokens.
"""

import numpy as np
import torch
from moved_bytes import moved_bytes
from targets import Target, conclude

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.races.classic import zigzag_plan
from mm_fsdp_ops.ops.workloads import Heads, Workload
from mm_fsdp_ops.sequence.plan import Plan

TOKENS, DOCUMENTS, RANKS, PACKS = 65536, 30, 8, 24
HEADS = Heads(32, 8, 128)
TOKEN_BYTES = 2 * (HEADS.query + HEADS.kv) * HEADS.dim * torch.bfloat16.itemsize


def pack(seed: int) -> Workload:
    drawn = np.random.default_rng(seed).lognormal(0, 1.2, DOCUMENTS)
    lengths = np.diff((drawn.cumsum() / drawn.sum() * TOKENS).round().astype(int), prepend=0)
    return Workload("pack", tuple(lengths.tolist()), HEADS, torch.bfloat16, torch.device("meta"))


def busiest(workload: Workload, plan: Plan) -> float:
    return max(moved_bytes(workload, plan, rank) / (plan.ring_tokens[rank] * TOKEN_BYTES) for rank in range(RANKS))


if __name__ == "__main__":
    packs = list(map(pack, range(PACKS)))
    ours = np.array([busiest(x, mm.plan_sequence(x.lengths, RANKS)) for x in packs])
    zigzag = np.mean([busiest(x, zigzag_plan(x.lengths, RANKS)) for x in packs[:3]])
    targets = [
        Target("bytes moved, mean", ours.mean(), most=7),
        Target("the same, least", ours.min()),
        Target("the same, most", ours.max()),
        Target("with a zigzag in every document, mean of 3 packs", zigzag),
    ]
    conclude("Counted for the NPU path, in bf16", targets)
