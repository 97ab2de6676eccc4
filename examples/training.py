"""The training loop. It is the same for one process, for data parallelism and for every U x R."""

import argparse
import contextlib
import json
import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import checkpoints
import divergence
import outputs
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule
from tqdm import tqdm

import mm_fsdp_ops as mm


def start(options: argparse.Namespace) -> Any:
    """Patch transformers, start the process groups, and return the parallel state."""
    transformers.logging.disable_progress_bar()
    if not 0 <= options.lr < math.inf:
        raise mm.InputError(f"--lr is {options.lr}. Pass a finite rate of at least 0.")
    outputs.check_paths(options)
    mm.apply_transformers_attention_patch(options.backend)
    torch.manual_seed(options.seed)
    sizes = {"ulysses_size": options.ulysses, "ring_size": options.ring, "extra_parallel_sizes": [options.expert_ranks]}
    return mm.init_parallel_state(**sizes, device_type=options.device)


@contextlib.contextmanager
def loading(name: str, remedy: str = "Pass a hub name or a model's folder as --model.") -> Iterator[None]:
    try:
        yield
    except mm.MMError:
        raise
    except Exception as error:  # For a missing or damaged file, the type depends on the file and on the release.
        cause = str(error) if Path(name).exists() else f"There is no such folder, and the hub says: {error}"
        raise mm.InputError(f"Cannot load {name}. {remedy} {cause}") from error


def tokenizer_of(name: str) -> Any:
    with loading(name, "Save the model's own tokenizer beside its weights."):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if not tokenizer.encode("text", add_special_tokens=False):  # With no files, some releases make an empty one.
            raise ValueError("It has none.")
    return tokenizer


def train(
    model: Any,
    batch_at: Callable[[int], dict[str, Any]],
    state: Any,
    options: argparse.Namespace,
    job: dict[str, Any],
    preprocessor: Any = None,
    held_out: list[dict[str, Any]] | None = None,
) -> None:
    """`batch_at(step)` is this replica's batch. It depends on the step alone, so resuming needs no loader state.

    `held_out` has batches of text that no step trains on.
    """
    on_cpu = state.device.type == "cpu"
    model = mm.parallelize_model(
        model.train(),
        param_dtype=None if on_cpu else torch.bfloat16,
        activation_checkpointing=options.recompute,
        skip_flash_attn_recompute=options.recompute,
        reshard_after_forward=not on_cpu,
        expert_parallel=options.expert_ranks > 1,
    )
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], options.lr, fused=on_cpu or None)
    job = job | {"seed": options.seed, "lr": options.lr}
    done = checkpoints.resume(options.checkpoints, model, optimizer, job) if options.checkpoints else 0
    _try_outputs(options, saving=done < options.steps)
    if not options.no_fuse:
        _say(str(mm.fuse_model(model)))
    _say(f"{state.dp_size} data parallel x {options.ulysses} Ulysses x {options.ring} ring, on {state.device.type}")
    if done:
        _say(f"resumed after step {done}")
    if held_out == []:
        _say("no held-out loss: the steps reach all of the data")
    before = _loss_on(model, held_out) if held_out else None
    if held_out:
        _say(f"held-out loss before: {before:.4f}")

    taken: Counter[str] = Counter()
    quiet = True if dist.get_rank() else None
    for step in tqdm(range(done, options.steps), initial=done, total=options.steps, disable=quiet, leave=False):
        began = time.perf_counter()
        torch.manual_seed(options.seed + step * dist.get_world_size() + dist.get_rank())  # For dropout.
        local = mm.shard_batch(batch := batch_at(step))
        with mm.record_routes() as routes:
            loss = model(**local).loss
        loss.backward()
        norm = mm.clip_grad_norm(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()

        sent = sum(route.bytes_sent + route.backward_bytes_sent for route in routes)
        totals = torch.tensor([loss.item() / dist.get_world_size(), local["input_ids"].numel(), sent])
        dist.all_reduce(totals := totals.to(state.device))
        divergence.require_finite(step + 1, {"loss": totals[0].item(), "gradients' norm": norm.item()})
        _report(step + 1, *totals.tolist(), time.perf_counter() - began, options)
        taken.update(f"{x.backend}, {x.kernel_layout}, {x.parallel} ({x.reason})" for x in routes)
        if options.checkpoints and ((step + 1) % options.save_every == 0 or step + 1 == options.steps):
            _check_weights(model, batch, step + 1)
            checkpoints.save(options.checkpoints, step + 1, model, optimizer, job)
    if not options.checkpoints or done >= options.steps:
        _check_weights(model, batch_at(options.steps - 1), max(done, options.steps))
    if held_out:
        divergence.require_finite(options.steps, {"held-out loss": (after := _loss_on(model, held_out))})
        _say(f"held-out loss after: {after:.4f} (before: {before:.4f})")
    for route, calls in taken.most_common():
        _say(f"route: {route}: {calls} calls")
    if options.export:
        export(model, preprocessor, options.export)
        _say(f"exported to {options.export}")


def _try_outputs(options: argparse.Namespace, saving: bool) -> None:
    if options.checkpoints and saving:
        outputs.on_every_rank(lambda: outputs.try_folder(options.checkpoints, "--checkpoints"))
    if options.export:
        outputs.on_first_rank(lambda: outputs.try_folder(outputs.real(options.export).parent, "--export"))
    if options.metrics:
        outputs.on_first_rank(lambda: outputs.append(options.metrics, ""))


def _check_weights(model: Any, batch: dict[str, Any], step: int) -> None:
    """A step's loss is from before its update, so it says nothing of the weights that would be saved."""
    loss = _loss_on(model, [batch])
    divergence.require_finite(step, {"weights' norm": divergence.weight_norm(model), "loss after the update": loss})


@torch.no_grad()
def _loss_on(model: Any, batches: list[dict[str, Any]]) -> float:
    """The mean over all targets of these batches, on all replicas."""
    count = mm.count_targets(batches)
    total = sum(model.eval()(**mm.shard_batch(batch, num_items_in_batch=count)).loss for batch in batches)
    dist.all_reduce(total)
    for module in model.train().modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # With no backward pass, the weights would stay gathered.
    return total.item() / dist.get_world_size()


def _report(step: int, loss: float, tokens: float, sent: float, seconds: float, options: argparse.Namespace) -> None:
    traffic = f"  attention sent {sent / 1e6:.2f} MB" if options.ring * options.ulysses > 1 else ""
    _say(f"step {step:3}/{options.steps}  loss {loss:.4f}  {tokens / seconds:.0f} tokens/s{traffic}")
    if options.metrics:
        line = json.dumps({"step": step, "loss": loss, "tokens": tokens, "seconds": seconds})
        outputs.on_first_rank(lambda: outputs.append(options.metrics, line + "\n"))


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        with tqdm.external_write_mode():
            print(line, flush=True)


def export(model: Any, preprocessor: Any, folder: Path) -> None:
    """Write weights that stock transformers loads. The folder appears only when it is whole."""
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))

    def write() -> None:
        with torch.device("meta"):  # FSDP2 has changed the model's class, and the class's name is saved.
            plain = getattr(transformers, type(model).__name__.removeprefix("FSDP"))(model.config)
        plain.load_state_dict(weights, assign=True)
        plain.tie_weights()
        plain.generation_config = model.generation_config
        target = outputs.real(folder)
        with outputs.writing(folder, "--export"), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            for part in filter(None, (plain, preprocessor)):
                part.save_pretrained(Path(scratch, "model"))
            Path(scratch, "model").replace(target)

    outputs.on_first_rank(write)
