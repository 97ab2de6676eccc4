"""Makes flash-linear-attention choose its Ascend kernels, although stock Triton's interpreter will run them."""

import contextlib
import functools
import importlib.util
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch


@contextlib.contextmanager
def importing_as_on_ascend():
    import triton

    os.environ["ASCEND_UB_CAPACITY_BITS"] = str(192 * 1024 * 8)
    cores = SimpleNamespace(get_device_properties=lambda index: {"num_aicore": 2, "num_vectorcore": 2})
    target = SimpleNamespace(backend="npu", arch="Ascend910B3")
    driver = SimpleNamespace(get_current_target=lambda: target, utils=cores, get_benchmarker=lambda: None)
    triton.runtime.driver.set_active(driver)
    triton.language.math.tanh = None  # Only triton-ascend has it. The kernels that we use do not call it.
    torch.npu = SimpleNamespace(
        is_available=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        is_current_stream_capturing=lambda: False,
        device=lambda index: contextlib.nullcontext(),
    )
    # The package's own __init__ would import all its models.
    sys.modules["fla"] = importlib.util.module_from_spec(importlib.util.find_spec("fla"))
    sys.modules["fla"].__version__ = "0.6.2"

    def for_the_cpu(decorator):
        return lambda function, device_type: decorator(function, device_type="cpu")

    decorators = {name: for_the_cpu(getattr(torch.amp, name)) for name in ("custom_fwd", "custom_bwd")}
    with mock.patch.multiple(torch.amp, **decorators):
        yield
    for registry in sys.modules["fla.backends"]._function_registries.values():
        backend = registry._backends.get("triton_ascend")
        if backend and backend.verifier:
            backend.verifier = functools.partial(_accepting_cpu_tensors, backend.verifier)


def _accepting_cpu_tensors(verify, *args, **kwargs):
    accepted, reason = verify(*args, **kwargs)
    return accepted or "is not NPU" in reason, reason
