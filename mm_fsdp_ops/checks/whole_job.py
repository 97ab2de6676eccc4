"""Takes a tiny MoE through a whole job, as a user's script would, and compares the outcome with one stock process.

The job loads in shards, trains, saves, resumes in a new model, trains on and exports. Stock transformers then reads
the export, so the weights that are compared have been through every part.
"""

import functools
import math
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

import mm_fsdp_ops as mm
from mm_fsdp_ops.checks import tiny_moe
from mm_fsdp_ops.checks.tiny_moe import Outcome
from mm_fsdp_ops.distributed.agreement import of_every_rank, on_every_rank
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.ops.verification import Check, require
from mm_fsdp_ops.patches.fusion import experts, split_experts
from mm_fsdp_ops.patches.transformers import saved
from mm_fsdp_ops.training.storage.folders import on_first_rank

GROUP, NO_CHECKPOINT = "whole job", "no checkpoint"
TOLERANCE = 1e-3
"""In fp32. A fault such as lost moments gives a hundred times this."""


class Job(NamedTuple):
    sizes: dict[str, Any]
    """For `init_parallel_state`."""
    options: dict[str, Any]
    """For `load_model`."""
    saves: dict[str, Any] | None
    """For `save_checkpoint`. None if the ranks share no folder."""

    def __str__(self) -> str:
        parts = ["bf16" if self.options["param_dtype"] else "fp32"]
        parts += [f"{name}={size}" for name, size in self.sizes.items() if size not in (1, [1])]
        parts += [name for name, value in self.options.items() if value is True]
        if self.saves is None:
            return ", ".join([*parts, NO_CHECKPOINT])
        return ", ".join([*parts, "a background save" if self.saves["background"] else "a save"])


def checks(device: torch.device, folder: Path) -> Iterator[Check]:
    """Two jobs, which between them have each way to split the work and to save memory. Every rank calls this."""
    world = dist.get_world_size() if dist.is_initialized() else 1
    pair = math.gcd(world, 2)
    # Four ranks shard a copy of the weights, so that the tiny experts divide evenly in a world of any size.
    copies = world // math.gcd(world, 4) if pair > 1 else 1
    is_shared = _is_shared(folder)

    mixed = Job(
        {"ring_size": pair, "dp_replicate_size": copies, "extra_parallel_sizes": [pair]},
        {"param_dtype": torch.bfloat16, "activation_checkpointing": True, "offload_activations": True}
        | {"expert_parallel": pair > 1 and _has_experts_that_split()},
        {"background": True} if is_shared else None,
    )
    exact = Job(
        {"ulysses_size": pair},
        {"param_dtype": None, "offload_weights": True},
        {"background": False} if is_shared else None,
    )
    for job in mixed, exact:
        yield Check(GROUP, f"a tiny MoE: {job}", functools.partial(_check, job, device, folder))


def _has_experts_that_split() -> bool:
    """Those of transformers 4 do not."""
    return not any(split_experts.obstacle(x) for x in tiny_moe.build().modules() if experts.is_experts(x))


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """A new name, the same on all ranks. Whatever is written under it is removed."""
    scratch = folder / on_first_rank(lambda: f"mm-verify-{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        of_every_rank(None)  # Another rank may still be reading.
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _is_shared(folder: Path) -> bool:
    with _scratch_in(folder) as scratch:
        on_first_rank(scratch.mkdir)
        return all(on_every_rank(scratch.exists))


def _check(job: Job, device: torch.device, folder: Path) -> float:
    transformers.logging.disable_progress_bar()
    state = mm.init_parallel_state(**job.sizes, device_type=device.type, timeout=120)
    try:
        with _scratch_in(folder) as scratch:
            figures = _train_and_export(job, state, scratch)
            if dist.get_rank() != 0:  # Only rank 0 is sure to see the export.
                return 0.0
            tuned = transformers.AutoModelForCausalLM.from_pretrained(scratch / "tuned", attn_implementation="eager")
    finally:
        mm.destroy_parallel_state()
    return _compare(Outcome(figures, tuned.state_dict()), state.dp_size, job.options["param_dtype"])


def _train_and_export(job: Job, state: ParallelState, scratch: Path) -> list[dict[str, float]]:
    source = scratch / f"source-{dist.get_rank()}"
    _save_untrained(source)

    def start() -> tuple[Any, torch.optim.Optimizer]:
        model = mm.load_model(source, **job.options)
        mm.fuse_model(model)
        return model, torch.optim.AdamW(model.parameters(), **tiny_moe.ADAMW, fused=True)

    model, optimizer = start()
    figures = [_step(model, optimizer, state, step) for step in range(tiny_moe.STEPS - 1)]
    if job.saves is not None:
        saving = mm.save_checkpoint(scratch / "run", len(figures), model, optimizer, **job.saves)
        _step(model, optimizer, state, len(figures))  # It must not reach a checkpoint that is still being written.
        saving.wait()
        model, optimizer = start()
        resumed = mm.load_checkpoint(scratch / "run", model, optimizer)
        require(resumed == len(figures), f"the job resumed after step {resumed}, not {len(figures)}")
    figures.append(_step(model, optimizer, state, len(figures)))
    mm.export_model(model, scratch / "tuned")
    return figures


def _save_untrained(folder: Path) -> None:
    """Each rank writes a copy of its own, as a download would. `save_pretrained` writes only on rank 0."""
    model = tiny_moe.build()
    (part,) = saved.parts_of(model, model.state_dict(keep_vars=True), None)
    part.describe(folder)
    weights = {name: x.detach().clone(memory_format=torch.contiguous_format) for name, x in part.weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _step(model: Any, optimizer: torch.optim.Optimizer, state: ParallelState, step: int) -> dict[str, float]:
    samples = [{"input_ids": ids} for ids in tiny_moe.documents(step, state.dp_rank)]
    output = model(**mm.shard_batch(mm.pack_samples(samples, model.config)))
    output.loss.backward()
    norm = mm.clip_grad_norm(model, tiny_moe.MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    losses = torch.stack([output.loss.float(), output.aux_loss.float()]).detach() / dist.get_world_size()
    dist.all_reduce(losses, group=state.world_group)
    return {"loss": losses[0].item(), "balancing loss": losses[1].item(), "norm": norm.item()}


def _compare(ours: Outcome, replicas: int, param_dtype: torch.dtype | None) -> float:
    """Mixed precision is held to three times the error that it gives the stock process."""
    expected, bound = tiny_moe.reference(replicas, torch.float32), TOLERANCE
    if param_dtype is not None:
        bound = 3 * max(_errors(tiny_moe.reference(replicas, param_dtype), expected).values())
    errors = _errors(ours, expected)
    for what, error in errors.items():
        require(error <= bound, f"{what}: error {error:.3g} exceeds {bound:.3g}")
    return max(errors.values())


def _errors(actual: Outcome, expected: Outcome) -> dict[str, float]:
    """In the order of the job. A weight's error is a share of how far training has moved it."""
    errors: dict[str, float] = {}
    for step, (ours, theirs) in enumerate(zip(actual.figures, expected.figures, strict=True), 1):
        errors |= {f"the {name} of step {step}": abs(ours[name] / theirs[name] - 1) for name in theirs}
    for name, initial in tiny_moe.build().state_dict().items():
        moved = (expected.weights[name] - initial).norm()
        errors[f"the exported {name}"] = float((actual.weights[name] - expected.weights[name]).norm() / moved)
    return errors
