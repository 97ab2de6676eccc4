"""Estimates the time of one recurrent layer under a plan, at assumed speeds. Nothing here is measured."""

from typing import NamedTuple

import numpy as np

from mm_fsdp_ops.bench.prices import Machine
from mm_fsdp_ops.sequence.plan import Plan
from mm_fsdp_ops.sequence.runs import Runs
from mm_fsdp_ops.sequence.work import CONTINUING_SURCHARGE, RECURRENT_FLOPS

STATE_ELEMENT_BYTES, LAUNCHES_IN_A_ROUND = 4, 6


class State(NamedTuple):
    """The size of a layer's state. The defaults are Qwen3.5's."""

    heads: int = 32
    key_width: int = 128
    value_width: int = 128

    @property
    def elements(self) -> int:
        return self.heads * self.key_width * self.value_width

    def token_seconds(self, machine: Machine) -> float:
        """The kernel's time for one token, forward and backward."""
        return RECURRENT_FLOPS * self.elements / (machine.tflops * 1e12)


class RecurrentCost(NamedTuple):
    """One recurrent layer, forward and backward."""

    seconds: float
    of_ideal: float
    state_bytes: int
    """For the rank that sends most: states, and their gradients back."""


def recurrent_cost(plan: Plan, state: State, machine: Machine) -> RecurrentCost:
    """All ranks run their kernels at once. Then the states go down the documents, in one round for each cut."""
    runs, ranks = Runs.of_plan(plan), len(plan.token_counts)
    children = np.flatnonzero(runs.has_parent)
    work = np.bincount(runs.rank, runs.length * (1 + CONTINUING_SURCHARGE * runs.has_parent))
    seconds = work.max() * state.token_seconds(machine)

    state_bytes = state.elements * STATE_ELEMENT_BYTES
    senders, receivers = runs.rank[children - 1], runs.rank[children]
    if len(children):
        is_near = senders // machine.node_size == receivers // machine.node_size
        on_the_wire = state_bytes / (1e9 * np.where(is_near, machine.ulysses_gbs, machine.ring_gbs))
        rounds = np.zeros(runs.depth.max())
        np.maximum.at(rounds, runs.depth[children] - 1, on_the_wire)
        fixed = 1e-6 * (machine.latency_us + LAUNCHES_IN_A_ROUND * machine.launch_us)
        seconds += 2 * (rounds.sum() + (len(rounds) + 1) * fixed)  # The convolution's tokens take one more round.

    ideal = sum(plan.lengths) / ranks * state.token_seconds(machine)
    most_states = np.bincount(np.concatenate([senders, receivers]), minlength=1).max()
    return RecurrentCost(float(seconds), float(ideal / seconds), int(most_states) * state_bytes)
