"""A tensor that stands for a head's logits, and computes them only if something needs them whole.

It follows what models do between the head and the loss: casts, arithmetic with numbers or with a value for each word,
reshaping, and choosing tokens or the first words. `cross_entropy` then runs in tiles. Any other use computes the logits
by the very calls that the model made, so the result is right whatever the model does.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops.first_order import first_order_only
from mm_fsdp_ops.ops.loss import tiles
from mm_fsdp_ops.ops.loss.formula import Combine, Formula
from mm_fsdp_ops.ops.tokenwise.kernel import leave_to_stock

_FACTS = "shape size dim ndim numel len dtype device layout is_floating_point is_cuda is_meta requires_grad _base"
_FACTS += " grad_fn output_nr hash is_cpu is_npu"
_POINTWISE = "add radd sub rsub mul rmul div truediv neg tanh sigmoid clamp to float half bfloat16"
_RESHAPES = "view reshape flatten squeeze unsqueeze contiguous clone detach"
FACTS, POINTWISE, RESHAPES = (frozenset(names.split()) for names in (_FACTS, _POINTWISE, _RESHAPES))
_REMEDY = "Leave 'loss' out of fuse_model's ops."
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)


class LogitsTape:
    """The deferred tensors of one forward pass. They may be views of each other, so they are computed together."""

    def __init__(self) -> None:
        self.tensors: list[weakref.ref[DeferredLogits]] = []
        self.has_loss = self.was_edited = self.is_over = False
        self._is_training = torch.is_grad_enabled()
        self._versions: list[tuple[Tensor, int]] = []

    def may_defer(self) -> bool:
        """Not inside an autograd function, which gives its result another gradient. It turns forward-mode AD off."""
        return not self.is_over and (torch._C._is_fwd_grad_enabled() or not self._is_training)

    def watch(self, operands: Any) -> None:
        real = (x for x in tree_leaves(operands) if isinstance(x, Tensor) and not isinstance(x, DeferredLogits))
        self._versions += [(x, x._version) for x in real if not x.is_inference()]

    def require_unchanged(self) -> None:
        """The logits are computed late, from tensors that must still hold what they held."""
        if any(x._version != version for x, version in self._versions):
            raise UnsupportedError(f"The head's input or weight was changed in place before the loss. {_REMEDY}")

    def compute(self, cause: str) -> None:
        if self.is_over:  # The weights may have been freed or trained since.
            raise UnsupportedError(f"The logits were kept past the model's forward, but never computed. {_REMEDY}")
        self.require_unchanged()
        if self.tensors:
            leave_to_stock("loss", f"the model's forward calls {cause} on the logits, and so needs them whole")
        while self.tensors:
            if (x := self.tensors.pop(0)()) is not None:
                x.computed, x.replay = x.replay(), None


class DeferredLogits(Tensor):
    formula: Formula
    """Its result may be in a narrower dtype than this tensor's."""
    tape: LogitsTape
    replay: Any
    computed: Tensor | None

    @classmethod
    def of_linear(cls, x: Tensor, weight: Tensor, bias: Tensor | None, tape: LogitsTape) -> DeferredLogits:
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(x.device.type)
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        return _defer(Formula((x,), (weight,), (bias,)), x.dtype, tape, functional.linear, (x, weight, bias), {})

    def whole(self, cause: str) -> Tensor:
        if self.computed is None:
            self.tape.compute(cause)
        assert self.computed is not None
        return self.computed

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(getattr(kind, "acts_before_deferred_logits", False) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        name = func.__name__
        if name == "__get__":  # An attribute of torch's own, or a property that a vendor has added.
            name = getattr(func.__self__, "fget", func.__self__).__name__
        name = name.strip("_") if name.endswith("__") else name
        deferred = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]
        tape = deferred[0].tape
        if all(x.computed is None and x.tape is tape for x in deferred):
            with torch._C.DisableTorchFunctionSubclass():
                if name in FACTS:
                    return func(*args, **kwargs)
                if tape.may_defer() and (result := _follow(func, name, args, kwargs, tape)) is not None:
                    return result
        if tape.has_loss and name in ("register_hook", "retain_grad"):
            raise UnsupportedError(f"{name} on the logits would miss a fused loss. {_REMEDY}")
        cause = "a variant of cross_entropy" if func is functional.cross_entropy else name
        args, kwargs = tree_map_only(cls, lambda x: x.whole(cause), (args, kwargs))
        tape.was_edited |= name == "setitem" or name.endswith("_") or func.__name__.startswith("__i")
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise UnsupportedError(f"Compiled code calls {func} on the logits. {_REMEDY}")


class _Linked(torch.autograd.Function):
    """Ties the stand-in to the graph. Only another library's autograd function sends a gradient this way."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, dtype: torch.dtype, tape: LogitsTape, *tensors: Any) -> Tensor:
        ctx.formula, ctx.tape = formula, tape
        return Tensor._make_wrapper_subclass(DeferredLogits, formula.shape, dtype=dtype, device=tensors[0].device)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dlogits: Tensor) -> Any:
        if ctx.tape.was_edited:
            raise UnsupportedError(f"The logits were changed in place. {_REMEDY}")
        ctx.tape.require_unchanged()
        formula, needed = ctx.formula.detached(), ctx.needs_input_grad[3:]
        leaves = [x.requires_grad_() for x, need in zip(formula.tensors, needed, strict=True) if need]
        with torch.enable_grad():
            grads = iter(torch.autograd.grad(formula.logits().to(dlogits.dtype), leaves, dlogits))
        return None, None, None, *(next(grads) if need else None for need in needed)


def _defer(formula: Formula, dtype: torch.dtype, tape: LogitsTape, func: Any, args: Any, kwargs: Any) -> DeferredLogits:
    """`func(*args, **kwargs)` is the model's own call."""
    recording = torch.is_grad_enabled()
    formula = formula if recording else formula.detached()
    tape.watch((args, kwargs))

    def replay() -> Tensor:
        with torch.set_grad_enabled(recording), torch.autocast(formula.inputs[0].device.type, enabled=False):
            real_args, real_kwargs = tree_map_only(DeferredLogits, lambda x: x.computed, (args, kwargs))
            return func(*real_args, **real_kwargs)

    with torch._C.DisableTorchFunctionSubclass():
        result = _Linked.apply(formula, dtype, tape, *formula.tensors)
        result.formula, result.tape, result.replay, result.computed = formula, tape, replay, None
    tape.tensors.append(weakref.ref(result))
    return result


def _follow(func: Any, name: str, args: Any, kwargs: dict[str, Any], tape: LogitsTape) -> Any:
    """The result of a call, or None if it needs the logits whole."""
    if func is functional.cross_entropy:
        return _cross_entropy(**_CROSS_ENTROPY.bind(*args, **kwargs).arguments)
    if any(isinstance(x, Tensor) for x in kwargs.values()):
        return None
    x, found = args[0], None
    if name in POINTWISE:
        found = _pointwise(func, args, kwargs)
    elif not isinstance(x, DeferredLogits):
        return None
    elif name in RESHAPES:
        found = _reshaped(x, func(torch.empty(x.shape, dtype=x.dtype, device="meta"), *args[1:], **kwargs), name)
    elif name == "getitem":
        found = _indexed(x, args[1] if isinstance(args[1], tuple) else (args[1],))
    elif name == "register_hook" and str(getattr(args[1], "__module__", "")).startswith("torch.distributed.fsdp"):
        # It has to run before the rest of the head's unit, and reads no gradient.
        return [each.register_hook(args[1]) for each in x.formula.inputs if each.requires_grad]
    return None if found is None else _defer(*found, tape, func, args, kwargs)


def _cross_entropy(
    input: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **others: Any
) -> Tensor | None:
    if not isinstance(input, DeferredLogits) or target.shape != input.shape[:1] or target.dtype != torch.int64:
        return None
    if input.dim() != 2 or others.pop("label_smoothing", 0) or any(x is not None for x in others.values()):
        return None
    if reduction not in ("none", "sum", "mean"):
        return None
    input.tape.require_unchanged()
    input.tape.has_loss |= torch.is_grad_enabled()
    return tiles.cross_entropy(input.formula, target, ignore_index, reduction)


Found = tuple[Formula, torch.dtype] | None


def _reshaped(x: DeferredLogits, result: Tensor, name: str) -> Found:
    if result.shape[-1:] != x.shape[-1:] or result.dtype != x.dtype:
        return None
    formula = x.formula.detached() if name == "detach" else x.formula
    return formula.for_tokens(lambda each: each.reshape(*result.shape[:-1], each.shape[-1])), x.dtype


def _indexed(x: DeferredLogits, index: tuple[Any, ...]) -> Found:
    if not all(isinstance(item, (int, slice, Tensor)) or item is None or item is ... for item in index):
        return None
    masks = (item.dim() - 1 for item in index if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8))
    used = sum(item is not None and item is not ... for item in index) + sum(masks)
    words = slice(None)
    if used == x.dim() or any(item is ... for item in index[:-1]):
        if not isinstance(words := index[-1], slice):
            return None
        index = (*index[:-1], slice(None))
    return x.formula.for_tokens(lambda each: each[index]).for_words(words), x.dtype


def _pointwise(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Found:
    first = next(x for x in args if isinstance(x, DeferredLogits))
    formula, operands = Formula((), (), ()), list[Callable[..., Any]]()
    for x in args:
        if isinstance(x, DeferredLogits) and x.shape == first.shape:
            operands.append(partial(_part, x.formula.combine, x.dtype, len(formula.inputs), len(formula.vectors)))
            formula = formula.joined(x.formula)
        elif not isinstance(x, Tensor) or not (x.dim() or x.requires_grad):
            operands.append(partial(_constant, x))
        elif _has_a_value_for_each_word(x, first) and func.__name__ != "to":
            operands.append(partial(_vector, len(formula.vectors)))
            formula = formula.joined(Formula((), (), (), (x.flatten(),)))
        else:
            return None

    def combine(products: Sequence[Tensor], vectors: Sequence[Tensor]) -> Tensor:
        return func(*(operand(products, vectors) for operand in operands), **kwargs)

    with torch.no_grad():
        sample = combine([x.new_empty(0, first.shape[-1]) for x in formula.inputs], formula.vectors)
    if sample.device != first.device or not sample.is_floating_point():
        return None
    is_cast = args[0] is first and func.__name__ in ("to", "float")
    if is_cast and sample.dtype in (first.dtype, torch.float32) and first.dtype != torch.float64:
        return first.formula, sample.dtype  # The values stay, and the tiles are widened anyway.
    return formula._replace(combine=combine), sample.dtype


def _has_a_value_for_each_word(x: Tensor, logits: Tensor) -> bool:
    is_real = not isinstance(x, DeferredLogits)
    return is_real and 0 < x.dim() <= logits.dim() and x.numel() == x.shape[-1] == logits.shape[-1]


# The operands of a pointwise call. Each takes a tile's products and vectors last.
def _part(combine: Combine, dtype: torch.dtype, product: int, vector: int, products: Any, vectors: Any) -> Tensor:
    return combine(products[product:], vectors[vector:]).to(dtype)


def _vector(place: int, products: Any, vectors: Any) -> Tensor:
    return vectors[place][None]


def _constant(x: Any, products: Any, vectors: Any) -> Any:
    return x
