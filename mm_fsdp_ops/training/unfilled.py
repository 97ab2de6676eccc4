"""Keeps a model that was sharded on the meta device from running before every tensor has been given values.

`to_empty` leaves whatever was in memory, and no checkpoint holds a rotary table. So what leaves the meta device is
filled with a value that no model has, and the first forward pass looks for it.
"""

from __future__ import annotations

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
    if not any(x.is_meta for x in _tensors(model).values()):
        return
    for module in model.modules():
        vars(module)["_apply"] = functools.partial(_apply_marking, module)

    @torch.compiler.disable
    def check(*_: Any) -> None:
        on_every_rank(lambda: _require_filled(model), 0)
        hook.remove()
        for module in model.modules():
            vars(module).pop("_apply", None)

    hook = model.register_forward_pre_hook(check, prepend=True)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def _local(x: Tensor) -> Tensor:
    return x._local_tensor if isinstance(x, DTensor) else x


def _mark_of(dtype: torch.dtype) -> float | None:
    if dtype.is_floating_point:
        return torch.nan
    return torch.iinfo(dtype).min if dtype in (torch.int32, torch.int64) else None


def _apply_marking(module: nn.Module, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    marking = convert if getattr(convert, "func", None) is _marked else functools.partial(_marked, convert)
    return type(module)._apply(module, marking, *args, **kwargs)


def _marked(convert: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    y = convert(x)
    if x.is_meta and not y.is_meta and (mark := _mark_of(y.dtype)) is not None:
        _local(y).detach().fill_(mark)
    return y


def _require_filled(model: nn.Module) -> tuple[None, list[int]]:
    def is_unfilled(x: Tensor) -> bool:
        mark = _mark_of(x.dtype)
        return x.is_meta or (mark is not None and bool((x.isnan() if x.is_floating_point() else x == mark).any()))

    if names := [name for name, x in _tensors(model).items() if is_unfilled(_local(x).detach())]:
        raise InputError(
            f"The model came from the meta device, and {len(names)} of its tensors have no values or hold NaN, such as "
            f"{names[0]}. No checkpoint has buffers like rotary tables. Use load_model, which fills everything."
        )
    return None, []
