"""A PROJECTION of one attention layer to 64 and 512 ranks, from counted work and bytes. Nothing is timed.

python benchmarks/projection.py
"""

import statistics

from mm_fsdp_ops.bench.cost import Machine, cost_of
from mm_fsdp_ops.cli.output import table
from mm_fsdp_ops.ops.attention.races.classic import zigzag_plan
from mm_fsdp_ops.ops.workloads import MIXES, Heads, sample_lengths
from mm_fsdp_ops.sequence.plan import plan_sequence

HEADS, MACHINE, TOKENS_PER_RANK, BATCHES = Heads(32, 8, 128), Machine(), 8192, 3

if __name__ == "__main__":
    rows = []
    for ranks in 64, 512:
        for mix, shape in MIXES.items():
            costs = [
                (
                    cost_of(plan_sequence(lengths, ranks), HEADS, MACHINE),
                    cost_of(plan_sequence(lengths, ranks // 8, 8), HEADS, MACHINE),
                    cost_of(zigzag_plan(lengths, ranks), HEADS, MACHINE, every_key=True),
                )
                for lengths in (sample_lengths(*shape, ranks * TOKENS_PER_RANK, seed) for seed in range(BATCHES))
            ]
            row = [ranks, mix]
            for scheme in zip(*costs, strict=True):
                sent = statistics.mean(x.ring_bytes + x.ulysses_bytes for x in scheme)
                row.append(f"{statistics.mean(x.of_ideal for x in scheme):.1%} ({sent / 1e6:.0f} MB)")
            rows.append(row)
    print(f"PROJECTION, as a share of ideal. {TOKENS_PER_RANK} tokens a rank, {HEADS} heads, bf16, {MACHINE}")
    print(table(rows, ["ranks", "mix", "ours, ring", "ours, Ulysses 8 x ring", "classic zigzag ring"]))
