"""Sparse attention: an indexer picks some keys for each query, and the query attends to those alone.

`buffers` brings a rank the keys of its documents, `indexer` picks among them, and `schedule` plans the kernel calls.
`entry` puts these together.
"""

from mm_fsdp_ops.core.registry import EMULATED, Operator

OPERATOR = Operator(
    name="sparse_attention",
    kernels={
        ("npu", "npu"): f"{__name__}.kernels.npu:load",
        ("trl", "cuda"): f"{__name__}.kernels.trl:load",
        (EMULATED, "cpu"): f"{__name__}.kernels.npu:load_emulated",
    },
    features=f"{__name__}.cases:features",
    checks=f"{__name__}.cases:checks",
    races=f"{__name__}.cases:race",
)
