"""Times every ring rank's work on one device, and then works out how long the ranks would wait for each other."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tqdm import tqdm

from mm_fsdp_ops.bench import timeline
from mm_fsdp_ops.bench.prices import Machine
from mm_fsdp_ops.bench.timeline import Event, Kind, Post, Wait, Work
from mm_fsdp_ops.distributed.link import Handle, Link, Parcel
from mm_fsdp_ops.ops.attention.races.classic import Zigzag, zigzag_plan
from mm_fsdp_ops.ops.attention.races.parallel import ring_rank
from mm_fsdp_ops.ops.race import OURS
from mm_fsdp_ops.ops.workloads import Workload
from mm_fsdp_ops.sequence.plan import plan_sequence

ZIGZAG = "zigzag ring"


def replay(workload: Workload, ranks: int, repeats: int, machine: Machine) -> list[dict[str, Any]]:
    """Of `machine`, only the ring's rate and the latency count."""
    link = _Recorder(workload.device, machine.ring_gbs * 1e9)
    ours, classic = plan_sequence(workload.lengths, ranks), zigzag_plan(workload.lengths, ranks)
    runs: dict[str, Sequence[Callable[[], object]]] = {
        OURS: [ring_rank(workload, ours, rank, link) for rank in range(ranks)],
        ZIGZAG: [Zigzag(workload, classic, rank, link).ring().run for rank in range(ranks)],
        "whole": [ring_rank(workload, plan_sequence(workload.lengths), 0, link)],
    }
    turns = [(name, rank) for _ in range(repeats) for name in runs for rank in range(len(runs[name]))]
    quickest: dict[tuple[str, int], list[Event]] = {}
    for name, rank in tqdm(turns, f"{workload.name} on {ranks}", leave=False, disable=None):
        events = link.record(runs[name][rank])
        quickest[name, rank] = list(map(min, events, quickest.get((name, rank), events)))  # Noise only adds time.
    ideal = timeline.replay([quickest["whole", 0]], 0)[0].now / ranks
    rows = []
    for name in OURS, ZIGZAG:
        timelines = timeline.replay([quickest[name, rank] for rank in range(ranks)], machine.latency_us * 1e-6)
        busy, seconds = [x.seconds(Kind.KERNEL) for x in timelines], max(x.now for x in timelines)
        row = {"operator": "attention", "workload": workload.name, "documents": len(workload.lengths)}
        row |= {"contender": name, "status": "ok", "ranks": ranks, "seconds": seconds, "rank_seconds": busy}
        row |= {"balance": max(busy) / statistics.mean(busy), "waiting": 1 - statistics.mean(busy) / seconds}
        rows.append(row | {"of_ideal": ideal / seconds})
    return rows


class _Recorder(Link):
    """Sends nothing, but notes each post and wait, and the time that the device works between them."""

    def __init__(self, device: torch.device, bytes_per_second: float) -> None:
        self._synchronize, self._rate = torch.get_device_module(device).synchronize, bytes_per_second

    def record(self, run: Callable[[], object]) -> list[Event]:
        self._events: list[Event] = []
        self._pass, self._last = 0, -1
        self._start_clock()
        run()
        self._stop_clock()
        return self._events

    def post(self, number: int, sent: Sequence[Parcel], received: Sequence[Parcel]) -> Handle:
        self._stop_clock()
        self._pass, self._last = self._pass + (number <= self._last), number  # The backward pass counts from 0 again.
        name, seconds = (self._pass, number), [(x.peer, sum(y.nbytes for y in x.tensors) / self._rate) for x in sent]
        self._events.append(Post(name, seconds))
        for tensor in (x for parcel in received for x in parcel.tensors):
            tensor.normal_()  # What is left in memory could be NaN or denormal, which would change the time.
        self._start_clock()

        def wait() -> None:
            self._stop_clock()
            self._events.append(Wait(name))
            self._start_clock()

        return wait

    def _start_clock(self) -> None:
        self._synchronize()
        self._started = time.perf_counter()

    def _stop_clock(self) -> None:
        self._synchronize()
        self._events.append(Work(Kind.KERNEL, time.perf_counter() - self._started))
