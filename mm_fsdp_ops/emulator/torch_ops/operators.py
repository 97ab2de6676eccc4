"""Applies the facts to each operator that runs on the emulated device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from mm_fsdp_ops.emulator.torch_ops.costs import Cost, Place, caller, place_in_forward
from mm_fsdp_ops.emulator.torch_ops.facts import AI_CORE, CONTIGUOUS, REFUSED, UNWRITTEN, WAITS
from mm_fsdp_ops.emulator.torch_ops.host import Call, HostTracker, tensors_in


@contextmanager
def emulate_torch_ops() -> Iterator[list[Cost]]:
    """Inside, torch's own operators on the CPU behave as Ascend's sources say that they do on an Atlas A2 or A3.

    A result that the NPU leaves unwritten is NaN, or its dtype's largest value, and `empty_like` is contiguous. Run the
    backward pass inside too. It is for eager code in one thread.

    A tensor counts as the NPU's unless it was made inside and on the host: by `from_numpy`, by `.cpu()`, by a factory
    with no device or with the string "cpu", or from such tensors alone. A `torch.device` stands for the NPU.

    Yields:
        A list that gains an entry for each call that would be slow. Its `kind` is "sync" if the host would wait for the
        device, and "ai_cpu" if the `operator` would leave the AI Core for its `dtype`. `module` and `line` name the
        nearest caller outside torch, which for a built-in backward is that of its forward. `source` is the vendor's
        file that says so.

    Raises:
        RuntimeError: For a call that torch_npu refuses.
    """
    costs: list[Cost] = []
    tracker, run_backward = HostTracker(costs), torch.autograd._engine_run_backward

    def run_backward_tracked(*args: Any, **kwargs: Any) -> Any:
        with tracker.resumed():
            return run_backward(*args, **kwargs)

    with mock.patch("torch.autograd._engine_run_backward", run_backward_tracked), tracker, _Operators(tracker, costs):
        yield costs


class _Operators(TorchDispatchMode):
    def __init__(self, tracker: HostTracker, costs: list[Cost]) -> None:
        super().__init__()
        self._tracker, self._costs = tracker, costs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, call = kwargs or {}, self._tracker.call
        if types:  # A fake tensor has no values to spoil, and a DTensor's are in another tensor.
            return func(*args, **kwargs)
        if func.namespace == "mm_fsdp_ops":  # These are written in Python, and call torch's operators in turn.
            with self._tracker.resumed(), self:
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        with torch._C.DisableTorchFunction():
            result = func(*args, **kwargs)
            if call is None and func is torch.ops.aten.lift_fresh.default:  # All that shows of from_numpy.
                self._tracker.put_on_host(result)
            if func.namespace != "aten" or func.is_view:
                return result
            place, on_host = call or Call(place_in_forward() or caller(), False)
            if on_host or place.is_emulator or getattr(result, "is_meta", False):
                return result
            name = func.overloadpacket.__name__
            if name in REFUSED and REFUSED[name].applies(*args, **kwargs):
                raise RuntimeError(f"Ascend refuses this call of {name}. See {REFUSED[name].source}.")
            self._report(name.removesuffix("_"), args, kwargs, result, place)
            if name in CONTIGUOUS and CONTIGUOUS[name].applies(*args, **kwargs):
                result = result.new_empty(result.shape)
            if name in UNWRITTEN and UNWRITTEN[name].applies(*args, **kwargs):
                _spoil(result)
            return result

    def _report(self, name: str, args: Any, kwargs: dict[str, Any], result: Any, place: Place) -> None:
        if name in WAITS and WAITS[name].applies(*args, **kwargs):
            self._costs.append(Cost("sync", name, args[0].dtype, *place, WAITS[name].source))
        if name in AI_CORE and (dtype := tensors_in([result])[0].dtype) not in AI_CORE[name].dtypes:
            self._costs.append(Cost("ai_cpu", name, dtype, *place, AI_CORE[name].source))


def _spoil(x: Tensor) -> None:
    """Through the storage, since the elements of an `empty_strided` may overlap."""
    memory = x.new_empty(0).set_(x.untyped_storage())
    if x.is_floating_point() or x.is_complex():
        memory.fill_(torch.nan)
    else:
        memory.fill_(True if x.dtype == torch.bool else torch.iinfo(x.dtype).max)
