"""Attention over a 16K row on several ranks, beside the ideal and the classic schemes.

torchrun --nproc-per-node 2 benchmarks/context_parallel.py
"""

from targets import Target, conclude

from mm_fsdp_ops.bench import suite
from mm_fsdp_ops.bench.timing import ratio
from mm_fsdp_ops.cli.bench import results_table
from mm_fsdp_ops.cli.output import say

LEVEL = 1.03
"""A time within this factor of a peer's counts as level with it."""

if __name__ == "__main__":
    report = suite.run("auto", ["one", "short", "mixed", "long"], 16384, None, None, None, None, repeats=5)
    say(results_table(report["results"]) + "\n")
    targets = [Target("wrong results", sum(row["status"] == "wrong" for row in report["results"]), most=0)]
    for workload in "one", "short", "mixed", "long":
        rows = {row["contender"]: row for row in report["results"] if row["workload"] == workload and "samples" in row}
        ring, ulysses = rows[f"ours 1x{report['ranks']}"], rows[f"ours {report['ranks']}x1"]
        best = min((rows[x] for x in ("zigzag ring", "all-gather", "Ulysses") if x in rows), key=lambda x: x["seconds"])
        targets += [
            Target(f"{workload}: ring, of ideal", ring["of_ideal"], least=0.85 if workload == "one" else 0.92),
            Target(f"{workload}: Ulysses, of ideal", ulysses["of_ideal"], least=0.85),
            Target(f"{workload}: ring over the best peer", ratio(ring["samples"], best["samples"]), most=LEVEL),
        ]
    conclude(report["title"], targets)
