"""Gives values to torch_npu's operators, whose kernels do nothing on the rig.

Each operator runs twice. First torch_npu checks its arguments, allocates the results and launches its kernels. Then the
same operator runs on the CPU, on the same memory, and fills those results in.
"""

import functools
import os
import sys
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _python_dispatch

from ut.rig import library, on_cpu

SIZES_ONLY = os.environ.get("NPU_RIG_SIZES_ONLY") == "1"
"""Floating-point tensors get no values, so that a model of real size takes no time and no memory."""

PLAIN = Tensor, torch.nn.Parameter
NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_with_format", "resize_", "set_"),
    *("record_stream", "is_pinned", "_pin_memory", "_unsafe_view", "is_set_to", "is_same_size", "_local_scalar_dense"),
    *("_has_compatible_shallow_copy_type", "get_npu_format", "get_storage_size"),
}
"""Like views, these need no values: they only allocate, describe or read a tensor."""
SHAPED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_consecutive", "unique_dim", "bincount"}
SHAPED_BY_VALUES |= {"equal", "allclose", "one_hot", "masked_scatter_backward", "_unique", "_linalg_check_errors"}
"""torch_npu would wait for a kernel to learn the result's shape or value, so these run on the CPU alone."""
LAUNCHED_BY_AUTOGRAD = "one_hot", "where", "argsort", "argsort.stable", "__ior__.Tensor", "__ior__.Scalar"
"""torch_npu launches these from its autograd layer, above every mode. They have no gradient, so they can skip it."""
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
HOST_READS = "tolist", "numpy", "__dlpack__", "__reduce_ex__"
"""Methods that read a CPU tensor with no operator. The last serves pickle and `torch.save`."""
UNTAGGED_RANDOM = {"_npu_dropout", "npu_fusion_attention", "npu_fusion_attention_v3"}
"""These draw from the device's generator, but lack the tag that says so."""
COPIES = {"copy_", "_to_copy", "_foreach_copy_", "_copy_from", "_copy_from_and_resize"}


class Call:
    """One call of an operator."""

    def __init__(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.name = operator._schema.name.partition("::")[2]
        self.tensors = tensors_in([*args, *kwargs.values()])
        self.devices = {x.device for x in self.tensors if x.dim() or not x.is_cpu}  # A CPU scalar goes with any device.
        target = kwargs.get("device")
        self.is_meta = any(x is not None and x.type == "meta" for x in [*self.devices, target])
        self.npu = next((x for x in [*self.devices, target] if x is not None and x.type == "npu"), None)

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    @functools.cached_property
    def what(self) -> str:
        return f"{self.name} at {library.place()}"

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        names = [argument.name for argument in self.operator._schema.arguments]
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    @functools.cached_property
    def written(self) -> list[Tensor]:
        """The arguments that it changes."""
        schema = self.operator._schema.arguments
        return tensors_in([self.arguments.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write])

    def note_accesses(self, on_host: bool) -> None:
        for x in self.tensors:
            if x.is_cpu == on_host and x.layout == torch.strided:
                library.access(x, any(x is other for other in self.written), self.what)


class Values(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that hides a mode from torch.compile would double the cost of each operator.

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A conjugate, a negation or a zero gradient may be only a flag on a tensor. Inside a mode, torch ignores them.
        with (
            torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Conjugate, False),
            torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Negative, False),
            torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ZeroTensor, False),
        ):
            return self._dispatch(operator, types, args, kwargs)

    def _dispatch(self, operator: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operator(*args, **kwargs or {})
        if any(kind not in PLAIN for kind in types):
            return NotImplemented  # A subclass such as DTensor calls again, with plain tensors.

        call = Call(operator, args, kwargs or {})
        if call.npu is not None and (key := _key_of_inner_operators(operator)) is not None:
            with self.watching():
                return operator._op_dk(key, *args, **call.kwargs)
        if operator.is_view or torch.Tag.inplace_view in operator.tags or call.is_meta:
            return call.run()
        if call.npu is None:
            if library.pinned_bytes() and (call.name not in NO_KERNEL or call.name == "_local_scalar_dense"):
                call.note_accesses(on_host=True)  # A copy from the device may still be on its way.
            return call.run()
        if call.name in NO_KERNEL:
            with library.operator(call.what, values_follow=False):
                return call.run()
        return _run_twice(call)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """torch takes a mode off while it handles an operator."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


MODE = Values()
_overrides = torch.library.Library("aten", "IMPL")


def install() -> None:
    """For this thread and every later one. Autograd's threads take the mode from the thread that calls `backward`."""

    def in_new_thread(*_: Any) -> None:
        sys.setprofile(None)
        torch._C._push_on_torch_dispatch_stack(MODE)

    @contextmanager
    def all_other_modes_off(stock: Any = _python_dispatch._disable_current_modes) -> Iterator[Any]:
        """Some code turns the modes off and then computes, as printing a tensor does."""
        with stock() as modes, MODE.watching():
            yield modes

    torch._C._push_on_torch_dispatch_stack(MODE)
    threading.setprofile(in_new_thread)
    _python_dispatch._disable_current_modes = all_other_modes_off
    for name in HOST_READS:
        setattr(Tensor, name, _noting_a_host_read(getattr(Tensor, name)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in LAUNCHED_BY_AUTOGRAD:
            _overrides.impl(name, torch.library.fallthrough_kernel, "AutogradPrivateUse1")


def _noting_a_host_read(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def read(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_watched = torch._C._len_torch_dispatch_stack() > 0  # on_cpu.py reads device memory, with the mode off.
        if is_watched and library.pinned_bytes() and type(x) in PLAIN and x.is_cpu and torch._C._has_storage(x):
            library.access(x, False, f"{method.__name__} at {library.place()}")
        return method(x, *args, **kwargs)

    return read


@functools.cache
def _key_of_inner_operators(operator: OpOverload) -> DispatchKey | None:
    """Collectives, custom operators and composites call other operators, and it is those that need values."""
    has_own_kernel = operator.has_kernel_for_dispatch_key(DispatchKey.PrivateUse1)
    is_composite = operator.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
    if is_composite and (operator.is_view or not has_own_kernel):  # `to` and `contiguous` count as views, but may copy.
        return DispatchKey.CompositeImplicitAutograd
    if operator.namespace in ("aten", "npu", "prim"):
        return None
    return DispatchKey.PrivateUse1 if has_own_kernel else DispatchKey.CompositeExplicitAutograd


def _run_twice(call: Call) -> Any:
    _report_mixed_devices(call)
    call.note_accesses(on_host=False)
    if _is_shaped_by_values(call):
        return _run_on_cpu_alone(call)
    with _drawing_from_the_device(call), library.operator(call.what, values_follow=True):
        result = call.run()
        outputs = [x for x in tensors_in([result]) if not any(x is given for given in call.tensors)]
        if not (SIZES_ONLY and any(x.is_floating_point() for x in [*call.tensors, *outputs])):
            result = _fill_in(result, _run_on_cpu(call), call)
    if not (call.name in COPIES and any(x.is_cpu for x in call.tensors)):  # cann/memory.cpp knows when that ends.
        for x in outputs:
            if not x.is_cpu:
                library.access(x, True, call.what)
    return result


def _report_mixed_devices(call: Call) -> None:
    if len(call.devices) > 1 and call.name not in COPIES and not _takes_the_rest_on_the_host(call):
        is_allowed = call.name in INDEXING and all(x.is_cpu or x.device == call.args[0].device for x in call.tensors)
        devices = " and ".join(sorted(map(str, call.devices)))
        library.report("index on the CPU" if is_allowed else "mixed devices", f"{call.what} got {devices}")


def _takes_the_rest_on_the_host(call: Call) -> bool:
    """Attention's lengths and seed belong on the CPU."""
    if call.name not in ("npu_fusion_attention_v3", "npu_fusion_attention_grad_v3"):
        return False
    on_host = "actual_seq_qlen", "actual_seq_kvlen", "seed", "offset"
    others = tensors_in([x for name, x in call.arguments.items() if name not in on_host])
    return all(x.device == call.npu for x in others)


def _is_shaped_by_values(call: Call) -> bool:
    if call.name in INDEXING:
        return any(index.dtype == torch.bool for index in tensors_in(call.args[1]))
    if call.name == "where":
        return len(call.args) == 1
    if call.name == "repeat_interleave":
        return call.operator._overloadname != "self_int" and call.kwargs.get("output_size") is None
    return call.name in SHAPED_BY_VALUES


def _run_on_cpu_alone(call: Call) -> Any:
    def to_device(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        result = torch.empty(x.shape, dtype=x.dtype, device=call.npu)
        cpu_view(result).copy_(x)
        library.access(result, True, call.what)
        return result

    with library.operator(call.what, values_follow=True):
        torch.npu.current_stream(call.npu).synchronize()
        values = _run_on_cpu(call)
    if call.written:
        return call.written[0]
    return type(values)(map(to_device, values)) if isinstance(values, tuple | list) else to_device(values)


def _run_on_cpu(call: Call) -> Any:
    kwargs = {name: cpu_view(x) for name, x in call.kwargs.items() if name not in ("pin_memory", "non_blocking")}
    compute = on_cpu.counterpart(call.operator)
    try:
        return compute(*map(cpu_view, call.args), **kwargs)
    except NotImplementedError as error:
        raise on_cpu.unsupported(call.name, "torch lacks it on the CPU for these arguments") from error


def _fill_in(result: Any, values: Any, call: Call) -> Any:
    """Copy the CPU's results into torch_npu's. One that is no tensor, such as a seed, is the CPU's."""
    if call.written and not isinstance(result, tuple):
        return result  # The CPU has written to the same memory.
    if isinstance(result, tuple | list):
        # The emulator has the results of the newest torch_npu, of which an older one lacks the last.
        return type(result)([_fill_in(*pair, call) for pair in zip(result, values[: len(result)], strict=True)])
    if not isinstance(result, Tensor):
        return None if result is None else values
    if values is not None and result.numel():
        if call.name == "matmul_backward" and values.numel() != result.numel():
            values = values.sum_to_size(result.shape)  # torch_npu leaves only some broadcasts for autograd to sum.
        if values.numel() != result.numel():
            shapes = f"torch_npu gives a result of shape {list(result.shape)}, and the CPU one of {list(values.shape)}"
            raise on_cpu.unsupported(call.name, shapes)
        if values.is_complex() and not result.is_complex() and call.operator.namespace == "aten":
            raise on_cpu.unsupported(call.name, "torch_npu gives a real result, and the CPU a complex one")
        cpu_view(result).copy_(values.reshape(result.shape))
    return result


def _drawing_from_the_device(call: Call) -> Any:
    """Random values follow the device's generator, so that saving and restoring its state is put to the test."""
    if torch.Tag.nondeterministic_seeded not in call.operator.tags and call.name not in UNTAGGED_RANDOM:
        return nullcontext()
    generator = call.kwargs.get("generator") or torch.npu.default_generators[call.npu.index or 0]
    return _seeded(zlib.crc32(generator.get_state().numpy()))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    before = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(before)


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for x in values:
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, list | tuple):
            found += tensors_in(x)
    return found


def cpu_view(x: Any) -> Any:
    """An argument as the CPU takes it. A device tensor becomes a CPU tensor on the same memory."""
    if isinstance(x, list | tuple):
        return type(x)(map(cpu_view, x))
    if isinstance(x, torch.Generator):
        return None
    if isinstance(x, torch.device):
        return torch.device("cpu") if x.type == "npu" else x
    if not isinstance(x, Tensor) or x.device.type != "npu":
        return x
    view = torch.empty(x.shape if not x.numel() else 0, dtype=x.dtype, device="cpu")
    if not x.numel():
        return view
    storage = x.untyped_storage()
    if not storage.nbytes():
        raise RuntimeError("An operator was given a tensor whose memory is freed, such as a resharded weight.")
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), view.device, storage.nbytes())
    view.set_(memory, x.storage_offset(), x.shape, x.stride())
    torch._C._set_conj(view, x.is_conj())
    torch._C._set_neg(view, x.is_neg())
    return view
