"""A PROJECTION of one attention layer to 64 and 512 ranks, by replaying its schedule at assumed speeds.

python benchmarks/projection.py
"""

import numpy as np
from targets import Target, conclude

from mm_fsdp_ops.bench.cost import classic_shares, cost_of
from mm_fsdp_ops.bench.prices import Machine
from mm_fsdp_ops.cli.output import table
from mm_fsdp_ops.ops.workloads import MIXES, Heads, sample_lengths
from mm_fsdp_ops.sequence.plan import plan_sequence

HEADS, MACHINE, TOKENS_PER_RANK = Heads(32, 8, 128), Machine(), 8192
BATCHES = {64: 8, 512: 3}
ULYSSES = 1, 2, 4, 8


def shares(ranks: int, mix: str, seed: int) -> dict[str, float]:
    lengths = sample_lengths(*MIXES[mix], ranks * TOKENS_PER_RANK, seed)
    plans = {f"ours {u} x {ranks // u}": plan_sequence(lengths, ranks // u, u) for u in ULYSSES}
    ours = {name: cost_of(plan, HEADS, MACHINE, most=2**22)[0].of_ideal for name, plan in plans.items()}
    return ours | classic_shares(lengths, ranks, HEADS, MACHINE)


if __name__ == "__main__":
    targets = []
    for ranks, count in BATCHES.items():
        means = {}
        for mix in MIXES:
            batches = [shares(ranks, mix, seed) for seed in range(count)]
            means[mix] = mean = {name: float(np.mean([x[name] for x in batches])) for name in batches[0]}
            best = max(share for name, share in mean.items() if name.startswith("ours"))
            peer = max(share for name, share in mean.items() if not name.startswith("ours"))
            least = 0.85 if ranks == 64 and mix != "short" else None
            targets += [
                Target(f"{ranks}, {mix}: the ring alone", mean[f"ours 1 x {ranks}"], least),
                Target(f"{ranks}, {mix}: our best U x R", best, least),
                Target(f"{ranks}, {mix}: that over the best classic scheme", best / peer, least=1),
            ]
        rows = [[name, *(f"{means[mix][name]:.1%}" for mix in MIXES)] for name in means["short"]]
        print(table(rows, [f"{ranks} ranks", *MIXES], list(MIXES)), end="\n\n", flush=True)
    conclude(f"PROJECTION, as a share of ideal. {TOKENS_PER_RANK} tokens a rank, {HEADS} heads, {MACHINE}", targets)
