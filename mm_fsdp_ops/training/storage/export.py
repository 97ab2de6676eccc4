"""Writes a sharded model in the form that stock transformers, or PEFT, loads."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.patches.transformers import saved
from mm_fsdp_ops.training.storage import background, shards, weight_files
from mm_fsdp_ops.training.storage.folders import Ranks, sync, written_whole


@torch.no_grad()
def export_model(
    model: nn.Module, folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None, processor: Any = None
) -> None:
    """Write safetensors that stock `from_pretrained` loads, a few rows at a time. Every rank calls this.

    For a PEFT model it writes the adapters, which `PeftModel.from_pretrained` loads. Rank 0 does the writing, and the
    folder appears only when it is whole.

    Args:
        model: A transformers or PEFT model, sharded or not.
        folder: A new or an empty one.
        dtype: Casts the weights, but for those that the model keeps in fp32. The default is the dtype that they have.
        processor: A tokenizer or a processor, to save beside them.

    Raises:
        InputError: On every rank, if the folder holds anything or cannot be written. Nothing of the export is left.
        UnsupportedError: If the model is from neither library, or has weights that `from_pretrained` would not load.
    """
    background.join()
    folder, ranks = Path(folder), Ranks.of_job()
    if dtype is not None and dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise InputError(f"dtype is {dtype!r}. Pass None, torch.float32, torch.bfloat16 or torch.float16.")
    shards.reshard(model)
    owner = saved.owner_of(model)
    ranks.first(lambda: _require_free(folder))
    weights: Any = get_model_state_dict(owner)
    parts = saved.parts_of(owner, {name: shards.whole(x) for name, x in weights.items()}, dtype)
    with written_whole(folder, ranks, ".mm-partial") as scratch:  # A user may have a folder that ends in .partial.
        for part in parts:
            ranks.first(partial(part.describe, scratch / part.folder))
            _write_weights(scratch / part.folder, part.stem, part.weights, part.may_split, ranks)
        if processor is not None:
            ranks.first(lambda: processor.save_pretrained(scratch) and None)


def _require_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder, and an export replaces nothing. Choose a new one.")
    if os.path.ismount(os.path.realpath(folder)):
        raise InputError(f"{folder} is a mount point, which cannot be renamed. Choose a new folder inside it.")


def _write_weights(folder: Path, stem: str, weights: Mapping[str, Tensor], may_split: bool, ranks: Ranks) -> None:
    files = weight_files.into_files(weights) if may_split else [dict(weights)]
    places: dict[str, str] = {}
    for number, tensors in enumerate(files, 1):
        name = f"{stem}-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else f"{stem}.safetensors"
        places |= dict.fromkeys(tensors, name)
        for block in weight_files.contents(tensors):  # All ranks gather each block.
            ranks.first(partial(_append, folder / name, block))
        ranks.first(partial(sync, folder / name))  # All files at once could outlast a collective's timeout.
    if len(files) > 1:
        index = json.dumps({"metadata": {"total_size": sum(x.nbytes for x in weights.values())}, "weight_map": places})
        ranks.first(lambda: (folder / f"{stem}.safetensors.index.json").write_text(index, encoding="utf-8"))


def _append(path: Path, block: memoryview) -> None:
    with path.open("ab") as file:
        file.write(block)
