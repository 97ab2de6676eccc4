"""A `PackingSampler` in transformers' `Trainer`: its data loader, and the guard on resuming."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.core.patching import locate
from mm_fsdp_ops.sequence.corpus import LOSS_MASKS
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.sampler import PackingSampler
from mm_fsdp_ops.sequence.sampler_state import FORMAT, settings_of

ORDER_FILE = "packing.json"
_LOADER_SETTINGS = "num_workers pin_memory worker_init_fn prefetch_factor persistent_workers multiprocessing_context"


def check_sampler(trainer: Any, sampler: PackingSampler) -> None:
    """Raise unless this sampler can supply the trainer's batches. Nothing is changed."""
    if not isinstance(sampler, PackingSampler):
        raise InputError(f"sampler is a {type(sampler).__name__}. Pass a PackingSampler.")
    for name in "_save_rng_state", "_load_optimizer_and_scheduler":
        locate(f"transformers:Trainer.{name}")
    sampler._corpus.require_length_of(trainer.train_dataset)
    if obstacle := next(_obstacles(trainer), None):
        raise UnsupportedError(f"parallelize_trainer cannot serve a sampler with {obstacle}")


def _obstacles(trainer: Any) -> Iterator[str]:
    args = trainer.args
    if getattr(args, "group_by_length", False) or getattr(args, "train_sampling_strategy", "random") != "random":
        yield "group_by_length or a train_sampling_strategy, since the sampler decides the order. Leave them out."
    reads_masks = any(parent.__module__.startswith("trl.") for parent in type(trainer).__mro__)
    sample = {} if reads_masks else trainer.train_dataset[0]
    for name in LOSS_MASKS:
        if name not in sample:
            continue
        if args.remove_unused_columns or not _respects_mask(trainer.data_collator([sample]), sample[name]):
            yield (
                f"a column {name}, which the Trainer would remove or its collator ignores. Set "
                "remove_unused_columns=False and collate with pack_samples, or remove the column."
            )


def _respects_mask(batch: Any, mask: Any) -> bool:
    return "labels" not in batch or bool((batch["labels"] != IGNORED).sum() <= torch.as_tensor(mask).sum())


class _PackLoader(DataLoader):
    """accelerate does not wrap it, since the sampler already yields only this replica's packs."""

    batch_sampler: Any

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.set_epoch(epoch)


class _Collator:
    """The trainer's own collator. For an empty pack it collates the sample `stand_in`, and takes its labels away."""

    def __init__(self, collate: Callable[[list[Any]], Any], dataset: Any, stand_in: int) -> None:
        self._collate, self._dataset, self._stand_in = collate, dataset, stand_in

    def __call__(self, samples: list[Any]) -> Any:
        batch = self._collate(samples or [self._dataset[self._stand_in]])
        if len(batch["input_ids"]) > 1:
            warn_once(
                "The collator pads a pack's documents into rows, which can take far more than max_tokens. Use "
                "pack_samples, DataCollatorWithFlattening, or padding_free=True in TRL."
            )
        for name in "labels", "shift_labels":
            if name in batch and not samples:
                batch[name] = torch.full_like(batch[name], IGNORED)
        return batch


def loader_of(stock: DataLoader, sampler: PackingSampler) -> DataLoader:
    """The trainer's own loader, with the sampler's packs for batches."""
    corpus = sampler._corpus
    corpus.require_length_of(stock.dataset)
    dataset = sampler.truncate(stock.dataset) if corpus.needs_truncation() else stock.dataset
    kept = corpus.kept()
    first_with_tokens = int(kept[(corpus.lengths[kept] > 0).argmax()])
    collate = _Collator(stock.collate_fn, dataset, stand_in=first_with_tokens)
    settings = {name: getattr(stock, name) for name in _LOADER_SETTINGS.split()}
    return _PackLoader(dataset, batch_sampler=sampler, collate_fn=collate, **settings)


def save_order(folder: str, sampler: PackingSampler, args: Any) -> None:
    Path(folder, ORDER_FILE).write_text(json.dumps(_order(sampler, args), indent=2), encoding="utf-8")


def require_same_order(folder: str, sampler: PackingSampler | None, args: Any) -> None:
    """The trainer finds its place from its step alone, which is right only if the batches are the same as before."""
    path = Path(folder, ORDER_FILE)
    saved = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    now = {} if sampler is None else _order(sampler, args)
    if saved == now:
        return
    if saved and now:
        name = next(name for name in now | saved if saved.get(name) != now.get(name))
        cause = "other lengths" if name == "lengths" else f"{name}={saved.get(name)!r}, not {now.get(name)!r}"
    else:
        cause = "a sampler" if saved else f"no sampler, or its {ORDER_FILE} is on another node"
    raise InputError(
        f"{folder} was saved with {cause}, so resuming would repeat some documents and skip others. Resume as the run "
        "was started, or set ignore_data_skip=True to begin the epoch anew."
    )


def epoch_of(folder: str, sampler: PackingSampler, args: Any) -> int:
    """The epoch in which the trainer resumes from this checkpoint."""
    step = json.loads(Path(folder, "trainer_state.json").read_text(encoding="utf-8"))["global_step"]
    return step // math.ceil(len(sampler) / args.gradient_accumulation_steps)


def _order(sampler: PackingSampler, args: Any) -> dict[str, Any]:
    """All that decides which documents a step has."""
    settings = {"format": FORMAT, **settings_of(sampler._corpus, sampler._seed)}
    return settings | {"dp_size": sampler._dp_size, "gradient_accumulation_steps": args.gradient_accumulation_steps}
