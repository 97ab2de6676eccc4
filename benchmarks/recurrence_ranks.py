"""Recurrent layers on eight real ranks, which fit on two cores.

torchrun --nproc-per-node 8 benchmarks/recurrence_ranks.py

The first part runs three gated delta nets and one attention layer, as in Qwen3.5, on `mixed` rows of 32K tokens a rank.
Kernels and transfers only sleep, for as long as the cost model says, so what is measured is how the ranks wait for each
other. The peer trades tokens for heads. It gets the same kernel speed on its few heads, and pays only for its bytes: on
the wire, and in one copy on each side.

The second part computes for real. It compares a ring's error in bf16 with one rank's, for decays near 1.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from ring_waits import HEADS, Sleeping
from targets import Target, conclude
from torch import Tensor

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.prices import COPY_MOVES, Machine
from mm_fsdp_ops.bench.recurrent_cost import State, recurrent_cost
from mm_fsdp_ops.distributed.link import GroupLink
from mm_fsdp_ops.ops.attention.races import classic, parallel
from mm_fsdp_ops.ops.recurrence import tiles
from mm_fsdp_ops.ops.recurrence.cases import FORMS
from mm_fsdp_ops.ops.recurrence.entry import Recurrence
from mm_fsdp_ops.ops.recurrence.formula import token_by_token
from mm_fsdp_ops.ops.recurrence.interface import Options, Tokens
from mm_fsdp_ops.ops.tokenwise.suite import Draw, both_passes, converted
from mm_fsdp_ops.ops.workloads import MIXES, Workload, sample_lengths
from mm_fsdp_ops.sequence.shard import Shard
from mm_fsdp_ops.sequence.work import RECURRENT_FORWARD, WIDENED

CPU, RANKS, TOKENS, BATCHES = torch.device("cpu"), 8, 8 * 32768, 3
SLOWDOWN = 12
"""Every sleep is this much longer than on the modelled device, so that Python's own time hardly counts."""
WINDOWS, RECURRENT_LAYERS, ATTENTION_CHANNELS = [0, 0, 0, None], 3, 16 * 256
MACHINES = {"between nodes": Machine(node_size=1), "in one node": Machine()}
TOKEN_SECONDS = SLOWDOWN * State().token_seconds(Machine())
BYTES_IN, BYTES_OUT = 2 * (2 * 16 + 32) * 128 + 4 * 2 * 32, 2 * 32 * 128
"""Of a token: q, k and v in bf16 with two gates in fp32, and the result."""


class SleepingScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runs: int, seconds: float, v: Tensor) -> tuple[Tensor, Tensor]:
        ctx.seconds = seconds
        time.sleep(RECURRENT_FORWARD * seconds)
        return v.clone(), v.new_zeros(runs, 1, 1, v.shape[2])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> Any:
        time.sleep((1 - RECURRENT_FORWARD) * ctx.seconds)
        return None, None, d_out


def sleeping_scan(tokens: Tokens, options: Options, lengths: Sequence[int], initial: Any, wants_final: bool) -> Any:
    seconds = sum(lengths) * TOKEN_SECONDS * (WIDENED if tokens.v.shape[2] > 1 else 1)
    return SleepingScan.apply(len(lengths), seconds, sum(tokens))


def wire_seconds(size: float, machine: Machine) -> float:
    rate = machine.ulysses_gbs if machine.node_size >= RANKS else machine.ring_gbs
    return SLOWDOWN * (size / (rate * 1e9) + machine.latency_us * 1e-6)


def passing_states(shard: Shard, machine: Machine) -> Callable[[], None]:
    """Our own code, with a state of one number that stands for a whole one."""
    recurrence, exchange = Recurrence(shard, CPU), dist.all_to_all_single

    def slow_exchange(received: Tensor, sent: Tensor, *args: Any, **kwargs: Any) -> Any:
        time.sleep(wire_seconds(sent.nbytes * State().elements, machine))
        return exchange(received, sent, *args, **kwargs)

    def layer() -> None:
        tokens = Tokens(*torch.zeros(5, shard.count, 1, 1, requires_grad=True))
        kernel = mock.patch.object(tiles, "KERNEL", tiles.KERNEL._replace(scan=sleeping_scan))
        with kernel, mock.patch.object(dist, "all_to_all_single", slow_exchange):
            recurrence.scan(tokens, Options()).sum().backward()

    return layer


def trading_heads(shard: Shard, machine: Machine) -> Callable[[], None]:
    def exchange(token_bytes: int) -> None:
        size = shard.count * token_bytes
        copying = SLOWDOWN * 2 * COPY_MOVES * size / (machine.memory_gbs * 1e9)
        time.sleep(copying + wire_seconds(size * (RANKS - 1) / RANKS, machine))
        dist.all_to_all_single(torch.empty(RANKS), torch.zeros(RANKS))

    def layer() -> None:
        forward, backward = (BYTES_IN, RECURRENT_FORWARD, BYTES_OUT), (BYTES_OUT, 1 - RECURRENT_FORWARD, BYTES_IN)
        for arriving, share, leaving in forward, backward:
            exchange(arriving)
            time.sleep(share * TOKENS / RANKS * TOKEN_SECONDS)
            exchange(leaving)

    return layer


def seconds_of(*layers: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    for layer in layers:
        layer()
    dist.all_reduce(wall := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
    return float(wall)


def shares_of_ideal(seed: int, machine: Machine, state: Any) -> tuple[float, float, float]:
    """Of our stack and of the peer's, and then how far the cost model is off for our recurrent layer."""
    lengths = tuple(sample_lengths(*MIXES["mixed"], TOKENS, seed))
    workload = Workload("mixed", lengths, HEADS, torch.bfloat16, CPU)
    kernel = Sleeping(machine.tflops * HEADS.query * HEADS.dim / ATTENTION_CHANNELS / SLOWDOWN)
    recurrent_ideal, shares = TOKENS / RANKS * TOKEN_SECONDS, []
    for scheme, windows in (trading_heads, None), (passing_states, WINDOWS):
        plan = mm.plan_sequence(lengths, RANKS, windows=windows)
        with mock.patch.object(classic, "kernel_for", return_value=kernel):
            attention = parallel.ring_rank(workload, plan, dist.get_rank(), GroupLink(state.world_group))
        recurrent = scheme(Shard(plan, state, (1, TOKENS), np.arange(TOKENS)), machine)
        kernel.slept = 0.0
        seconds = seconds_of(*[recurrent] * RECURRENT_LAYERS, attention)
        dist.all_reduce(attention_ideal := torch.tensor(kernel.slept / RANKS))
        shares.append((float(attention_ideal) + RECURRENT_LAYERS * recurrent_ideal) / seconds)
    error = abs(recurrent_ideal / seconds_of(recurrent) - recurrent_cost(plan, State(), machine).of_ideal)
    return shares[1], shares[0], error


def error_over_one_ranks(name: str, state: Any) -> float:
    """The worst of the result and the gradients, each as the norm of its error against float64."""
    form, lengths = FORMS[name], [1024]
    draw = Draw(torch.bfloat16, CPU)
    q, k, v, log_decay, *beta = form.draw(draw, sum(lengths))
    inputs, d_out = [q, k, v, (log_decay.detach() / 100).requires_grad_(), *beta], draw(*v.shape).detach()
    exact = converted(inputs, "cpu", torch.float64)
    expected = both_passes(lambda *tensors: token_by_token(Tokens(*tensors), form.options, lengths), exact, d_out)

    def squared_errors(shard: Shard) -> Tensor:
        recurrence, own = Recurrence(shard, CPU), shard.held[shard.rank]
        local = [tensor[own].detach().requires_grad_() for tensor in inputs]
        actual = both_passes(lambda *tensors: recurrence.scan(Tokens(*tensors), form.options), local, d_out[own])
        return torch.stack([(ours - right[own]).square().sum() for ours, right in zip(actual, expected, strict=True)])

    dist.all_reduce(on_the_ring := squared_errors(Shard.of_row(lengths, state)))
    return float((on_the_ring / squared_errors(Shard.of_row(lengths, None))).max().sqrt())


if __name__ == "__main__":
    torch.set_num_threads(1)
    ring, targets = mm.init_parallel_state(ring_size=RANKS, device_type="cpu"), []
    for place, assumed in MACHINES.items():
        ours, theirs, errors = np.array([shares_of_ideal(seed, assumed, ring) for seed in range(BATCHES)]).T
        targets += [
            Target(f"{place}, all-to-all: share of ideal", theirs.mean()),
            Target(f"{place}, states passed: share of ideal", ours.mean(), least=theirs.mean()),
            Target(f"{place}, the cost model's error, worst batch", errors.max(), most=0.05),
        ]
    targets += [
        Target(f"{name}: bf16 error over one rank's", error_over_one_ranks(name, ring), most=2) for name in FORMS
    ]
    mm.destroy_parallel_state()
    conclude(f"{RANKS} gloo ranks on a CPU", targets)
