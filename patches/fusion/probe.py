"""Runs a module's code on random weights and inputs, without touching the module."""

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
from mm_fsdp_ops.patches.fusion.swap import REPLICATE

T = TypeVar("T")
TOLERANCE = 2e-5
"""On each row's error, over its norm, in fp32."""
ORDINARY = Tensor, nn.Parameter, FakeTensor
"""Any other class of tensor is sharded or quantised. Fake ones are those of `mm-fsdp-ops fit`."""
SIDE_EFFECTS = "its forward keeps something beside its result"
_MACHINERY = frozenset(vars(nn.Module())) | {"forward", REPLICATE}
"""The attributes that say nothing about what a module's class computes."""
_SCALARS = bool, int, float, str, type(None)
_names_used_by = functools.lru_cache(names_used_by)


def in_clean_thread(work: Callable[[], T]) -> T:
    """A new thread has none of the caller's autocast, grad mode, default device or checkpointing."""
    with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1, initializer=same_device()) as pool:
        torch.default_generator.manual_seed(0)
        return pool.submit(work).result()


def random_rows(*shape: int, low: float = -7, high: float = 4) -> Tensor:
    """Rows with sizes from `10**low` to `10**high`, so that an epsilon shows, and so does a clamp."""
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
    except Exception:  # Any module may be probed, and one of another kind fails in any way.
        return None


def agree(first: list[Tensor] | None, second: list[Tensor] | None) -> bool:
    if first is None or second is None or len(first) != len(second):
        return False
    for one, other in zip(first, second, strict=True):
        one, other = one.detach().double(), other.detach().double()
        if one.shape != other.shape or not ((one - other).norm(dim=-1) <= TOLERANCE * other.norm(dim=-1)).all():
            return False
    return True


def own_class(module: nn.Module) -> Any:
    """Its class, without those that sharding has put in front."""
    return _unsharded(type(module))  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _unsharded(cls: Any) -> Any:
    wrappers = "torch.distributed.", "mm_fsdp_ops.training."
    return next(base for base in cls.__mro__ if not base.__module__.startswith(wrappers))


def stand_in(module: nn.Module, training: bool, replaced: Mapping[Any, Any]) -> nn.Module:
    """A copy with no hooks, in which some weights or children are replaced. Real ones may be meta, sharded or ones."""
    twin: Any = object.__new__(own_class(module))
    nn.Module.__init__(twin)
    for name, value in vars(module).items():
        if name not in _MACHINERY:
            vars(twin)[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    twin.training = training
    twin._parameters.update({name: replaced.get(name) for name in module._parameters})
    for name, child in module._modules.items():
        twin._modules[name] = replaced[name] if name in replaced else child and stand_in(child, training, {})
    return twin


def has_side_effects(module: nn.Module, replaced: Mapping[Any, Any], inputs: Sequence[Tensor]) -> bool:
    """Whether a stand-in's forward changes its attributes, or keeps its graph anywhere, as for a further loss."""
    for training in True, False:
        twin = stand_in(module, training, replaced)
        before = tree_leaves([vars(part) for part in twin.modules()])
        leaves = [x.clone().requires_grad_() for x in inputs]
        twin.forward(*leaves)
        after = tree_leaves([vars(part) for part in twin.modules()])
        references = [weakref.ref(leaf) for leaf in leaves]
        del leaves
        if any(reference() is not None for reference in references) or list(map(id, before)) != list(map(id, after)):
            return True
    return False


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Its code, its plain attributes, and what it reads of its config. A probe holds only while they stay the same."""
    forward, attributes = _unsharded(type(module)).forward, vars(module)  # type: ignore[arg-type]
    settings = {"forward": forward}
    for name, value in attributes.items():
        if name[0] != "_" and name != "training" and isinstance(value, _SCALARS):
            settings[name] = value
    names = _names_used_by(forward)
    if "config" in names:
        # `getattr` on a config raises for a setting that differs among its layers.
        stored = getattr(attributes.get("config"), "__dict__", {})
        aliases = getattr(attributes.get("config"), "attribute_map", {})
        for name in names:
            value = stored.get(aliases.get(name, name))
            if isinstance(value, _SCALARS):
                settings[f"config.{name}"] = value
    return settings


def kind_of(module: nn.Module) -> Hashable:
    """Modules of one kind compute the same, given the same weights."""
    objects = tuple(
        (name, id(value))
        for name, value in vars(module).items()
        if name not in _MACHINERY and not isinstance(value, _SCALARS)
    )
    weights = tuple((name, weight.shape) for name, weight in module.named_parameters(recurse=False))
    children = tuple((name, kind_of(child)) for name, child in module.named_children())
    return own_class(module), tuple(settings_of(module).items()), objects, weights, children


def are_plain(*tensors: Any) -> bool:
    """Whether kernels take them. They do not take a sharded or quantised tensor, or an empty one."""
    for tensor in tensors:
        if type(tensor) not in ORDINARY or tensor.dtype not in DTYPES:
            return False
        if tensor.is_meta or not tensor.dim() or not tensor.numel():
            return False
    return True
