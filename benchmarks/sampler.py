"""The sampler's balance, fill, time and memory on 8 replicas, beside best-fit decreasing.

python benchmarks/sampler.py [DOCUMENTS]

Lengths are log-normal (mu 7, sigma 1.5), and truncated to the pack. A document of L tokens costs 24576 L + L^2.
Each figure is the worst of five seeds, with 20,000 documents by default.
"""

import bisect
import sys
import time

import numpy as np
import torch
from targets import Target, conclude, peak_bytes

import mm_fsdp_ops as mm
from mm_fsdp_ops.checks.environment import describe_device

REPLICAS, SEEDS, MANY = 8, 5, 10_000_000
SIZES = {"8K": 8192, "32K": 32768, "128K": 131072}
Steps = list[list[list[int]]]


def lengths_of(count: int, size: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).lognormal(7, 1.5, count).astype(np.int64).clip(1, size)


def ours(lengths: np.ndarray, size: int, seed: int) -> Steps:
    samplers = [mm.PackingSampler(lengths, size, dp_rank=x, dp_size=REPLICAS, seed=seed) for x in range(REPLICAS)]
    return [list(step) for step in zip(*samplers, strict=True)]


def best_fit(lengths: np.ndarray, size: int, seed: int) -> Steps:
    """Each document, longest first, goes to the fullest pack that takes it. The packs are then shuffled and dealt."""
    packs: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for document in np.argsort(-lengths).tolist():
        if (at := bisect.bisect_left(rooms, (lengths[document], 0))) == len(rooms):
            rooms.append((size, len(packs)))
            packs.append([])
        room, number = rooms.pop(at)
        packs[number].append(document)
        bisect.insort(rooms, (room - int(lengths[document]), number))
    packs = [packs[x] for x in np.random.default_rng(seed).permutation(len(packs))] + [[]] * (-len(packs) % REPLICAS)
    return [packs[start : start + REPLICAS] for start in range(0, len(packs), REPLICAS)]


def figures(steps: Steps, lengths: np.ndarray, size: int) -> tuple[float, float, float]:
    """The slowest replica over the mean, for the whole epoch and for its worst step, and the fill."""
    assert sorted(x for step in steps for pack in step for x in pack) == list(range(len(lengths)))
    assert max(lengths[pack].sum() for step in steps for pack in step) <= size
    costs = 24576 * lengths + lengths**2
    work = np.array([[costs[pack].sum() for pack in step] for step in steps], float)
    slowest, mean = work.max(1), work.mean(1)
    return slowest.sum() / mean.sum(), (slowest / mean).max(), lengths.sum() / (work.size * size)


def quality(name: str, size: int, count: int) -> list[Target]:
    targets, corpora = [], [lengths_of(count, size, seed) for seed in range(SEEDS)]
    for label, packer, most, least in ("", ours, 1.05, 0.97), (", best-fit", best_fit, None, None):
        epoch, step, fill = zip(*(figures(packer(x, size, i), x, size) for i, x in enumerate(corpora)), strict=True)
        targets += [
            Target(f"{name}{label}: slowest over mean, epoch", max(epoch), most=most),
            Target(f"{name}{label}: slowest over mean, worst step", max(step)),
            Target(f"{name}{label}: fill", min(fill), least=least),
        ]
    return targets


def seconds_for_an_epoch(lengths: np.ndarray, size: int) -> float:
    start = time.perf_counter()
    for _ in mm.PackingSampler(lengths, size, dp_size=REPLICAS):
        pass
    return time.perf_counter() - start


def bytes_for_a_document(count: int) -> float:
    lengths = lengths_of(count, SIZES["8K"])
    return peak_bytes(lambda: seconds_for_an_epoch(lengths, SIZES["8K"]), torch.device("cpu")) / count


if __name__ == "__main__":
    documents = int(sys.argv[1]) if sys.argv[1:] else 20_000
    targets = [target for name, size in SIZES.items() for target in quality(name, size, documents)]
    for name, size in SIZES.items():
        targets.append(
            Target(f"{name}: seconds, 10M documents", seconds_for_an_epoch(lengths_of(MANY, size), size), most=60)
        )
    fewer, many = bytes_for_a_document(MANY // 10), bytes_for_a_document(MANY)
    targets += [Target("bytes a document, 10M", many), Target("bytes a document, 10M over 1M", many / fewer, most=1.1)]
    conclude(describe_device(torch.device("cpu")), targets)
