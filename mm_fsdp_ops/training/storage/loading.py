"""Loads a model that no rank could hold."""

import inspect
import os
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.agreement import of_every_rank, raising_together
from mm_fsdp_ops.exactness import guard
from mm_fsdp_ops.patches.transformers import pretrained, saved
from mm_fsdp_ops.training.fsdp import parallelize_model
from mm_fsdp_ops.training.same_start import take_from_rank_zero
from mm_fsdp_ops.training.storage import copies, shards, weight_files
from mm_fsdp_ops.training.storage.lazy import Lazy


def load_model(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.float32,
    model_class: Any = None,
    config: Any = None,
    prepare: Callable[[Any], Any] | None = None,
    revision: str | None = None,
    **options: Any,
) -> Any:
    """Load a stock model on our attention, sharded, with each rank reading only its own rows. Every rank calls this.

    Weights, ties, buffers and dtypes are those of `from_pretrained`. Apply the patch and call
    `init_parallel_state` first. A model that cannot run on our attention gets transformers' default, with a warning.

    Args:
        name_or_folder: A hub name, or a folder with a config and safetensors.
        dtype: The dtype of the stored weights. Keep fp32 for weights that train, and set `param_dtype` for bf16.
        model_class: A model class or an `Auto` class. The default is the class that saved the checkpoint. A head other
            than a language-model head may be newly initialised; every rank then gets rank 0's.
        config: Replaces the checkpoint's config, such as `AutoConfig.from_pretrained(name, num_labels=1)`.
        prepare: Called with the model before it is sharded, to wrap it with PEFT, freeze weights or resize embeddings.
            It may return another model. A weight is read from its file only if `prepare` computes with it. `copy_` and
            `load_state_dict` can overwrite a weight; any other in-place change is refused.
        revision: A branch, tag or commit on the hub.
        **options: Keyword arguments for `parallelize_model`.

    Returns:
        The sharded model, in training mode.

    Raises:
        InputError: On every rank, if the patch or the parallel state is missing, an option is unknown, a file is
            missing or damaged, a weight is missing or has another shape, or the ranks see different copies.
        UnsupportedError: On every rank, if the checkpoint is quantised or has no safetensors, or for any reason that
            `parallelize_model` has.
    """
    state = parallel.current
    if state is None or settings.active is None:
        raise InputError("Call apply_transformers_attention_patch() and init_parallel_state() before load_model().")
    if unknown := options.keys() - list(inspect.signature(parallelize_model).parameters)[1:]:
        raise InputError(
            f"{min(unknown)} is no option of load_model or parallelize_model. Put the model's settings in config=."
        )
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise InputError(f"dtype is {dtype!r}. Pass a floating-point torch dtype, such as torch.float32.")

    def build_lazily() -> tuple[nn.Module, list[str], dict[str, Any]]:
        checkpoint = pretrained.Checkpoint(os.fspath(name_or_folder), revision, config, model_class)
        files = checkpoint.files()
        model = checkpoint.build(model_class, weight_files.read(files), dtype).train()
        configs = {"config": model.config.to_dict()}
        if model.can_generate():
            configs["generation_config"] = model.generation_config.to_dict()
        prepared = None if prepare is None else prepare(model)
        if isinstance(prepared, nn.Module):
            model = prepared
        configs["peft_config"] = {name: each.to_dict() for name, each in getattr(model, "peft_config", {}).items()}
        saved.require_new_weights_saved(model, checkpoint.new_weights)
        return model, files, configs

    model, files, configs = raising_together(build_lazily)
    copies.require_same(os.fspath(name_or_folder), files, configs)
    kinds = [(name, weight.shape, weight.dtype, _comes_from_file(weight)) for name, weight in model.named_parameters()]
    if len(set(of_every_rank(zlib.crc32(repr(kinds).encode())))) > 1:
        raise InputError("The ranks have built different models. Give all of them the same files and arguments.")
    sources = _replace_lazy_weights(model, state)
    check = options.pop("check", True)
    parallelize_model(model, check=False, **options)
    _allocate(model, state.device, options.get("offload_weights", False))
    for name, values in sources.items():
        owner, _, attribute = name.rpartition(".")
        shards.fill(model.get_submodule(owner)._parameters[attribute], values)  # type: ignore[arg-type]
    if check:
        guard.check_if_possible(model)
    return model


def _allocate(model: nn.Module, device: torch.device, offloaded: bool) -> None:
    """Give the meta tensors memory. `to_empty` would clear the buffers too."""

    def allocated(tensor: Tensor) -> Tensor:
        is_shard = isinstance(tensor, DTensor) and not all(placement.is_replicate() for placement in tensor.placements)
        return (
            torch.empty_like(tensor, device="cpu" if offloaded and is_shard else device) if tensor.is_meta else tensor
        )

    model._apply(allocated)
    for weight in model.parameters():
        if weight._backward_hooks:  # `_apply` has swapped the tensor under the hooks. This attaches them again.
            weight._backward_hooks = weight._backward_hooks


def _replace_lazy_weights(model: nn.Module, state: parallel.ParallelState) -> dict[str, Lazy]:
    """Put meta weights in the place of lazy ones, and return those."""
    sources: dict[str, Lazy] = {}
    stand_ins: dict[Any, nn.Parameter] = {}
    for name, weight in model.named_parameters():
        if isinstance(weight, Lazy):
            if weight.source.overwritten is not None:
                take_from_rank_zero(weight.source.overwritten, state)
            sources[name] = weight
            stand_ins[weight] = nn.Parameter(
                torch.empty(weight.shape, dtype=weight.dtype, device="meta"), weight.requires_grad
            )
            stand_ins[weight]._backward_hooks = weight._backward_hooks
    for module in model.modules():
        for name, parameter in module._parameters.items():
            module._parameters[name] = stand_ins.get(parameter, parameter)
        for name, buffer in module._buffers.items():
            if isinstance(buffer, Lazy):
                module._buffers[name] = buffer.read().clone()
    return sources


def _comes_from_file(weight: Tensor) -> bool:
    return isinstance(weight, Lazy) and weight.source.overwritten is None
