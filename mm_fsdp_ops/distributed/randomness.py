"""Random draws that differ between ranks, although ranks are often seeded alike."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


def draw_seed() -> Tensor:
    """Draw from the CPU's default generator. Checkpointing restores that, so a recomputation draws the same."""
    return torch.randint(2**62, (), device="cpu")


def generator_state(device: torch.device) -> bytes:
    """It changes with every draw of torch's on this device."""
    state = torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return state.numpy().tobytes()


def random_state(device: torch.device) -> list[bytes]:
    """It changes with every draw on the CPU or on this device, Python's and NumPy's included."""
    libraries = pickle.dumps((random.getstate(), np.random.get_state()))
    return [libraries, generator_state(torch.device("cpu")), generator_state(device)]


@contextmanager
def keeping_library_generators() -> Iterator[None]:
    """Restore the global generators of Python and NumPy."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def own_stream(device: torch.device, seed: int) -> Iterator[None]:
    """Lend the default generators a stream of this rank's own, and then restore them."""
    seed += 0x9E3779B1 * (dist.get_rank() if dist.is_initialized() else 0)
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).default_generators[device.index].manual_seed(seed)
        yield
