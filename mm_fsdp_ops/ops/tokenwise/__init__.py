"""What RMSNorm, rotary embedding, SwiGLU and experts share. Each acts on one token at a time."""

from mm_fsdp_ops.core.registry import EMULATED, TORCH, Operator

LIGER = "liger"


def declare(package: str, with_liger: bool) -> Operator:
    """The operator in this folder of `ops`, which has the files `kernels` and `cases`."""
    liger = {(LIGER, "cuda"): "load_liger"} if with_liger else {}
    torchs = {(TORCH, "cpu"): "load_cpu", (TORCH, "cuda"): "load_cuda"}
    loaders = {("npu", "npu"): "load_npu", **liger, **torchs, (EMULATED, "cpu"): "load_emulated"}
    return Operator(
        name=package.rpartition(".")[2],
        kernels={key: f"{package}.kernels:{loader}" for key, loader in loaders.items()},
        features=f"{package}.cases:SUITE.features",
        checks=f"{package}.cases:SUITE.checks",
        races=f"{package}.cases:SUITE.race",
    )
