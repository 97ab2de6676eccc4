"""A sharded model's weights, whole and under the names that they have in a checkpoint."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.tensor import DTensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed import fsdp_state
from mm_fsdp_ops.patches.transformers import saved
from mm_fsdp_ops.training.storage import merging
from mm_fsdp_ops.training.storage.gathering import Gatherer


def named_weights(
    model: nn.Module, *, dtype: torch.dtype | None = None, merge_adapters: bool = True
) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight whole, on the device, under its name in the checkpoint. Every rank iterates this to its end.

    Use it to send weights to a rollout engine. The ranks gather about one layer at a time. The model is not changed.

    Args:
        model: A transformers or PEFT model, sharded or not.
        dtype: Casts the weights, except those that `from_pretrained` keeps in fp32. The default keeps their dtypes,
            but a weight with a merged adapter is fp32.
        merge_adapters: Yield the base model's weights with the active adapters merged. False yields the active
            adapter's own weights, as in its file.

    Returns:
        An iterator of `(name, tensor)`. Each tensor is a copy, and a tied weight comes once.

    Raises:
        InputError: If `dtype` is wrong, a weight is on the meta device, a merged layer is not finite, or
            `merge_adapters=False` finds several active adapters.
        UnsupportedError: If the model is from neither library, has weights that `from_pretrained` would not load, or
            has an adapter that cannot be merged exactly. A merge may fail during the iteration, on every rank.
    """
    _, parts, gatherer = lazy_parts(model, dtype, merge_adapters)
    parts = [part for part in parts if part.is_active]
    if len(parts) != 1:
        raise InputError(f"{len(parts)} adapters are active. Choose one with set_adapter, or pass merge_adapters=True.")
    return _one_at_a_time(gatherer, parts[0].weights)


def _one_at_a_time(gatherer: Gatherer, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for batch in gatherer.batches(tensors):
        for name in list(batch):
            yield name, _in_own_memory(batch.pop(name))


def _in_own_memory(tensor: Tensor) -> Tensor:
    """A caller that kept a view would keep its whole batch."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@torch.inference_mode(False)  # In that mode torch would hand a lazy tensor a cast as if it were a view.
def lazy_parts(
    model: nn.Module, dtype: torch.dtype | None, merge_adapters: bool
) -> tuple[Any, list[saved.Part], Gatherer]:
    """The transformers or PEFT model, its parts with lazy weights in the order of the layers, and their gatherer."""
    if dtype is not None and dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise InputError(f"dtype is {dtype!r}. Pass None, torch.float32, torch.bfloat16 or torch.float16.")
    fsdp_state.reshard(model)
    owner = saved.owner_of(model)
    gatherer = Gatherer(_device_of(owner))
    merged = merge_adapters and saved.has_adapters(owner)
    if merged:
        merging.require_mergeable(owner)
        weights = merging.merged_weights(saved.host_of(owner), gatherer)
    else:
        # A state dict hides which weights are tied, and which are parameters.
        named = owner.named_parameters(remove_duplicate=False)
        parameters = {saved.without_wrappers(name): weight for name, weight in named}
        state: Any = get_model_state_dict(owner)
        weights = {name: gatherer.lazy(parameters.get(name, tensor)) for name, tensor in state.items()}
    parts = saved.parts_of(owner, weights, dtype, merged)
    return owner, [part._replace(weights=_in_layer_order(part.weights)) for part in parts], gatherer


def _device_of(model: nn.Module) -> torch.device:
    if unfilled := next((name for name, weight in model.named_parameters() if weight.is_meta), None):
        raise InputError(f"{unfilled} is on the meta device, and has no values. Load the model with load_model.")
    for weight in model.parameters():
        if isinstance(weight, DTensor):  # Its shard may be offloaded.
            # With its index, since another thread may take the weights, and would have another current device.
            return torch.empty(0, device=weight.device_mesh.device_type).device
    return next(model.parameters()).device


def _in_layer_order(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Weights that are cut from the same rows, such as one expert's, then come in the same batch."""

    def with_padded_numbers(name: str) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(9), name)

    return {name: weights[name] for name in sorted(weights, key=with_padded_numbers)}
