"""Tries a module's code on random weights and inputs, without touching the module."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from mm_fsdp_ops.core.devices import same_device
from mm_fsdp_ops.core.patching import names_used_by
from mm_fsdp_ops.ops.tokenwise.kernel import DTYPES

T = TypeVar("T")
TOLERANCE = 2e-5
"""On each row's error, over its norm, in fp32."""
_PLAIN = frozenset(vars(nn.Module())) | {"forward"}
_SCALARS = bool, int, float, str, type(None)
_CONTAINERS = list, dict, set
_WRAPPERS = "torch.distributed.", "mm_fsdp_ops.training."
_names_used_by = functools.lru_cache(names_used_by)
ORDINARY = Tensor, nn.Parameter, FakeTensor
"""Any other class of tensor is sharded or quantised. Fake ones are those of `mm-fsdp-ops fit`."""
SIDE_EFFECTS = "its forward keeps something beside its result"


def apart(work: Callable[[], T]) -> T:
    """Run in a new thread, which has none of the caller's autocast, grad mode, default device or checkpointing."""
    with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1, initializer=same_device()) as pool:
        torch.default_generator.manual_seed(0)
        return pool.submit(work).result()


def spread(*shape: int, low: float = -7, high: float = 4) -> Tensor:
    """Random rows with sizes from `10**low` to `10**high`, so that an epsilon shows, and so does a clamp."""
    x = torch.randn(shape, dtype=torch.float32)
    return x * torch.logspace(low, high, x.numel() // shape[-1], dtype=torch.float32).view(*shape[:-1], 1)


def behaviour(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """The results and the gradients of the inputs, or None if the function does not take these."""
    leaves = [x.clone().requires_grad_() for x in inputs]
    try:
        results = function(*leaves)
        results = [results] if isinstance(results, Tensor) else list(results)
        generator = torch.Generator().manual_seed(1)
        cotangents = [torch.randn(y.shape, generator=generator, dtype=y.dtype) for y in results]
        return [*results, *torch.autograd.grad(results, leaves, cotangents)]
    except Exception:  # Any module may be tried, and one of another kind fails in any way.
        return None


def agree(first: list[Tensor] | None, second: list[Tensor] | None) -> bool:
    if first is None or second is None or [x.shape for x in first] != [y.shape for y in second]:
        return False
    pairs = ((x.detach().double(), y.detach().double()) for x, y in zip(first, second, strict=True))
    return all(bool(((x - y).norm(dim=-1) <= TOLERANCE * y.norm(dim=-1)).all()) for x, y in pairs)


def own_class(module: nn.Module) -> Any:
    """Its class, without those that sharding has put in front."""
    return next(x for x in type(module).__mro__ if not x.__module__.startswith(_WRAPPERS))


def stand_in(module: nn.Module, training: bool, replaced: Mapping[str, Any]) -> nn.Module:
    """A copy with no hooks, in which some weights or children are replaced. Real ones may be meta, sharded or ones."""
    twin: Any = object.__new__(own_class(module))
    nn.Module.__init__(twin)
    own = {name: x for name, x in vars(module).items() if name not in _PLAIN}
    vars(twin).update({name: copy.copy(x) if type(x) in _CONTAINERS else x for name, x in own.items()})
    twin.training = training
    twin._parameters.update({name: replaced.get(name) for name in module._parameters})
    for name, child in module._modules.items():
        twin._modules[name] = replaced[name] if name in replaced else child and stand_in(child, training, {})
    return twin


def has_side_effects(twin: nn.Module, inputs: Sequence[Tensor]) -> bool:
    """Whether a stand-in's forward changes its attributes, or keeps its graph anywhere, as for a further loss."""

    def state() -> list[Any]:
        return [x for part in twin.modules() for x in tree_leaves(vars(part))]

    before, leaves = state(), [x.clone().requires_grad_() for x in inputs]
    twin.forward(*leaves)
    alive, after = list(map(weakref.ref, leaves)), state()
    del leaves
    return any(x() is not None for x in alive) or list(map(id, before)) != list(map(id, after))


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Its code, its plain attributes, and what it reads of its config. A probe holds only while they stay the same."""
    found, forward = vars(module), own_class(module).forward
    if "config" in (names := _names_used_by(forward)):
        # `getattr` on a config raises for a setting that differs among its layers.
        stored, aliases = (getattr(found.get("config"), x, {}) for x in ("__dict__", "attribute_map"))
        found = found | {f"config.{name}": stored.get(aliases.get(name, name)) for name in names}
    plain = {name: x for name, x in found.items() if isinstance(x, _SCALARS) and name[0] != "_"}
    return plain | {"training": 0, "forward": forward}


def kind_of(module: nn.Module) -> Hashable:
    """Modules of one kind compute the same, given the same weights."""
    others = tuple(
        (name, id(x)) for name, x in vars(module).items() if name not in _PLAIN and not isinstance(x, _SCALARS)
    )
    weights = tuple((name, x.shape) for name, x in module.named_parameters(recurse=False))
    children = tuple((name, kind_of(child)) for name, child in module.named_children())
    return own_class(module), tuple(settings_of(module).items()), others, weights, children


def is_plain(x: Any) -> bool:
    """Whether kernels take it. They do not take a sharded or quantised tensor, or an empty one."""
    return type(x) in ORDINARY and x.dtype in DTYPES and x.numel() > 0 and x.dim() > 0 and not x.is_meta
