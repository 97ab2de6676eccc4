"""The pictures that `bench` and `plan` write."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from mm_fsdp_ops.bench.cost import Cost
from mm_fsdp_ops.ops.race import OURS
from mm_fsdp_ops.sequence.plan import Plan

ACCENT, PEER = "#1f6fb2", "#b5b5b5"
STRIP_PIXELS = 2000


def plot_times(rows: Sequence[dict[str, Any]], title: str, path: Path) -> None:
    timed = [row for row in rows if "seconds" in row]
    workloads = list(dict.fromkeys((row["operator"], row["workload"]) for row in timed))
    figure = Figure(figsize=(7, 0.8 + 0.5 * len(workloads) + 0.25 * len(timed)), layout="constrained")
    for place, (operator, workload) in enumerate(workloads, 1):
        mine = [row for row in timed if (row["operator"], row["workload"]) == (operator, workload)]
        names = [row["contender"] + (f" on {row['ranks']}" if "ranks" in row else "") for row in mine]
        axes = figure.add_subplot(len(workloads), 1, place)
        colours = [ACCENT if name.startswith(OURS) else PEER for name in names]
        axes.bar_label(axes.barh(names, [1e3 * row["seconds"] for row in mine], color=colours), fmt="%.4g", padding=2)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set_title(f"{operator}, {workload} ({mine[0]['documents']} documents)", loc="left", fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("forward and backward, ms", fontsize="medium")
    figure.suptitle(title, fontsize="medium", wrap=True, parse_math=False)
    figure.savefig(path, dpi=110)


def plot_plans(plans: Sequence[Plan], costs: Sequence[Cost], path: Path) -> None:
    """For each U x R: which rank holds which token, each ring rank's work, and the busiest rank's traffic."""
    figure = Figure(figsize=(11, 0.5 + 1.35 * len(plans)), layout="constrained")
    grid = figure.subplots(len(plans), 3, squeeze=False, width_ratios=(5, 1.4, 1.4), sharex="col")
    for (strip, work, traffic), plan, cost in zip(grid, plans, costs, strict=True):
        _placement(strip, plan)
        strip.set_ylabel(f"U{cost.ulysses} x R{cost.ring}\nrank")
        work.barh(range(plan.ring_size), np.array(plan.pairs) / np.mean(plan.pairs), color=ACCENT)
        work.set(yticks=[], ylim=(plan.ring_size - 0.5, -0.5))
        traffic.barh(["Ulysses", "ring"], [cost.ulysses_bytes / 1e6, cost.ring_bytes / 1e6], color=[PEER, ACCENT])
    labels = "token (a colour for each document)", "ring ranks' work over the mean", "MB a layer, busiest rank"
    for axes, label in zip(grid[-1], labels, strict=True):
        axes.set_xlabel(label)
    figure.savefig(path, dpi=100)


def _placement(axes: Any, plan: Plan) -> None:
    tokens, ranks = int(plan.offsets[-1]), len(plan.token_counts)
    shown = np.linspace(0, tokens - 1, min(tokens, STRIP_PIXELS)).astype(int)
    colours = colormaps["tab10"]((np.searchsorted(plan.offsets, shown, "right") - 1) % 10)
    image = np.ones((ranks, len(shown), 4))
    for rank in range(ranks):
        held = np.isin(shown, plan.token_indices(rank).numpy())
        image[rank, held] = colours[held]
    axes.imshow(image, aspect="auto", interpolation="nearest", extent=(0, tokens, ranks - 0.5, -0.5))
    axes.set_yticks(sorted({0, ranks - 1}))
