"""The pictures that `bench` and `plan` write."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mm_fsdp_ops.bench.cost import Cost
from mm_fsdp_ops.bench.timeline import Kind, Timeline
from mm_fsdp_ops.ops.race import OURS
from mm_fsdp_ops.sequence.plan import Plan

ACCENT, PEER = "#1f6fb2", "#b5b5b5"
DOING = {"kernel": ACCENT, "copies, merges and launches": "#f2b134", "waiting": "#d1495b"}
"""In the order of `Kind`."""
STRIP_PIXELS, STRIP_ROWS = 2000, 128


class Sketch(NamedTuple):
    """What the picture needs of a plan and its timelines. Its size does not grow with the documents or the tokens."""

    tokens: int
    seconds: float
    doing: np.ndarray
    """For some ring ranks, the `Kind` of what each does at evenly spaced times."""
    documents: np.ndarray
    ranks: np.ndarray
    """These two have the document and the rank of evenly spaced tokens."""

    @classmethod
    def of(cls, plan: Plan, timelines: Sequence[Timeline]) -> Sketch:
        tokens = int(plan.offsets[-1])
        shown = np.linspace(0, tokens - 1, min(tokens, STRIP_PIXELS)).astype(int)
        seconds = max(timeline.now for timeline in timelines)
        times = (np.arange(STRIP_PIXELS) + 0.5) * seconds / STRIP_PIXELS
        doing = np.array([_doing(x, times) for x in timelines[:: -(-len(timelines) // STRIP_ROWS)]], np.uint8)
        return cls(tokens, seconds, doing, np.searchsorted(plan.offsets, shown, "right") - 1, plan.ranks_of(shown))


def _doing(timeline: Timeline, times: np.ndarray) -> np.ndarray:
    """A rank that has finished waits for the others."""
    kinds = np.array([*(span.kind for span in timeline.spans), Kind.WAITING])
    return kinds[np.searchsorted(np.cumsum([span.seconds for span in timeline.spans]), times)]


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


def plot_plans(plans: Sequence[Sketch], costs: Sequence[Cost], path: Path) -> None:
    """For each U x R: which rank holds which token, when ranks compute and wait, and the busiest one's traffic."""
    figure = Figure(figsize=(12, 0.8 + 1.35 * len(plans)), layout="constrained")
    grid = figure.subplots(len(plans), 3, squeeze=False, width_ratios=(3.2, 3.6, 1.2), sharex="col")
    for (strip, work, traffic), plan, cost in zip(grid, plans, costs, strict=True):
        _placement(strip, plan, cost.ulysses * cost.ring)
        strip.set_ylabel(f"U{cost.ulysses} x R{cost.ring}\nrank")
        image = to_rgba_array(list(DOING.values()))[plan.doing].astype(np.float32)
        work.imshow(image, aspect="auto", interpolation="nearest", extent=(0, 1e3 * plan.seconds, 1, 0))
        work.set(yticks=[], xlim=(0, 1.02e3 * max(x.seconds for x in plans)))
        traffic.barh(["Ulysses", "ring"], [cost.ulysses_bytes / 1e6, cost.ring_bytes / 1e6], color=[PEER, ACCENT])
    labels = (
        "token (a colour for each document)",
        "ms on each ring rank, forward and then backward",
        "MB, busiest rank",
    )
    for axes, label in zip(grid[-1], labels, strict=True):
        axes.set_xlabel(label)
    figure.legend(
        handles=[Patch(color=x, label=name) for name, x in DOING.items()], loc="outside upper center", ncols=3
    )
    figure.savefig(path, dpi=100)


def _placement(axes: Any, plan: Sketch, ranks: int) -> None:
    rows, columns = min(ranks, STRIP_ROWS), len(plan.ranks)
    image = np.full((rows, columns, 4), 255, np.uint8)
    image[plan.ranks * rows // ranks, np.arange(columns)] = colormaps["tab10"](plan.documents % 10, bytes=True)
    axes.imshow(image, aspect="auto", interpolation="nearest", extent=(0, plan.tokens, ranks - 0.5, -0.5))
    axes.set_yticks(sorted({0, ranks - 1}))
