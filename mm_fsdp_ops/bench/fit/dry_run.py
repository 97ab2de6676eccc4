"""Takes one rank through the package's real training step on fake tensors, and finds its peak."""

import gc
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mm_fsdp_ops.bench.fit import fakes
from mm_fsdp_ops.bench.fit.job import Job, Setup
from mm_fsdp_ops.bench.fit.memory import HOST, KINDS, OPTIMISER, WEIGHTS, Memory
from mm_fsdp_ops.bench.fit.shape import layers_of
from mm_fsdp_ops.core.errors import MMError, UnsupportedError
from mm_fsdp_ops.sequence.batch import shard_batch
from mm_fsdp_ops.training.clipping import clip_grad_norm
from mm_fsdp_ops.training.fsdp import parallelize_model
from mm_fsdp_ops.training.fuse import fuse_model
from mm_fsdp_ops.training.parallel_state import destroy_parallel_state, init_parallel_state


class NeedsValuesError(UnsupportedError):
    """The dry run failed, which says nothing of whether a real one would."""


class Usage(NamedTuple):
    """One rank's memory over a step."""

    rank: int
    history: np.ndarray
    """`[allocations, kinds]` bytes."""
    turn: slice
    """Of the history: from the forward pass of the last layer to the end of its backward pass."""
    kept_by_a_layer: int
    """The least that the forward pass of a layer has added on the device."""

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
                marks = _step(model, local, job, setup, memory)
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
    kept = np.diff(history[marks[1:-1], :-1].sum(1))  # The first layer gets less, since FSDP2 starts there.
    return Usage(rank, history, slice(*marks[-2:]), max(min(kept, default=0), 0))


def _step(model: Any, local: dict[str, Any], job: Job, setup: Setup, memory: Memory) -> list[int]:
    """Returns the places in the history where each layer starts, and where the last one's backward pass ends."""
    fakes.make_fake(model)
    parallelize_model(model, check=False, **setup.model_options())
    weights, optimiser = (HOST, HOST) if setup.savings.offload_weights else (WEIGHTS, OPTIMISER)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
        weight.register_post_accumulate_grad_hook(lambda x: memory.note(x.grad, weights))
    optimizer.step()  # It makes the moments.
    memory.note_all([*model.parameters(), *(x.grad for x in model.parameters())], weights)
    memory.note_all([x for moments in optimizer.state.values() for x in moments.values()], optimiser)
    memory.note_all(model.buffers(), WEIGHTS)
    optimizer.zero_grad(set_to_none=not job.accumulates)

    marks: list[int] = []

    def mark(layer: nn.Module, args: Any, kwargs: Any) -> None:
        memory.end_layer()
        marks.append(len(memory.history) - 1)
        if len(marks) == len(hooks):
            hidden = args[0] if args else kwargs["hidden_states"]
            hidden.register_hook(lambda _: marks.append(len(memory.history) - 1))

    hooks = [x.register_forward_pre_hook(mark, with_kwargs=True) for x in layers_of(model)]
    gc.collect()
    memory.history.clear()
    loss = model(**local).loss
    for hook in hooks:
        hook.remove()
    memory.end_layer()
    loss.backward()
    clip_grad_norm(model, 1.0)
    optimizer.step()
    return marks
