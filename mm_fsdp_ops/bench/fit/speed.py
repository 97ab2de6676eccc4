"""Estimates the time of a step, to put the ways of running a job in order. Nothing here is measured."""

import functools

from mm_fsdp_ops.bench.cost import cost_of
from mm_fsdp_ops.bench.fit.job import BF16, FP32, Job, Setup
from mm_fsdp_ops.bench.fit.shape import Layer
from mm_fsdp_ops.bench.prices import BACKWARD, FORWARD, Machine
from mm_fsdp_ops.bench.recurrent_cost import State, recurrent_cost
from mm_fsdp_ops.bench.sparse_cost import Sparse, sparse_cost
from mm_fsdp_ops.ops.experts.once_to_each_rank import rows_for_a_token, saves_rows

HOST_GBS = 16.0
"""A rank's bandwidth to host memory, and its CPU's for the optimiser."""
ADAM_BYTES = 7 * FP32
"""For each weight: it, its gradient and two moments are read, and all but the gradient are written."""
EXPOSED = 0.25
"""The share of a copy to or from the host that computation is assumed not to hide."""
MOST_REPLAYED = 2**11


class Speed:
    def __init__(self, job: Job, machine: Machine) -> None:
        self._job, self._machine = job, machine

    def mixing_seconds(self, ulysses: int, ring: int) -> float:
        """The attention and the recurrences of all layers."""
        return sum(self._mixing_seconds_of(layer, ulysses, ring) for layer in self._job.shape.layers)

    def _mixing_seconds_of(self, layer: Layer, ulysses: int, ring: int) -> float:
        if layer.sparse is not None:
            return self._sparse_seconds(ulysses, ring, layer.sparse)
        attention = self._attention_seconds(ulysses, ring) * self._share_seen(layer.window)
        return attention + sum(self._recurrent_seconds(ulysses, ring, state) for state in layer.states)

    @functools.cache  # noqa: B019
    def _attention_seconds(self, ulysses: int, ring: int) -> float:
        plan = self._job.plan(ulysses, ring)
        return cost_of(plan, self._job.shape.heads, self._machine, most=MOST_REPLAYED)[0].seconds

    @functools.cache  # noqa: B019
    def _recurrent_seconds(self, ulysses: int, ring: int, state: State) -> float:
        return recurrent_cost(self._job.plan(ulysses, ring), state, self._machine).seconds

    @functools.cache  # noqa: B019
    def _sparse_seconds(self, ulysses: int, ring: int, layer: Sparse) -> float:
        return sparse_cost(self._job.plan(ulysses, ring), layer, self._machine).seconds

    def tokens_per_second(self, setup: Setup) -> float:
        """Over all ranks."""
        job, shape = self._job, self._job.shape
        recomputed = shape.layers[: setup.recompute_layers]
        seconds = sum(self._layer_seconds(layer, setup) for layer in recomputed)
        seconds += sum(self._layer_seconds(x, setup.without_checkpointing()) for x in shape.layers[len(recomputed) :])
        seconds += 6 * shape.hidden * shape.vocabulary * job.tokens_on_a_rank(setup) / (self._machine.tflops * 1e12)
        tower_flops = (3 + setup.savings.checkpointing) * job.tower_on_a_rank(setup).forward_flops
        seconds += tower_flops / (self._machine.tflops * 1e12)
        rate = HOST_GBS if setup.savings.offload_weights else self._machine.memory_gbs
        seconds += shape.weights / job.ranks * ADAM_BYTES / (rate * 1e9)
        return sum(job.lengths) * (job.ranks // setup.context_ranks) / seconds

    def _layer_seconds(self, layer: Layer, setup: Setup) -> float:
        """FSDP2's traffic and offloading run beside the computation. The experts' exchange does not."""
        job, shape, savings, tokens = self._job, self._job.shape, setup.savings, self._job.tokens_on_a_rank(setup)
        passes = 3 + savings.checkpointing + 0.8 * savings.mlp_tiles  # About that share of a layer is its MLP.
        computing = 2 * passes * shape.active(layer) * tokens / (self._machine.tflops * 1e12)
        mixing = self._mixing_seconds_of(layer, setup.ulysses, setup.ring)
        computing += mixing * (1 + savings.recompute_attention * FORWARD.flops / (FORWARD.flops + BACKWARD.flops))
        split = setup.expert_ranks
        if layer.expert_weights:
            sizes = shape.experts, shape.picks, split
            # A recomputation sends the rows out again. It needs them back only if each pick has its own.
            for_a_token, again = (rows_for_a_token(*sizes), 1) if saves_rows(*sizes) else (shape.picks, 2)
            rows = (4 + again * savings.checkpointing) * tokens * for_a_token * (1 - 1 / split)
            computing += rows * shape.hidden * BF16 / self._bandwidth(split)
        gathered = (layer.weights - layer.expert_weights) * (1 - 1 / job.ranks)
        gathered += layer.expert_weights * (1 / split - 1 / job.ranks)
        sharding = gathered * (2 * BF16 + FP32) / self._bandwidth(job.ranks)
        moved = 3 * FP32 * layer.weights / job.ranks * savings.offload_weights
        moved += 2 * job.saved_by(layer, setup) * savings.offload_activations
        offloading = moved / (HOST_GBS * 1e9)
        return max(computing + EXPOSED * offloading, sharding, offloading)

    def _bandwidth(self, ranks: int) -> float:
        return 1e9 * (self._machine.ulysses_gbs if ranks <= self._machine.node_size else self._machine.ring_gbs)

    @functools.cache  # noqa: B019
    def _share_seen(self, window: int | None) -> float:
        """Of the query-key pairs of full attention."""
        if window is None:
            return 1.0
        return 1 - sum(max(x - window, 0) ** 2 for x in self._job.lengths) / sum(x**2 for x in self._job.lengths)
