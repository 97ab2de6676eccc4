"""The options that the examples share, and the start of their ranks when torchrun has not started them."""

import argparse
import contextlib
import math
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops import REGISTRY


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def natural(text: str) -> int:
    return 0 if text == "0" else positive(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def rank_options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, usage=argparse.SUPPRESS, allow_abbrev=False)
    add = parser.add_argument
    add("--backend", default="auto", choices=["auto", *REGISTRY.backends()])
    add("--device", choices=["npu", "cuda", "cpu"], help="(the first of these that is present)")
    add("--ranks", type=positive, help="processes to start, unless torchrun has (2, or what the sizes below need)")
    add("--ring", type=positive, default=1, help="ranks in a ring")
    add("--ulysses", type=positive, default=1, help="ranks in a Ulysses group")
    add("--expert-ranks", type=positive, default=1, metavar="N", help="ranks among which a layer's experts are split")
    return parser


def common_options(description: str | None, steps: int, rate: float) -> argparse.ArgumentParser:
    parser = rank_options(description)
    add = parser.add_argument
    add("--steps", type=positive, default=steps, help="optimiser steps in all (%(default)s)")
    add("--lr", type=float, default=rate, help="learning rate (%(default)s)")
    add("--warmup", type=natural, default=0, metavar="STEPS", help="over which the rate rises to --lr (%(default)s)")
    add("--schedule", choices=["constant", "linear", "cosine"], default="constant", help="how it then falls towards 0")
    add("--seed", type=int, default=0)
    add("--precision", choices=["fp32", "bf16"], help="of the computation; weights stay fp32 (bf16, but fp32 on a CPU)")
    add("--recompute", action="store_true", help="activation checkpointing of all but attention")
    add("--no-fuse", action="store_true", help="run the model's own norms, rotary embedding, MLPs and loss")
    add("--checkpoints", type=Path, metavar="DIR", help="save here, and resume from the newest checkpoint in it")
    add("--save-every", type=positive, default=10, metavar="STEPS", help="(%(default)s)")
    add("--keep", type=positive, metavar="N", help="delete all but the newest N checkpoints")
    add("--export", type=Path, metavar="DIR", help="write the final weights here, for from_pretrained")
    add("--metrics", type=Path, metavar="FILE", help="append each step's figures, as JSON lines")
    return parser


def launch(main: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> None:
    if options.backend == "npu-emulated":
        options.device = "cpu"
    if "WORLD_SIZE" in os.environ:
        return _run(int(os.environ["RANK"]), main, options)
    devices = torch.accelerator.device_count() if options.device != "cpu" and torch.accelerator.is_available() else 0
    ranks = options.ranks or max(min(2, devices or 2), options.ring * options.ulysses, options.expert_ranks)
    if 0 < devices < ranks:
        sys.exit(f"error: {ranks} ranks need as many devices, and there are {devices}. Use fewer, or --device cpu.")
    if ranks == 1:
        return _run(0, main, options)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]), WORLD_SIZE=str(ranks))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // ranks, 1)))
    context: Any = torch.multiprocessing.spawn(_run_spawned, (main, options), ranks, join=False)
    try:
        while not context.join(grace_period=10):
            pass
    except torch.multiprocessing.ProcessExitedException as error:
        sys.exit(error.exit_code if error.exit_code > 0 else f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _run_spawned(rank: int, main: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> None:
    # spawn ends a rank with SIGINT when its parent dies, and a script's background jobs start out ignoring that.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    _run(rank, main, options)


def _run(rank: int, main: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> None:
    with errors_in_one_line(rank):
        main(options)


@contextlib.contextmanager
def errors_in_one_line(rank: int = 0) -> Iterator[None]:
    """Every rank exits, and the first on each node says why."""
    try:
        yield
    except (mm.MMError, OSError) as error:
        if int(os.environ.get("LOCAL_RANK", rank)) == 0:
            print("error:", *str(error).split(), file=sys.stderr)
        sys.exit(1)
    except ModuleNotFoundError as error:
        if error.name not in ("datasets", "trl"):
            raise
        sys.exit(f"error: This data needs {error.name}. Run: pip install datasets trl")
    finally:
        mm.destroy_parallel_state()
