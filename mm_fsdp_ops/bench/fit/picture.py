"""The picture that `fit` writes."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mm_fsdp_ops.bench.fit.memory import GB, KINDS
from mm_fsdp_ops.bench.fit.search import Estimate, Limits
from mm_fsdp_ops.bench.plots import ACCENT, PEER

COLOURS = "#23395b", "#7a8fa8", "#f2b134", "#d1495b"
COLUMNS = 1500


def plot_fit(shown: Sequence[Estimate], limits: Limits, path: Path) -> None:
    """What each setup needs, and the memory of the last one over a step if it had a dry run."""
    usage = shown[-1].usage
    heights = [0.8 + 0.4 * len(shown), *[3.2] * (usage is not None)]
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    panels = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    bars = panels[0].subplots()
    colours = [ACCENT if x.excess(limits) <= 1 else PEER for x in shown]
    widths = [min(x.device_bytes, 3 * limits.device) / GB for x in shown]
    labels = [
        f"{x.device_bytes / GB:.1f} GB, {x.tokens_per_second / shown[0].tokens_per_second:.0%} speed" for x in shown
    ]
    drawn = bars.barh([textwrap.fill(str(x.setup), 50) for x in shown], widths, color=colours)
    bars.bar_label(drawn, labels, padding=3, backgroundcolor="white")
    bars.axvline(limits.device / GB, color="black", linestyle="--")
    bars.set(xlabel="GB that the busiest rank needs at least, and the limit")
    bars.invert_yaxis()
    bars.margins(x=0.35)
    if usage is not None:
        step, device = panels[1].subplots(), usage.history[:, :-1]
        highest = [x[device[x].sum(1).argmax()] for x in np.array_split(range(len(device)), min(len(device), COLUMNS))]
        step.stackplot(range(len(highest)), device[highest].T / GB, labels=KINDS[:-1], colors=COLOURS)
        step.axhline(limits.device / GB, color="black", linestyle="--", label="limit")
        step.set(xlabel="a step, by allocations: forward, backward and optimiser", xticks=[], xmargin=0)
        step.set(ylabel=f"GB on rank {usage.rank}")
        step.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=100)
