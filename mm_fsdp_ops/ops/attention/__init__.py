"""Attention.

`entry` reads a call. `prepare`, or `context` for a call across ranks, asks `routing` for a kernel and plans its calls.
`autograd` and `engine` then run those on one of `kernels`.
"""

from mm_fsdp_ops.core.registry import EMULATED, TORCH, Operator

OPERATOR = Operator(
    name="attention",
    kernels={
        ("npu", "npu"): f"{__name__}.kernels.npu:load",
        ("flash-attn", "cuda"): f"{__name__}.kernels.flash_attn:load",
        (TORCH, "cpu"): f"{__name__}.kernels.torch_cpu:load",
        (TORCH, "cuda"): f"{__name__}.kernels.torch_cuda:load",
        (EMULATED, "cpu"): f"{__name__}.kernels.npu:load_emulated",
    },
    features=f"{__name__}.verify.checks:features",
    checks=f"{__name__}.verify.checks:checks",
    races=f"{__name__}.races.race:race",
)
