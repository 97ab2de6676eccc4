"""Recognises MLPs: those whose activation is SwiGLU, and those that can run in tiles of tokens.

The projections are always called as modules, so LoRA, quantisation and FSDP2 work on them as before.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops import swiglu
from mm_fsdp_ops.ops.swiglu.cases import formula as plain_swiglu
from mm_fsdp_ops.ops.tokenwise.kernel import leave_to_stock, run
from mm_fsdp_ops.patches.fusion.probe import (
    SIDE_EFFECTS,
    agree,
    behaviour,
    has_side_effects,
    is_plain,
    own_class,
    settings_of,
    spread,
    stand_in,
)
from mm_fsdp_ops.patches.fusion.swap import UNITS, Finding, Fused, has_foreign_forward


class _Projection(nn.Module):
    """Stands in for a linear layer. Each output is a random multiple of one input, so it is cheap at any size."""

    def __init__(self, layer: Any, name: str, note: Callable[[str], None]) -> None:
        super().__init__()
        self.in_features, self.out_features, self._name, self._note = layer.in_features, layer.out_features, name, note
        self._sources = torch.randint(self.in_features, (self.out_features,))
        self._scales = torch.randn(self.out_features, dtype=torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ValueError(f"{self._name} takes {self.in_features} features.")
        self._note(self._name)
        return x[..., self._sources] * self._scales


class _Trial:
    """An MLP with stand-ins for its projections."""

    def __init__(self, module: nn.Module, layers: dict[str, Any]) -> None:
        self.calls: list[str] = []
        self.layers = {name: _Projection(layer, name, self.calls.append) for name, layer in layers.items()}
        self.forwards = [stand_in(module, training, self.layers).forward for training in (True, False)]
        candidates = (spread(2, 7, x.in_features, low=-2, high=3) for x in self.layers.values())
        self.x = next((x for x in candidates if behaviour(self.forwards[0], [x])), None)

    def always_gives(self, function: Any) -> bool:
        assert self.x is not None
        return all(agree(behaviour(forward, [self.x]), behaviour(function, [self.x])) for forward in self.forwards)


def _layers(module: nn.Module) -> dict[str, Any] | None:
    """The projections, if there are two or three, and the module has no other weights."""
    layers = {name: x for name, x in module.named_children() if isinstance(getattr(x, "in_features", None), int)}
    layers = {name: x for name, x in layers.items() if isinstance(getattr(x, "out_features", None), int)}
    if len(layers) not in (2, 3) or [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
        return None
    others = (x for name, x in module.named_children() if name not in layers)
    return None if any([*x.parameters(), *x.buffers()] for x in others) else layers


def _trial(module: nn.Module) -> _Trial | Finding | None:
    layers = _layers(module)
    if layers and len(inspect.signature(own_class(module).forward).parameters) > 1:
        trial = _Trial(module, layers)
        if trial.x is not None:
            twins = (stand_in(module, training, trial.layers) for training in (True, False))
            return Finding(SIDE_EFFECTS) if any(has_side_effects(x, [trial.x]) for x in twins) else trial
    is_named_so = type(module).__name__.lower().endswith(("mlp", "feedforward", "ffn"))
    return Finding("it is more than two or three linear layers and an activation") if is_named_so else None


class _Shape(NamedTuple):
    """What a probe's verdict rests on, beside the module's class."""

    settings: dict[str, Any]
    others: dict[str, Any]
    """The class and the settings of each child that is no projection."""

    @classmethod
    def of(cls, module: nn.Module, layers: Any) -> _Shape:
        others = {name: x for name, x in module._modules.items() if name not in layers and x is not None}
        return cls(settings_of(module), {name: (type(x), settings_of(x), _is_watched(x)) for name, x in others.items()})


def _is_watched(module: nn.Module) -> bool:
    """Our own hooks, such as `check_model`'s, work value by value."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    owners = (str(getattr(x, "__module__", "")) for each in hooks for x in each.values())
    return not all(x.startswith("mm_fsdp_ops.") for x in owners) or has_foreign_forward(module)


def examine(module: nn.Module) -> Finding | None:
    """None if the module is nothing like an MLP."""
    if not isinstance(trial := _trial(module), _Trial):
        return trial
    if any(watched for *_, watched in _Shape.of(module, trial.layers).others.values()):
        return Finding("its activation has a hook or a forward of its own")
    for *first, down in itertools.permutations(trial.layers):
        if trial.always_gives(partial(_through, trial.layers.get, first, first, down, plain_swiglu)):
            trial.calls.clear()
            trial.forwards[0](trial.x)
            *order, last = trial.calls  # Dropout in an adapter draws its numbers in this order.
            if sorted(order) == sorted(first) and last == down:
                text = f"{down}(silu({first[0]}) * {first[1]})" if first[1:] else f"{down}(swiglu({first[0]}))"
                return Finding(text, partial(_fused, _Shape.of(module, trial.layers), first, order, down))
    return Finding("on random weights it is not down(silu(gate) * up)")


def _through(layer: Any, first: list[str], order: list[str], down: str, activate: Any, x: Tensor) -> Tensor:
    """`first` names the gate's projection and then the other, or the one that gives both."""
    results = {name: layer(name)(x) for name in order}
    return layer(down)(activate(*(results.pop(name) for name in first)))


def _activate(*parts: Tensor) -> Tensor:
    fits = all(is_plain(x) and (x.dtype, x.shape) == (parts[0].dtype, parts[0].shape) for x in parts)
    y = run(swiglu.OPERATOR, *parts) if fits else None
    return plain_swiglu(*parts) if y is None else y


def _fused(
    shape: _Shape, first: list[str], order: list[str], down: str, module: Any, stock: Any, *args: Any, **kwargs: Any
) -> Any:
    if _Shape.of(module, (*first, down)) != shape:
        leave_to_stock("swiglu", f"a {type(module).__name__} or its activation has changed since fuse_model")
    elif len(args) == 1 and not kwargs:
        return _through(module._modules.get, first, order, down, _activate, *args)
    return stock(*args, **kwargs)


def examine_for_tiles(module: nn.Module, tokens: int, inner: Fused | None) -> Finding | None:
    """`inner` runs each tile, in place of the stock forward."""
    if not isinstance(trial := _trial(module), _Trial):
        return trial
    if not trial.always_gives(lambda x: torch.cat(list(map(trial.forwards[1], x.split(3, -2))), -2)):
        return Finding("on random weights it mixes tokens, or has dropout")
    fused = partial(_in_tiles, tokens, inner, _Shape.of(module, trial.layers), tuple(trial.layers))
    return Finding(f"in tiles of {tokens} tokens", fused, when_compiling=True)


def _in_tiles(
    tokens: int, inner: Fused | None, shape: _Shape, layers: Any, module: Any, stock: Any, *args: Any, **kwargs: Any
) -> Any:
    forward = stock if inner is None or torch.compiler.is_compiling() else partial(inner, module, stock)
    x = args[0] if len(args) == 1 and not kwargs else None
    if not isinstance(x, Tensor) or x.dim() not in (2, 3) or x.shape[:-1].numel() <= tokens:
        return forward(*args, **kwargs)
    if not _can_be_tiled(module, shape, layers):
        return forward(x)
    # Rows stay whole, since PEFT may choose an adapter for each.
    tiles = x.split(max(tokens // x.shape[:-2].numel(), 1), -2)
    if not torch.compiler.is_compiling():
        forward = partial(_with_same_weights, forward, module, list(module.parameters()))
    one = partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
    return torch.cat([one(tile) for tile in tiles], -2)


def _with_same_weights(forward: Any, module: nn.Module, weights: list[nn.Parameter], tile: Tensor) -> Any:
    if list(map(id, module.parameters())) != list(map(id, weights)):
        raise UnsupportedError(
            "An MLP has other weights in the backward pass, as after functional_call. Leave mlp_tile_tokens out."
        )
    return forward(tile)


@torch.compiler.disable
def _can_be_tiled(module: nn.Module, shape: _Shape, layers: tuple[str, ...]) -> bool:
    if obstacle := next(_obstacles(module, shape, layers), None):
        leave_to_stock("mlp_tile_tokens", obstacle)
    return obstacle is None


def _obstacles(module: Any, shape: _Shape, layers: tuple[str, ...]) -> Iterator[str]:
    """PEFT and sharding may come after `fuse_model`, so this is asked at each call."""
    if _Shape.of(module, layers) != shape:
        yield f"a {type(module).__name__} or its activation has changed since fuse_model"
    for part in (x for name in layers for x in module._modules[name].modules()):
        if isinstance(part, UNITS):
            yield (
                "a projection or its adapter is gathered on its own, and ranks may differ in their number of tiles "
                "(load the model in fp32, or pass autocast_adapter_dtype=False to PEFT)"
            )
        if _is_watched(part):
            yield "a projection has a hook or a forward of its own"
    for layer in (module._modules[name] for name in layers):
        variants = {type(x).__name__ for x in getattr(layer, "lora_variant", {}).values()}
        is_lora = type(layer).__module__ == "peft.tuners.lora.layer" and variants <= {"DoraLinearVariant"}
        if type(layer.get_base_layer() if is_lora else layer).forward is not nn.Linear.forward:
            yield f"a {type(layer).__name__} is neither a linear layer nor LoRA on one, and may mix tokens"
