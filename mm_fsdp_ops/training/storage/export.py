"""Writes a sharded model in the form that stock transformers, or PEFT, loads."""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.patches.transformers import saved
from mm_fsdp_ops.training.storage import background, source_folder, weight_files
from mm_fsdp_ops.training.storage.folders import on_first_rank, sync, written_whole
from mm_fsdp_ops.training.storage.gathering import Gatherer
from mm_fsdp_ops.training.storage.whole_weights import lazy_parts


@torch.no_grad()
def export_model(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    processor: Any = None,
    merge_adapters: bool = False,
) -> None:
    """Write what `named_weights` yields as a folder that stock `from_pretrained` loads. Every rank calls this.

    For a PEFT model it writes the adapters, which `PeftModel.from_pretrained` loads. Rank 0 does the writing, and the
    folder appears only when it is whole. Weights that transformers did not load are copied from the model's source.

    Args:
        model: A transformers or PEFT model, sharded or not.
        folder: A folder that is empty or does not exist yet.
        dtype: Casts the weights, except those that `from_pretrained` keeps in fp32. The default keeps their dtypes.
        processor: A tokenizer or a processor to save too. The default is copied from where the model was loaded.
        merge_adapters: Write the full model with the active adapters merged, in place of the adapters.

    Raises:
        InputError: On every rank, if a weight is not finite, or the folder holds anything or cannot be written. Nothing
            of the export is left.
        UnsupportedError: If the model is from neither library, has weights that `from_pretrained` would not load, or
            has an adapter that cannot be merged exactly.
    """
    background.join()  # The folder may lie inside the checkpoint that is being written, and would take its name.
    folder = Path(folder)
    on_first_rank(lambda: _require_free(folder))
    owner, parts, gatherer = lazy_parts(model, dtype, merge_adapters)
    host = saved.host_of(owner)
    with written_whole(folder, suffix=".mm-partial") as scratch:  # A user may have a folder that ends in .partial.
        source = on_first_rank(lambda: source_folder.find(host))
        for part in parts:
            on_first_rank(partial(part.describe, scratch / part.folder))
            unloaded = _unloaded_weights(source, host, part) if source and part.is_model else {}
            _write_weights(scratch / part.folder, part, unloaded, gatherer)
        on_first_rank(lambda: _write_other_files(scratch, owner, processor, source))


def _require_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder, and an export replaces nothing. Choose a new one.")
    if os.path.ismount(os.path.realpath(folder)):
        raise InputError(f"{folder} is a mount point, which cannot be renamed. Choose a new folder inside it.")


def _unloaded_weights(source: Path, host: Any, part: saved.Part) -> dict[str, Tensor]:
    """The weights to copy from the source. Only rank 0 is sure to see it, so the others get meta tensors."""
    found: dict[str, Tensor] = {}

    def look() -> dict[str, tuple[torch.Size, torch.dtype]]:
        found.update(source_folder.unloaded_weights(source, host, part))
        return {name: (tensor.shape, tensor.dtype) for name, tensor in found.items()}

    kinds = on_first_rank(look)
    return found or {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in kinds.items()}


def _write_other_files(folder: Path, owner: Any, processor: Any, source: Path | None) -> None:
    saved.save_generation_config(owner, folder)
    if processor is not None:
        processor.save_pretrained(folder)
    if source is not None:
        source_folder.copy_processor_files(source, folder)


def _write_weights(folder: Path, part: saved.Part, unloaded: dict[str, Tensor], gatherer: Gatherer) -> None:
    weights = part.weights | unloaded
    files = weight_files.split_into_files(weights, may_split=part.is_model)
    stem = "model" if part.is_model else "adapter_model"
    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(files, 1):
        name = f"{stem}-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else f"{stem}.safetensors"
        weight_map |= dict.fromkeys(tensors, name)
        _write_file(folder / name, tensors, unloaded, gatherer)
    if len(files) > 1:
        size = sum(tensor.nbytes for tensor in weights.values())
        index = json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map})
        on_first_rank(lambda: (folder / f"{stem}.safetensors.index.json").write_text(index, encoding="utf-8"))


def _write_file(path: Path, tensors: Mapping[str, Tensor], unloaded: Mapping[str, Tensor], gatherer: Gatherer) -> None:
    def write(batch: Mapping[str, Tensor]) -> None:
        values = {name: unloaded.get(name, tensor) for name, tensor in batch.items()}
        for name, data in zip(batch, weight_files.contents(values), strict=False):
            if name not in unloaded and not _is_finite(data, batch[name].dtype):
                _require_infinite_buffer(name, batch[name], tensors[name], gatherer)
            _append(path, data)

    on_first_rank(lambda: _append(path, weight_files.header(tensors)))
    # An unloaded weight only keeps its place in the order, since rank 0 reads it from the source.
    to_gather = {name: torch.empty(0) if name in unloaded else tensor for name, tensor in tensors.items()}
    for batch in gatherer.batches(to_gather):
        on_first_rank(partial(write, batch))  # The others wait here for the disk, and not in a device's collective.
    on_first_rank(partial(sync, path))  # All files at once could outlast a collective's timeout.


def _is_finite(data: memoryview, dtype: torch.dtype) -> bool:
    """Checked on the host, where the minimum and the maximum are sure to show a NaN, and need no extra memory."""
    if not dtype.is_floating_point or not data.nbytes:
        return True
    extremes = torch.stack(torch.frombuffer(data, dtype=dtype).aminmax())
    return bool(extremes.float().square().isfinite().all())  # A weight too large to square overflows in any pass.


def _require_infinite_buffer(name: str, values: Tensor, lazy: Tensor, gatherer: Gatherer) -> None:
    """A buffer may be infinite on purpose, as a mask or as a limit that is switched off."""
    sources = [gatherer.weights[rows.weight] for rows in gatherer.rows_needed(lazy)]
    is_buffer = bool(sources) and not any(isinstance(source, nn.Parameter) for source in sources)
    if not is_buffer or values.isnan().any():
        remedy = "Resume from a checkpoint before training diverged"
        if values.dtype == torch.float16:
            remedy += ", or if the weight is too large for float16, pass dtype=torch.bfloat16"
        raise InputError(f"{name} is not finite in {values.dtype}, or nearly so. Nothing was exported. {remedy}.")


def _append(path: Path, block: memoryview) -> None:
    with path.open("ab") as file:
        file.write(block)
