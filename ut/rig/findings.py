"""Reads the log that the processes of a run append to."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

RUN = "NPU_RIG_RUN"
"""The environment variable that names the run's folder. It is set only on the rig."""
WORKING_FOLDER = "NPU_RIG_WORKING_FOLDER"
"""The one that names the folder in which the user started the run. The command may leave it."""

FAULTS = {
    "stream race": "Two streams, or a stream and the host, use the same memory, and neither waits for the other.",
    "mixed devices": "An operator was given tensors of two devices.",
    "HCCL dtype": "A collective was given a dtype that HCCL lacks.",
    "ranks disagree": "The ranks of a group made different calls.",
    "not computed": "torch_npu launched a kernel that the rig did not see, so its result is garbage. Mend the rig.",
}
"""These give a wrong result or an error on a device, and so they fail the run."""
WASTE = {
    "second device": "A process opened a second device, and holds memory there.",
    "index on the CPU": "An index was left on the CPU, so the host waits to copy it.",
    "compiled operator": "CANN would compile this operator anew for each shape.",
    "copy from a file": "A copy to the device reads a mapped file, which hangs on some drivers.",
}
"""These are allowed, and only reported."""
SYNC = "host sync"
SHOWN = 10


class Finding(NamedTuple):
    kind: str
    rank: str
    text: str


def is_on_the_rig() -> bool:
    return RUN in os.environ


def read(folder: str | Path | None = None) -> list[Finding]:
    """All that has been logged so far, in order. The default is the run that this process belongs to."""
    lines = Path(folder or os.environ[RUN], "log").read_text(errors="replace").splitlines()
    return [Finding(*line.split("\t", 2)) for line in lines]


def summary(findings: Iterable[Finding], status: int) -> str:
    """Each finding once, with the ranks that had it, the places at which the host waited most, and a verdict."""
    ranks_of: dict[str, dict[str, set[str]]] = {kind: {} for kind in FAULTS | WASTE}
    syncs: Counter[str] = Counter()
    for kind, rank, text in findings:
        if kind == SYNC:
            syncs[text] += 1
        elif kind in ranks_of:
            ranks_of[kind].setdefault(text, set()).add(rank)

    lines = []
    for kind, meaning in (FAULTS | WASTE).items():
        if found := ranks_of[kind]:
            lines.append(f"npu-rig: {kind}, {len(found)} found. {meaning}")
            lines += [f"  rank {', '.join(sorted(found[text], key=int))}: {text}" for text in list(found)[:SHOWN]]
    verdict = "see the findings above" if lines else "no findings"
    if syncs:
        lines.append(f"npu-rig: {syncs.total()} host syncs on all ranks, most often at:")
        lines += [f"  {count:6} {text}" for text, count in syncs.most_common(SHOWN)]
    if status:
        lines.append(f"npu-rig: the command FAILED with status {status}; {verdict} for the part that ran")
    else:
        lines.append(f"npu-rig: the command ended with status 0; {verdict}")
    return "\n".join(lines)
