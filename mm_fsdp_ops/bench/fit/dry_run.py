"""Takes one rank through the package's real training step on fake tensors, and finds its peak."""

import functools
import gc
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mm_fsdp_ops.bench.fit import fakes
from mm_fsdp_ops.bench.fit.job import Job, Setup
from mm_fsdp_ops.bench.fit.memory import ACTIVATIONS, EXCHANGE, HOST, KINDS, OPTIMISER, WEIGHTS, Memory
from mm_fsdp_ops.core.errors import MMError, UnsupportedError
from mm_fsdp_ops.patches.transformers.structure import layers_of
from mm_fsdp_ops.sequence.batch import shard_batch
from mm_fsdp_ops.training.clipping import clip_grad_norm
from mm_fsdp_ops.training.fsdp import parallelize_model
from mm_fsdp_ops.training.fuse import fuse_model
from mm_fsdp_ops.training.parallel_state import destroy_parallel_state, init_parallel_state

_ADDS_UP = np.array([kind != EXCHANGE for kind in KINDS])
"""FSDP2's buffers differ round the last layer, which has none to gather ahead, but they do not grow with the depth."""


class NeedsValuesError(UnsupportedError):
    """The dry run failed, which says nothing of whether a real one would."""


class Usage(NamedTuple):
    """One rank's memory over a step."""

    rank: int
    history: np.ndarray
    """`[allocations, kinds]` bytes."""
    starts: list[int]
    """For each layer, the place in the history where its forward pass starts."""
    ends: list[int]
    """For each layer, the place where its backward pass ends."""

    @property
    def turn(self) -> slice:
        """From the forward pass of the last layer to the end of its backward pass."""
        return slice(self.starts[-1], self.ends[-1])

    @property
    def kept_by_layers(self) -> np.ndarray:
        """What the forward pass of a layer adds on the device, but for the first layer and the last."""
        return np.diff((self.history[self.starts[1:]] * _ADDS_UP)[:, :-1].sum(1)).clip(0)

    def stretched(self, period: int, repeats: int, state: np.ndarray) -> "Usage":
        """As if the `period` layers before the last came `repeats` more times. `state` is what those hold all along."""
        history, starts, ends = self.history + state, self.starts, self.ends
        # The backward pass first, so that the places of the forward pass still hold.
        for first, last in (ends[-1], ends[-1 - period]), (starts[-1 - period], starts[-1]):
            rise = (history[last] - history[first]) * _ADDS_UP
            copies = [history[first:last] + number * rise for number in range(1, repeats + 1)]
            history = np.concatenate([history[:last], *copies, history[last:] + repeats * rise])
        added = repeats * (starts[-1] - starts[-1 - period])
        return Usage(self.rank, history, [starts[-1] + added], [ends[-1] + added])

    def keeping(self, share_of_layers: float, more: int) -> "Usage":
        """As if that share of the layers, the last ones, kept so many more bytes until their backward passes."""
        first, last, steps = self.turn.start, self.turn.stop, len(self.history)
        corners = [first * (1 - share_of_layers), first, last, last + (steps - last) * share_of_layers]
        history = self.history.copy()
        kept = np.interp(np.arange(steps), corners, [0, more, more, 0])
        history[:, KINDS.index(ACTIVATIONS)] += kept.astype(np.int64)
        return self._replace(history=history)

    @property
    def peak(self) -> dict[str, int]:
        """The bytes of each kind on the device when their sum is highest, and the most on the host."""
        at_peak = self.history[self.history[:, :-1].sum(1).argmax()]
        return dict(zip(KINDS, at_peak.tolist(), strict=True)) | {HOST: int(self.history[:, -1].max())}

    @property
    def device_bytes(self) -> int:
        return int(self.history[:, :-1].sum(1).max())


def busiest_rank(job: Job, setup: Setup) -> int:
    """The one with the most tokens, and of those the one that fetches the most keys."""
    plan = job.plan(setup.ulysses, setup.ring)
    loads = [(count, plan.keys_received[rank // setup.ulysses]) for rank, count in enumerate(plan.token_counts)]
    return loads.index(max(loads))


def batch_of(job: Job) -> dict[str, Tensor]:
    positions = torch.cat([torch.arange(length) for length in job.lengths])[None]
    return {"input_ids": (ids := torch.ones_like(positions)), "labels": ids, "position_ids": positions}


@functools.lru_cache(maxsize=2)
def dry_run(job: Job, setup: Setup, depth: int | None = None) -> Usage:
    """Call this inside `fakes.patched`. `depth` keeps only so many layers."""
    rank, model, memory = busiest_rank(job, setup), job.checkpoint.on_meta().train(), Memory()
    if depth is not None:
        del layers_of(model)[depth:]
    fuse_model(model, **setup.fuse_options())
    with fakes.alone_as(rank, job.ranks):
        init_parallel_state(**setup.state_options(), device_type="cpu")
        try:
            local = shard_batch(batch_of(job), check=False, windows=job.windows)
            with fakes.faking(memory):
                starts, ends = _step(model, local, job, setup, memory)
        except MMError:
            raise
        except Exception as error:  # Model code may do anything with values that it expects to be real.
            raise NeedsValuesError(
                f"{job.checkpoint.name} does not run on fake tensors, so try a real step instead. {error!r:.300}"
            ) from error
        finally:
            destroy_parallel_state()
    history = np.array(memory.history)
    del model
    gc.collect()
    return Usage(rank, history, starts, ends[::-1])


def _step(model: Any, local: dict[str, Any], job: Job, setup: Setup, memory: Memory) -> tuple[list[int], list[int]]:
    """Returns the places in the history where each layer starts, and where each one's backward pass ends."""
    fakes.make_fake(model)
    parallelize_model(model, check=False, **setup.model_options())
    weights, optimiser = (HOST, HOST) if setup.savings.offload_weights else (WEIGHTS, OPTIMISER)
    # Fused AdamW needs its two moments and nothing more, so it need not run.
    moments = [torch.zeros_like(weight.to_local()) for weight in model.parameters() for _ in range(2)]
    memory.note_all(moments, optimiser)
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda x: memory.note(x.grad, weights))
        memory.note(weight, weights)
        if job.accumulates:
            weight.grad = torch.zeros_like(weight)
            memory.note(weight.grad, weights)
    memory.note_all(model.buffers(), WEIGHTS)

    starts: list[int] = []
    ends: list[int] = []

    def mark(layer: nn.Module, args: Any, kwargs: Any) -> None:
        memory.end_layer()
        starts.append(len(memory.history) - 1)
        hidden = args[0] if args else kwargs["hidden_states"]
        hidden.register_hook(lambda _: ends.append(len(memory.history) - 1))

    hooks = [x.register_forward_pre_hook(mark, with_kwargs=True) for x in layers_of(model)]
    gc.collect()
    memory.history.clear()
    loss = model(**local).loss
    for hook in hooks:
        hook.remove()
    memory.end_layer()
    loss.backward()
    clip_grad_norm(model, 1.0)
    return starts, ends
