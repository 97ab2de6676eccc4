"""Keeps a model that was sharded on the meta device from running before every tensor has been given values.

`to_empty` leaves whatever was in memory, and no checkpoint holds a rotary table. So what leaves the meta device is
filled with a value that no model has, and the first forward pass looks for it.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.distributed.agreement import on_every_rank


def guard(model: nn.Module) -> None:
    """Call this on the sharded model."""
    if not any(tensor.is_meta for tensor in _tensors(model).values()):
        return
    for module in model.modules():
        vars(module)["_apply"] = functools.partial(_apply_marking, module)

    @torch.compiler.disable
    def check(*_: Any) -> None:
        on_every_rank(lambda: _require_filled(model))
        hook.remove()
        for module in model.modules():
            vars(module).pop("_apply", None)

    hook = model.register_forward_pre_hook(check, prepend=True)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def _local(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def _mark_of(dtype: torch.dtype) -> float | None:
    if dtype.is_floating_point:
        return torch.nan
    return torch.iinfo(dtype).min if dtype in (torch.int32, torch.int64) else None


def _apply_marking(module: nn.Module, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    if getattr(convert, "func", None) is not _convert_and_mark:  # A parent module may have wrapped it already.
        convert = functools.partial(_convert_and_mark, convert)
    return type(module)._apply(module, convert, *args, **kwargs)


def _convert_and_mark(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    converted = convert(tensor)
    mark = _mark_of(converted.dtype)
    if tensor.is_meta and not converted.is_meta and mark is not None:
        _local(converted).fill_(mark)
    return converted


def _is_unfilled(tensor: Tensor) -> bool:
    mark = _mark_of(tensor.dtype)
    if tensor.is_meta or mark is None:
        return tensor.is_meta
    return bool((tensor.isnan() if tensor.is_floating_point() else tensor == mark).any())


def _require_filled(model: nn.Module) -> None:
    names = [name for name, tensor in _tensors(model).items() if _is_unfilled(_local(tensor))]
    if names:
        raise InputError(
            f"The model came from the meta device, and {len(names)} of its tensors have no values or hold NaN, such as "
            f"{names[0]}. No checkpoint has buffers like rotary tables. Use load_model, which fills everything."
        )
