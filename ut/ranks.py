"""Runs a function on several real ranks. They fork from one server that has done the slow imports."""

import logging
import multiprocessing
import multiprocessing.connection
import os
import socket
import time
import traceback

import pytest

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["ut.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _main(pipe, rank, world, port, function, args):
    import torch

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.getLogger("mm_fsdp_ops").setLevel(logging.ERROR)
    try:
        pipe.send((True, function(*args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    pipe.recv()  # Stay until all have finished: rank 0 hosts the store, and a peer may still be reading.


def run_ranks(world, function, *args, timeout=200):
    """Return each rank's result, or None for one that died. The first exception or the timeout fails the test."""
    port, processes, pipes = free_port(), [], []
    try:
        for rank in range(world):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_main, args=(theirs, rank, world, port, function, args))
            process.start()
            processes.append(process)
            theirs.close()
            pipes.append(ours)
        results, waiting, deadline = [None] * world, set(pipes), time.monotonic() + timeout
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                pytest.fail(f"ranks {sorted(map(pipes.index, waiting))} hang", pytrace=False)
            for pipe in ready:
                waiting.remove(pipe)
                rank = pipes.index(pipe)
                try:
                    passed, results[rank] = pipe.recv()
                except EOFError:
                    processes[rank].join()
                    passed, results[rank] = processes[rank].exitcode == KILLED_ON_PURPOSE, None
                if not passed:
                    pytest.fail(f"rank {rank} failed ({processes[rank].exitcode}):\n{results[rank]}", pytrace=False)
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


KILLED_ON_PURPOSE = 77
