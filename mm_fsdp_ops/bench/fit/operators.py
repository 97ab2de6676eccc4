"""Runs torch's operators on fake tensors, and notes what they allocate. All of it rests on private parts of torch.

Floating-point tensors are fake: they have a shape and no values. Integers stay real, since the code plans by them.
torch takes half a millisecond to work out a fake result, so this skips that wherever the result is known.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mm_fsdp_ops.bench.fit.memory import Memory

aten = torch.ops.aten
CPU = torch.device("cpu")
_FACTORIES = {f"aten::{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full", "rand", "randn")}
_known_results: dict[Any, tuple[Any, ...]] = {}
"""The shape, strides and dtype of each result so far, by the operator and the forms of its arguments."""


class Faking(TorchDispatchMode):
    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory, self._fake = memory, FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It calls again with its local tensors.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is inferring whole shapes.
            return func(*args, **kwargs or {})
        if func.namespace == "mm_fsdp_ops":  # Attention whose results are kept. Its operators must come here too.
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        result = self._run(func, FakeTensor in types, args, kwargs or {})
        if not func.is_view:
            for tensor in [result] if isinstance(result, Tensor) else tree_leaves(result):
                if isinstance(tensor, Tensor) and not tensor.is_meta:
                    self._memory.note(tensor)
        return result

    def _run(self, func: Any, has_fakes: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace == "c10d":
            return _collective(func, args)
        if not has_fakes:
            if func._schema.name in _FACTORIES and (kwargs.get("dtype") or torch.float32).is_floating_point:
                with self._fake:
                    return func(*args, **kwargs)
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            return False if args[0].dtype == torch.bool else 0
        if func.is_view and isinstance(args[0], FakeTensor):
            return self._view(func, args, kwargs)
        if not func._schema.is_mutable:
            return self._new_result(func, args, kwargs)
        changes_only_values = func._schema.name.endswith("_") and torch.Tag.inplace_view not in func.tags
        if "out" not in kwargs and (type(args[0]) is Tensor or (changes_only_values and isinstance(args[0], Tensor))):
            return args[0]
        return func(*args, **kwargs)

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with in_kernel_invocation_manager(self._fake):
            views = func(*args, **kwargs)
        if isinstance(views, Tensor):
            return FakeTensor(self._fake, views, CPU)
        return [FakeTensor(self._fake, view, CPU) for view in views]

    def _new_result(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        key = func, _form_of(args), _form_of(tuple(kwargs.items()))
        if key in _known_results:
            shape, strides, dtype = _known_results[key]
            return FakeTensor(self._fake, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), CPU)
        result = func(*args, **kwargs)
        if func is aten.topk.default:  # Routing is taken to be even.
            choices = args[0].shape[args[2] if len(args) > 2 else -1]
            scattered = torch.from_numpy(np.random.default_rng(0).permutation(choices))
            return result[0], scattered[torch.arange(result[1].numel()).remainder_(choices)].view(result[1].shape)
        if isinstance(result, FakeTensor) and result.fake_device == CPU and not _shares_memory(result, args[0]):
            _known_results[key] = result.shape, result.stride(), result.dtype
        return result


def _form_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_form_of, value)) if isinstance(value, list | tuple) else (type(value), value)


def _shares_memory(result: Tensor, argument: Any) -> bool:
    """A few operators, such as `_unsafe_view`, return a view and do not say so."""
    return isinstance(argument, Tensor) and result.untyped_storage()._cdata == argument.untyped_storage()._cdata


def _collective(func: Any, args: Any) -> Any:
    """Each peer is taken to have sent what this rank does."""
    if func is torch.ops.c10d.alltoall_base_.default and type(args[0]) is Tensor:
        args[0].copy_(args[1])
    work = torch._C._distributed_c10d.FakeWork().boxed()
    return work if len(func._schema.returns) == 1 else (args[0], work)
