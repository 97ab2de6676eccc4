"""`fit` against torch_npu's own allocator on a 910B, for jobs of real size. No setting is made by hand.

NPU_RIG_SIZES_ONLY=1 scripts/npu-rig.sh python benchmarks/npu_memory.py

Each job has Qwen3-32B's widths, and about the most tokens that `fit --memory 64` accepts for its setup. One process
plays rank 0 of 64 for three steps, on packs of changing length. The rig has no kernel workspaces and no HCCL buffers.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from targets import Target, conclude

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench.fit import dry_run, fakes
from mm_fsdp_ops.bench.fit.job import Job, Savings, Setup
from mm_fsdp_ops.cli.fit import GB, USABLE_GB
from mm_fsdp_ops.patches.transformers.pretrained import Checkpoint
from ut.rig import library

RANKS, LIMIT = 64, 0.85 * USABLE_GB[64] * GB
WIDTHS = {"vocab_size": 151936, "hidden_size": 5120, "intermediate_size": 25600, "head_dim": 128}
WIDTHS |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 2**22}
RECOMPUTE = Savings(checkpointing=True, recompute_attention=True)
JOBS = [  # Layers, tokens in a row, and the setup.
    (3, 122_880, Setup(savings=RECOMPUTE)),
    (64, 39_936, Setup(savings=RECOMPUTE)),
    (16, 147_456, Setup(savings=RECOMPUTE._replace(mlp_tiles=True))),
    (16, 110_592, Setup(savings=Savings(checkpointing=True, offload_activations=True))),
    (3, 53_248, Setup()),
    (16, 8 * 34_816, Setup(ulysses=8, savings=Savings(checkpointing=True))),
    (16, 4 * 59_392, Setup(ring=4, savings=Savings(checkpointing=True))),
]
PINNED_JOB = 8, 30_000, Setup(savings=RECOMPUTE._replace(offload_activations=True))


def job_of(layers: int, tokens: int) -> Job:
    config = transformers.Qwen3Config(**WIDTHS, num_hidden_layers=layers)
    return Job(Checkpoint("Qwen3-32B's widths", config=config), (tokens,), RANKS)


def by_fit(layers: int, tokens: int, setup: Setup) -> int:
    with fakes.patched(), mock.patch.object(dry_run, "busiest_rank", return_value=0):
        return dry_run.dry_run(job_of(layers, tokens), setup).device_bytes


def on_the_rig(layers: int, tokens: int, setup: Setup, shortfalls: list[int]) -> dict[str, int]:
    """Takes a step on a pack that is so many tokens short, for each of the `shortfalls`."""
    mm.apply_transformers_attention_patch()
    os.environ["WORLD_SIZE"] = str(RANKS)
    alone = {"store": dist.HashStore(), "rank": 0, "world_size": RANKS}
    # The other ranks do not exist, so they agree with this one.
    mock.patch("mm_fsdp_ops.distributed.host_group.for_main_thread", return_value=None).start()
    mock.patch("mm_fsdp_ops.distributed.agreement._gather", lambda value, group: [value] * RANKS).start()
    with mock.patch("mm_fsdp_ops.distributed.meshes._meeting", return_value=alone):
        state = mm.init_parallel_state(**setup.state_options())

    model = job_of(layers, tokens).checkpoint.on_meta().train()
    mm.fuse_model(model, **setup.fuse_options())
    with mock.patch("mm_fsdp_ops.training.unfilled.guard"):  # No weight has values here.
        mm.parallelize_model(model, check=False, **setup.model_options())
    optimizer = torch.optim.AdamW(model.to_empty(device=state.device).parameters(), fused=True)
    for short in shortfalls:
        model(**mm.shard_batch(dry_run.batch_of(job_of(layers, tokens - short)), check=False)).loss.backward()
        mm.clip_grad_norm(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return {"peak": torch.npu.max_memory_allocated(), "pinned": library.pinned_bytes()}


def in_a_new_process(function: Any, *arguments: Any) -> Any:
    """The allocator's setting and its cache last as long as a process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def targets_of(layers: int, tokens: int, setup: Setup) -> list[Target]:
    name, predicted = f"{layers} layers, {tokens} tokens, {setup}", in_a_new_process(by_fit, layers, tokens, setup)
    try:
        peak = in_a_new_process(on_the_rig, layers, tokens, setup, [777, 0, 1300])["peak"]
    except torch.OutOfMemoryError:
        peak = torch.inf
    return [
        Target(f"{name}: fit's figure over its limit", predicted / LIMIT, least=0.9, most=1),
        Target(f"{name}: fit's figure over the peak", predicted / peak, least=0.95, most=1.05),
    ]


def pinned_target(layers: int, tokens: int, setup: Setup) -> Target:
    shortfalls = [0, *torch.randint(2000, (19,), generator=torch.Generator().manual_seed(0)).tolist()]
    pinned = in_a_new_process(on_the_rig, layers, tokens, setup, shortfalls)["pinned"]
    return Target("pinned over the largest need, in 20 packs", pinned / (layers * tokens * 5120 * 2), most=1.1)


if __name__ == "__main__":
    if os.environ.get("NPU_RIG_SIZES_ONLY") != "1":
        raise SystemExit(__doc__)
    torch.set_num_threads(1)
    targets = [target for job in JOBS for target in targets_of(*job)]
    conclude("torch_npu on the rig, as a 910B with 60.96 GiB", [*targets, pinned_target(*PINNED_JOB)])
