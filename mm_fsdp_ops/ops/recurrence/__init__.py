"""Linear recurrences: the gated delta rule, KDA and Mamba's scans, with the short convolution in front of them."""

from mm_fsdp_ops.core.registry import Operator

FLA = "fla"
"""flash-linear-attention, whose Triton kernels run on CUDA and on Ascend."""

OPERATOR = Operator(
    name="recurrence",
    kernels={
        (FLA, "npu"): f"{__name__}.fla:load",
        (FLA, "cuda"): f"{__name__}.fla:load",
    },
    features=f"{__name__}.cases:features",
    checks=f"{__name__}.cases:checks",
    races=f"{__name__}.cases:race",
)
